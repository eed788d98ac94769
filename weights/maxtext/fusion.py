"""Weights that MaxText stores as one array, or flattened, when a run asks it to.

| Setting | Stored |
|---|---|
| `fused_qkv` | `qkv_proj` holds the query, key and value heads |
| `fused_mlp` | `wi` holds the gate and the up projection, on an axis of two |
| `prefuse_moe_weights` | The experts' `wi` holds both, side by side |
| `moe_flat_fsdp_weights`, `moe_use_fused_gmm3d` | The experts' matrices, one below the other |
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.common.shapes import Shape
from maxtext_vllm.source import Shapes
from maxtext_vllm.utils.lazy_tensor import LazyTensor
from maxtext_vllm.weights.maxtext.origin import Origin

QKV_SHARDS = "fused_qkv_shards"

_AXES_WITH_WHOLE_HEADS = {"context", "data", "diloco", "expert", "fsdp", "fsdp_transpose", "stage"}
_PARTS = {"qkv_proj": ("query", "key", "value"), "wi": ("wi_0", "wi_1")}
_FUSED = re.compile(r"(.*/)(qkv_proj|wi)(/kernel|/bias|)")
_PART = re.compile(r"(.*/)(query|key|value|wi_0|wi_1)(/kernel|/bias|)")
_EXPERTS = re.compile(r"(.*/)(wi|wi_0|wi_1|wo)")


def parts(path: str) -> tuple[str, ...]:
    """Returns the paths of the model's weights that a stored array holds."""
    match = _FUSED.fullmatch(path)
    return tuple(match[1] + part + match[3] for part in _PARTS[match[2]]) if match else (path,)


def stored_shapes(shapes: Shapes, found: Shapes) -> Shapes:
    """Returns the model's `shapes`, fused and flattened as the arrays of the tree `found` are."""
    fused = {_tail(path) for path in found if _FUSED.fullmatch(path)}
    flat = {_tail(path) for path in found if _is_flat(path, found)}
    stored = {}
    for path, shape in shapes.items():
        if (whole := _fused_path(path)) and _tail(whole) in fused:
            path = whole
            shape = _fused_shape(whole, shapes)
        if _tail(path) in flat:
            shape = (shape[0] * shape[1], shape[2])
        stored[path] = shape
    return stored


def split(
    path: str, tensor: Any, shapes: Shapes, settings: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Splits one layer's stored NumPy, JAX or lazy array into the model's weights.

    An idle indexer's, which the model lacks, gives none.
    """
    if parts(path)[0] not in shapes:
        return
    if isinstance(tensor, LazyTensor):
        yield from _split_lazily(path, tensor, shapes, settings)
        return
    names = parts(path)
    if _EXPERTS.fullmatch(path) and tensor.ndim == 2:
        tensor = tensor.reshape(*shapes[names[0]][:2], -1)
    if len(names) == 1:
        yield path, tensor
    elif len(names) == 3:
        yield from _split_heads(names, tensor, shapes, settings[QKV_SHARDS])
    else:
        halves = tensor.reshape(*shapes[names[0]][:-1], 2, -1)
        yield from ((name, halves[..., index, :]) for index, name in enumerate(names))


def _split_lazily(
    path: str, tensor: LazyTensor, shapes: Shapes, settings: Mapping[str, Any]
) -> Iterator[tuple[str, LazyTensor]]:
    names = parts(path)
    shape = shapes[names[0]]
    if _EXPERTS.fullmatch(path) and tensor.ndim == 2:
        tensor = tensor.unflattened(shape[0])
    if len(names) == 1:
        yield path, tensor
    elif len(names) == 3:
        numbers = np.arange(tensor.shape[-2])[:, None]
        columns = {name: (shapes[name][-2], 1) for name in names}
        for name, heads in _split_heads(names, numbers, columns, settings[QKV_SHARDS]):
            yield name, tensor.take(-2, heads.ravel())
    elif tensor.ndim > len(shape):
        yield from ((name, tensor.at(-2, index)) for index, name in enumerate(names))
    else:
        halves = np.arange(2 * shape[-1]).reshape(2, -1)
        yield from ((name, tensor.take(-1, halves[index])) for index, name in enumerate(names))


def with_head_order(
    settings: Mapping[str, Any], shapes: Shapes, found: Shapes, origin: Origin
) -> Mapping[str, Any]:
    """Returns the settings for `split`. By default the run's mesh gives the heads' order."""
    if not any("/qkv_proj/" in path for path in found):
        return settings
    counts = {shape[-2] for path, shape in shapes.items() if path.endswith("/key/kernel")}
    shards = settings.get(QKV_SHARDS, 1 if 1 in counts else _tensor_parallelism(origin))
    if shards is None:
        raise ConfigError(
            "The order of heads in qkv_proj depends on the run's tensor parallelism, which these "
            f"weights do not record. Set {QKV_SHARDS} to it: 1 if the run had none."
        )
    for kv_heads in counts:
        if shards < 1 or kv_heads % shards:
            raise ConfigError(
                f"{QKV_SHARDS}={shards} does not divide the model's {kv_heads} KV heads. Give the "
                "tensor parallelism of the run that wrote the weights."
            )
    return {**settings, QKV_SHARDS: shards}


def _tensor_parallelism(origin: Origin) -> int | None:
    if origin.converted:
        return 1
    used = {axis for axis, size in origin.mesh.items() if size > 1}
    is_clear = origin.is_maxtext_run and used - _AXES_WITH_WHOLE_HEADS <= {"tensor"}
    return origin.mesh.get("tensor") if is_clear else None


def unfused_shapes(layer: Mapping[str, Shape]) -> dict[str, Shape]:
    """Undoes `stored_shapes` for one layer, with no config.json."""
    shapes: dict[str, Shape] = {}
    for path, shape in layer.items():
        names = parts(path)
        if _is_flat(path, layer):
            experts = layer[_router(path)][-1]
            shape = (experts, shape[0] // experts, shape[1])
        if len(names) == 3:
            heads = layer[path.partition("qkv_proj")[0] + "out/kernel"][0]
            counts = (heads, *[(shape[-2] - heads) // 2] * 2)
            shapes |= {n: (*shape[:-2], c, shape[-1]) for n, c in zip(names, counts, strict=True)}
        elif len(names) == 2 and _EXPERTS.fullmatch(path):
            shapes |= dict.fromkeys(names, (*shape[:-1], shape[-1] // 2))
        elif len(names) == 2:
            shapes |= dict.fromkeys(names, (*shape[:-2], shape[-1]))
        else:
            shapes[path] = shape
    return shapes


def _split_heads(
    names: tuple[str, ...], tensor: Any, shapes: Shapes, shards: int
) -> Iterator[tuple[str, Any]]:
    """Splits `qkv_proj`, where each tensor-parallel shard has its own queries, keys and values."""
    by_shard = tensor.reshape(*tensor.shape[:-2], shards, -1, tensor.shape[-1])
    start = 0
    for name in names:
        stop = start + shapes[name][-2] // shards
        yield name, by_shard[..., start:stop, :].reshape(shapes[name])
        start = stop


def _fused_path(path: str) -> str | None:
    match = _PART.fullmatch(path)
    return match and match[1] + ("wi" if match[2] in _PARTS["wi"] else "qkv_proj") + match[3]


def _fused_shape(path: str, shapes: Shapes) -> Shape:
    each = [shapes[name] for name in parts(path)]
    *rest, width = each[0]
    if len(each) == 3:
        return (*rest[:-1], sum(shape[-2] for shape in each), width)
    return (*rest, 2 * width) if _EXPERTS.fullmatch(path) else (*rest, 2, width)


def _is_flat(path: str, found: Shapes) -> bool:
    """Returns whether these experts are flattened, and so have as many axes as their router."""
    router = found.get(_router(path)) if _EXPERTS.fullmatch(path) else None
    return router is not None and len(found[path]) == len(router)


def _router(path: str) -> str:
    return f"{path.rpartition('/')[0]}/gate/kernel"


def _tail(path: str) -> str:
    """Returns the part of a path that is the same in every layer, scanned or not."""
    return re.sub(r".*(layers\w*|global_layer)/", "", path)
