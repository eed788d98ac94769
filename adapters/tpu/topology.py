"""A TPU slice that is not there: libtpu's compiler runs on any machine."""

import importlib.util
import math
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from maxtext_vllm.errors import ConfigError

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These slices are named by their cores, of which a chip has two.
_CUBES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}


class _Generation(NamedTuple):
    shapes: dict[int, str]
    usable_gib: float  # Of a device, which on a TPU7x is one of a chip's two cores.
    chip_config: str = "default"


_GENERATIONS = {
    "v4": _Generation(_CUBES, 30.75, "megacore"),
    "v5e": _Generation(_FLAT, 15.75),
    "v5p": _Generation(_CUBES, 95, "megacore"),
    "v6e": _Generation(_FLAT, 31.25),
    "tpu7x": _Generation(_CUBES, 94.75),
}


class Slice(NamedTuple):
    name: str
    generation: str
    shape: str

    @classmethod
    def named(cls, name: str) -> "Slice":
        match = re.fullmatch(rf"({'|'.join(_GENERATIONS)})-(\d+)", name)
        if not match or int(match[2]) not in _GENERATIONS[match[1]].shapes:
            known = "; ".join(
                f"{prefix}-N for N in {list(each.shapes)}" for prefix, each in _GENERATIONS.items()
            )
            raise ConfigError(f"Unknown topology {name!r}. These TPUs are known: {known}.")
        return cls(name, match[1], _GENERATIONS[match[1]].shapes[int(match[2])])

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    @property
    def bytes_per_chip(self) -> int:
        return int(_GENERATIONS[self.generation].usable_gib * 2**30)

    @property
    def compiler_options(self) -> dict[str, str | int]:
        return {}

    def devices(self) -> list[jax.Device]:
        """Returns the slice's devices, which can be compiled for and not run on.

        libtpu reads the environment once, so a process can describe only one generation.
        """
        if not importlib.util.find_spec("libtpu"):
            raise ConfigError(
                "Compiling for a TPU needs the package libtpu, which is not installed. In a clone, "
                "run `./run --libtpu`. It needs no TPU."
            )
        os.environ.update(
            TPU_ACCELERATOR_TYPE=self.name.replace("v5e", "v5litepod"),
            TPU_NAME="none",
            TPU_SKIP_MDS_QUERY="1",
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        )
        host = {"chips_per_host_bounds": (1, 1, 1)} if self.chips == 1 else {}
        described = topologies.get_topology_desc(
            f"{self.generation}:{self.shape}",
            "tpu",
            chip_config_name=_GENERATIONS[self.generation].chip_config,
            **host,
        )
        return list(described.devices)
