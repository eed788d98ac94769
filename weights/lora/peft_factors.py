"""Turns PEFT's factors into the updates of our kernels: of modules, and of stacked experts."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.huggingface.checkpoint import usual_name
from maxtext_vllm.weights.huggingface.tables import ExpertStack, Link, links
from maxtext_vllm.weights.huggingface.tensor_files import Stored
from maxtext_vllm.weights.lora.adapter import LowRank, Magnitudes, untied
from maxtext_vllm.weights.lora.peft_config import PeftConfig
from maxtext_vllm.weights.matching import require_match

_LINEAR = Form.LINEAR, Form.ROWS, Form.MERGING, Form.QKV_AND_Z, Form.B_AND_A
_MAGNITUDES = "lora_magnitude_vector"


def all_links(config: ModelConfig) -> dict[str, Link]:
    """Returns the model's links, with the head's even if it is tied: PEFT adapts it apart."""
    return links(config, model_shapes(untied(config)))


def linear_links(config: ModelConfig) -> dict[str, Link]:
    """Returns the links of the kernels that are linear modules in transformers."""
    return {path: link for path, link in all_links(config).items() if link.form in _LINEAR}


def modules_of(link: Link) -> list[str]:
    return [name.removesuffix(".weight") for name in link.names]


def is_routed(link: Link) -> bool:
    """Returns whether a weight is one matrix of every routed expert."""
    return link.form is Form.EXPERTS or (".experts." in link.name and len(link.shape) == 3)


def _usual_module(config: ModelConfig, module: str) -> str:
    return usual_name(config, f"{module}.weight").removesuffix(".weight")


def _is_table(link: Link) -> bool:
    return "embed_tokens" in link.name


def read_pair(
    stored: Mapping[str, Stored], module: str, scale: float, is_table: bool = False
) -> LowRank:
    a, b = (stored[name].read() for name in _factor_names(module, is_table))
    return LowRank(a.T.astype(np.float32), b.T.astype(np.float32), scale)


def _factor_names(module: str, is_table: bool) -> list[str]:
    return [f"{module}.lora_" + (f"embedding_{s}" if is_table else f"{s}.weight") for s in "AB"]


class _Stack(NamedTuple):
    """Where one of our kernels lies in a parameter that holds every expert."""

    module: str
    parameter: str
    experts: int
    inputs: int
    outputs: int
    columns: slice
    inputs_first: bool
    is_marked: bool  # Whether transformers tells PEFT that the inputs come first.

    @classmethod
    def of(cls, config: ModelConfig, path: str, link: Link) -> "_Stack":
        experts, inputs, width = link.shape
        if link.form is Form.EXPERTS:
            stack = ExpertStack.of(config, path, link)
            name, columns, whole = stack.name, stack.outputs, stack.is_whole
            order = stack.inputs_first, False
        else:
            name, whole = link.name, link.form is Form.SAME
            columns = slice(None) if whole else slice(int(link.form is Form.ODD), None, 2)
            order = True, True
        for in_memory, on_disk in family_of(config).renamed_tensors.items():
            name = name.replace(on_disk, in_memory)
        module, _, parameter = name.rpartition(".")
        module = _usual_module(config, module)
        return cls(
            module, parameter, experts, inputs, width if whole else 2 * width, columns, *order
        )

    def a_spans_inputs(self, is_older: bool) -> bool:
        """Older PEFT lays A along a parameter's middle axis, and today's mostly along its last."""
        return self.inputs_first == (is_older or self.is_marked)

    def sizes(self, is_older: bool) -> tuple[int, int]:
        """Returns the lengths that A and B span."""
        pair = self.inputs, self.outputs
        return pair if self.a_spans_inputs(is_older) else pair[::-1]


class PeftFactors:
    """A decoder's factors, by their names in the file. Constructing it checks every one."""

    def __init__(
        self, stored: Mapping[str, Stored], config: ModelConfig, peft: PeftConfig, where: str
    ) -> None:
        self._stored = stored
        self._peft = peft
        table = all_links(config)
        self._links = {
            path: link
            for path, link in table.items()
            if link.form in _LINEAR or "{expert}" in link.name or _is_table(link)
        }
        modules = {name.rpartition(".lora_")[0] for name in stored}
        self._spelled = {_usual_module(config, module): module for module in modules}
        stacks = {p: _Stack.of(config, p, link) for p, link in table.items() if is_routed(link)}
        self._stacks = {
            path: (stack, wrapper)
            for path, stack in stacks.items()
            if (wrapper := self._wrapper_of(stack))
        }
        self._is_older = any(
            self._spans(wrapper) == stack.sizes(True) != stack.sizes(False)
            for stack, wrapper in self._stacks.values()
        )
        expected = dict(self._expected())
        known = {name.rpartition(".lora_")[0] for name in expected}
        for name, tensor in stored.items():
            if name.rpartition(".lora_")[0] not in known or "float" not in tensor.dtype:
                raise WeightsError(
                    f"{where} holds {name}, which is no LoRA factor of one of this model's linear "
                    "layers, experts or embeddings. Check that the adapter is for this model. If "
                    "it is, merge it with PEFT's merge_and_unload, and serve the result."
                )
        require_match({n: s.shape for n, s in stored.items()}, expected, f"The adapter in {where}")

    def _spans(self, module: str) -> tuple[int, ...]:
        a, b = (self._stored.get(name) for name in _factor_names(module, is_table=False))
        return (*a.shape[1:], *b.shape[:1]) if a and b else ()

    def _wrapper_of(self, stack: _Stack) -> str | None:
        """Returns the module with a stack's factors. PEFT nests them, so only sizes tell which."""
        wrappers = (self._spelled.get(stack.module + inner) for inner in ("", ".base_layer"))
        sizes = sorted(stack.sizes(False))
        return next((w for w in wrappers if w and sorted(self._spans(w)) == sizes), None)

    def _expected(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        peft = self._peft
        for link in self._links.values():
            for usual, sizes in zip(modules_of(link), link.their_shapes.values(), strict=True):
                may_be_stacked = link.form is Form.EXPERTS
                if usual in self._spelled or (not may_be_stacked and peft.surely_targets(usual)):
                    module = self._spelled.get(usual, usual)
                    outputs, inputs = sizes[::-1] if _is_table(link) else sizes
                    rank = peft.rank(peft.key_of(module))
                    a, b = _factor_names(module, _is_table(link))
                    yield from {a: (rank, inputs), b: (outputs, rank)}.items()
                    if peft.use_dora:
                        yield f"{module}.{_MAGNITUDES}", (outputs,)
        for stack, wrapper in self._stacks.values():
            rank = stack.experts * peft.rank(_key_of(stack, wrapper))
            a, b = _factor_names(wrapper, is_table=False)
            of_a, of_b = stack.sizes(self._is_older)
            yield from {a: (rank, of_a), b: (of_b, rank)}.items()

    def _modules(self) -> Iterator[tuple[str, Link, dict[int, str]]]:
        """Yields each adapted weight, with the file's name for each of its modules that is."""
        for path, link in self._links.items():
            numbered = enumerate(modules_of(link))
            if adapted := {i: self._spelled[m] for i, m in numbered if m in self._spelled}:
                yield path, link, adapted

    def _read(self, module: str, is_table: bool) -> LowRank:
        scale = self._peft.scale(self._peft.key_of(module))
        return read_pair(self._stored, module, scale, is_table)

    def updates(self) -> dict[str, LowRank]:
        updates = {}
        for path, link, modules in self._modules():
            parts = {index: self._read(name, _is_table(link)) for index, name in modules.items()}
            if link.form is Form.EXPERTS:
                updates[path] = _stacked(link, parts)
            elif link.form is Form.ROWS:
                updates[path] = parts[0]._replace(b=parts[0].b[:, link.rows])
            else:
                updates[path] = _joined(link, parts) if link.columns else parts[0]
        for path, (stack, wrapper) in self._stacks.items():
            if path in updates:
                raise WeightsError(f"The adapter has two updates to {path}. Save it again.")
            updates[path] = self._unpacked(stack, wrapper)
        return updates

    def _unpacked(self, stack: _Stack, wrapper: str) -> LowRank:
        """In A each expert's ranks are adjacent, and in B each rank's experts are."""
        a, b, scale = read_pair(self._stored, wrapper, self._peft.scale(_key_of(stack, wrapper)))
        a = a.reshape(len(a), stack.experts, -1).swapaxes(0, 1)
        b = b.reshape(-1, stack.experts, b.shape[1]).swapaxes(0, 1)
        if not stack.a_spans_inputs(self._is_older):
            a, b = b.mT, a.mT
        return LowRank(np.ascontiguousarray(a), np.ascontiguousarray(b[..., stack.columns]), scale)

    def magnitudes(self) -> dict[str, Magnitudes]:
        result = {}
        for path, link, modules in self._modules() if self._peft.use_dora else ():
            values = [self._stored[f"{name}.{_MAGNITUDES}"].read() for name in modules.values()]
            if link.form is Form.ROWS:
                values = [values[0][link.rows]]
            width = len(values[0])
            columns = [
                link.columns[index] if link.columns else index * width + np.arange(width)
                for index in modules
            ]
            result[path] = Magnitudes(np.hstack(columns), np.hstack(values).astype(np.float32))
        return result


def _key_of(stack: _Stack, wrapper: str) -> str:
    """Returns the name that `rank_pattern` and `alpha_pattern` go by."""
    return f"{wrapper.removesuffix('.base_layer')}.{stack.parameter}"


def _joined(link: Link, parts: Mapping[int, LowRank]) -> LowRank:
    """Joins the updates of two modules that are one kernel here. Their ranks add up."""
    rows = []
    for index, part in parts.items():
        b = np.zeros((part.rank, link.shape[1]), np.float32)
        b[:, link.columns[index]] = part.scale * part.b
        rows.append(b)
    return LowRank(np.hstack([part.a for part in parts.values()]), np.vstack(rows), 1.0)


def _stacked(link: Link, parts: Mapping[int, LowRank]) -> LowRank:
    """Stacks the updates of experts that were modules, as they are in transformers 4."""
    experts, inputs, outputs = link.shape
    rank = max(part.rank for part in parts.values())
    a = np.zeros((experts, inputs, rank), np.float32)
    b = np.zeros((experts, rank, outputs), np.float32)
    for expert, part in parts.items():
        a[expert, :, : part.rank] = part.a
        b[expert, : part.rank] = part.scale * part.b
    return LowRank(a, b, 1.0)
