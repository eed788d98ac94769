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
# A v5p slice is named by its cores, of which a chip has two.
_CUBES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
_GENERATIONS = {"v5e": (_FLAT, 16), "v5p": (_CUBES, 95), "v6e": (_FLAT, 32)}
_RESERVED_GIB = {"v5e": 0.25, "v5p": 0.0, "v6e": 0.75}


class Slice(NamedTuple):
    name: str
    generation: str
    shape: str

    @classmethod
    def named(cls, name: str) -> "Slice":
        match = re.fullmatch(r"(v5e|v5p|v6e)-(\d+)", name)
        if not match or int(match[2]) not in _GENERATIONS[match[1]][0]:
            known = "; ".join(
                f"{g}-N for N in {list(sizes)}" for g, (sizes, _) in _GENERATIONS.items()
            )
            raise ConfigError(f"Unknown topology {name!r}. These TPUs are known: {known}.")
        return cls(name, match[1], _GENERATIONS[match[1]][0][int(match[2])])

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    @property
    def bytes_per_chip(self) -> int:
        return int((_GENERATIONS[self.generation][1] - _RESERVED_GIB[self.generation]) * 2**30)

    @property
    def compiler_options(self) -> dict[str, str | int]:
        return {}

    def devices(self) -> list[jax.Device]:
        """libtpu reads the environment once, so a process can describe one generation."""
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
        described = topologies.get_topology_desc(f"{self.generation}:{self.shape}", "tpu", **host)
        return list(described.devices)
