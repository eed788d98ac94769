"""Reads the machine code of compiled Triton kernels."""

import collections
import dataclasses
import re
import subprocess
import tempfile

import jax
import triton

from maxtext_vllm.backends.gpu.device import Gpu

CHIPS = {"a100": ((8, 0), 108), "h100": ((9, 0), 132), "b200": ((10, 0), 148)}


@dataclasses.dataclass(frozen=True)
class RecordingGpu(Gpu):
    kernels: list = dataclasses.field(default_factory=list, compare=False)
    identity: object = dataclasses.field(default_factory=object)  # So JAX traces for each anew.

    def compile(self, kernel, types, constants, launch):
        compiled = super().compile(kernel, types, constants, launch)
        self.kernels.append(Kernel(compiled, constants))
        return compiled


@dataclasses.dataclass
class Kernel:
    compiled: object
    constants: object

    def _read(self, tool, *options):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            return subprocess.check_output([tool.path, *options, cubin.name], text=True)

    def resources(self):
        """Registers, and the bytes of stack that hold what was spilled."""
        text = self._read(triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
        return tuple(int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))

    def inner_loop(self):
        """How often each instruction occurs in the shortest loop that uses the tensor cores."""
        instructions, labels, loops = [], {}, []
        for line in self._read(triton.knobs.nvidia.nvdisasm, "-c").splitlines():
            if label := re.match(r"(\.L_\w+):", line):
                labels[label[1]] = len(instructions)
            elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?(\w+)(.*)", line):
                instructions.append(found[1])
                target = re.search(r"\.L_\w+", found[2])
                if found[1] == "BRA" and target and target[0] in labels:
                    loops.append(instructions[labels[target[0]] :])
        with_products = [loop for loop in loops if any("MMA" in name for name in loop)]
        return collections.Counter(min(with_products, key=len))

    def instructions_per_weight(self):
        weights = self.constants.tile_columns * self.constants.step
        return self.inner_loop().total() * 32 * self.compiled.metadata.num_warps / weights


def kernels_of(chip, function, *arguments):
    """The kernels that `function(gpu, *arguments)` launches, compiled down to machine code."""
    gpu = RecordingGpu(*CHIPS[chip])
    jax.eval_shape(lambda *arguments: function(gpu, *arguments), *arguments)
    return gpu.kernels
