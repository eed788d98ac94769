"""Tables that are stored as `TABLE.shard_N.weight`, because one tensor would be too large."""

import dataclasses
import functools
import re
from collections.abc import Callable

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.huggingface.quantized import QuantizedTensor, Tensors
from maxtext_vllm.weights.huggingface.tensor_files import Stored

_SHARD = re.compile(r"(.*)\.shard_(\d+)\.weight")


@dataclasses.dataclass(frozen=True)
class ShardedTable(Stored):
    """`rows` reads only the shards that hold those rows."""

    rows: Callable[[slice], np.ndarray]


def with_scales_by_shard(tensors: Tensors) -> Tensors:
    """Gives each shard the one scale of its quantized table."""
    shards = (found for name in tensors if (found := _SHARD.fullmatch(name)))
    shared = {f"{found[0]}_scale": f"{found[1]}.weight_scale" for found in shards}
    own = {name: tensors[scale] for name, scale in shared.items() if scale in tensors}
    taken = set(shared.values())
    return own | {name: each for name, each in tensors.items() if name not in taken}


def with_shards_joined(tensors: Tensors) -> Tensors:
    joined: Tensors = {}
    shards: dict[str, dict[int, Stored]] = {}
    for name, stored in tensors.items():
        if found := _SHARD.fullmatch(name):
            shards.setdefault(f"{found[1]}.weight", {})[int(found[2])] = stored
        else:
            joined[name] = stored
    for name, numbered in shards.items():
        first, *_ = parts = [numbered[number] for number in sorted(numbered)]
        if name in joined or len({(part.shape[1:], part.dtype) for part in parts}) > 1:
            raise WeightsError(f"The shards of {name} do not make one table. Download them again.")
        shape = sum(part.shape[0] for part in parts), *first.shape[1:]
        # transformers too decodes to the scale's type.
        quantized = isinstance(first, QuantizedTensor) and first.layout.scale_dtype.name
        dtype = quantized or first.dtype
        rows = functools.partial(_rows, parts, dtype)
        joined[name] = ShardedTable(shape, dtype, functools.partial(rows, slice(0, shape[0])), rows)
    return joined


def _rows(parts: list[Stored], dtype: str, wanted: slice) -> np.ndarray:
    rows = np.empty((wanted.stop - wanted.start, *parts[0].shape[1:]), dtype)
    start = -wanted.start  # Of each part, counted from the first wanted row.
    for part in parts:
        first, end = max(start, 0), min(start + part.shape[0], len(rows))
        if first < end:
            rows[first:end] = part.lazily()[first - start : end - start]
        start += part.shape[0]
    return rows
