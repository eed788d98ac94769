"""Runs tpu-inference's kernels on a CPU, in JAX's TPU interpreter.

That cannot follow a reference that is bitcast or reshaped, so its reads and writes are replaced.
Copies complete at once, so this checks numbers: not races, VMEM or Mosaic's compiler. Importing
it changes the process for good, as importing tpu-inference does.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
from jax._src import tpu_info
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.state import types as state
from jax.experimental.pallas import tpu as pltpu
from tokamax._src import config as tokamax_config
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel, tuned_block_sizes_hd64

CHIPS = {6: pltpu.ChipVersion.TPU_V6E, 7: pltpu.ChipVersion.TPU_7X}


@contextlib.contextmanager
def interpreted(generation=6, **changes):
    """Kernels choose their blocks for this generation of TPU, with these `TpuInfo` fields."""
    chip = dataclasses.replace(pltpu.get_tpu_info_for_chip(CHIPS[generation], 1), **changes)
    jax.clear_caches()  # The kernels are jitted, and would keep another chip's blocks.
    with (
        mock.patch.dict(tpu_info.registry, cpu=lambda: chip),
        mock.patch.object(kernel, "get_tpu_version", lambda: generation),
        mock.patch.object(tuned_block_sizes_hd64, "get_tpu_version", lambda: generation),
        mock.patch.object(tuned_block_sizes_hd64, "get_device_name", lambda: f"TPU v{generation}"),
        tokamax_config.disable_multi_core_mode(True),
        pltpu.force_tpu_interpret_mode(),
    ):
        yield


def _content(device, core, space, buffer):
    """The buffer's own array, made writable."""
    space = interpreter.TPU_MEMORY_SPACE_NAMES[int(space)]
    core = interpreter._local_core_id_or_zero_if_hbm(int(core), space)
    held = interpreter._get_shared_memory().mem[space, int(buffer), int(device), core]
    flags = held.content.flags
    if held.shape != held.logical_shape or not (flags.c_contiguous and flags.writeable):
        held._content = np.array(held.content[tuple(map(slice, held.logical_shape))], order="C")
    return held.content


def _bytes(array):
    return array.reshape(-1).view(np.uint8).reshape(*array.shape, array.itemsize)


def _view(x, dtype, transforms):
    """The last axis of `x` is each number's bytes."""
    for transform in jax.tree.map(int, transforms):
        if isinstance(transform, state.ReshapeTransform):
            x = x.reshape(*transform.shape, x.shape[-1])
        elif isinstance(transform, state.BitcastTransform):
            dtype = np.dtype(transform.dtype)
            *leading, _, lanes, size = x.shape
            if size != dtype.itemsize:  # A TPU packs narrow types along the second-minor axis.
                x = x.swapaxes(-2, -3).reshape(*leading, lanes, -1, dtype.itemsize)
                x = x.swapaxes(-2, -3)
        else:
            x = _indexed(x, transform.indices)
    return x, dtype


def _indexed(x, indices):
    for axis, index in reversed(list(enumerate(indices))):
        length = x.shape[axis]
        before = (slice(None),) * axis
        if isinstance(index, int):  # gmm_v2 reads one row past its end, and drops it.
            x = x[*before, min(index, length - 1)]
            continue
        last = index.start + (index.size - 1) * index.stride
        if index.size and not 0 <= index.start <= last < length:
            raise IndexError(f"{index} is out of bounds for {length}")
        if index.stride:
            x = x[*before, index.start : last + index.stride : index.stride]
        else:
            x = x.take([index.start] * index.size, axis)
    return x


@functools.lru_cache(32)
def _places(shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def _read(content, transforms):
    x, dtype = _view(_bytes(content), content.dtype, transforms)
    return np.array(x, order="C").view(dtype)[..., 0]


def _write(content, transforms, value):
    raw = _bytes(content)
    x, _ = _view(raw, content.dtype, transforms)
    value = _bytes(np.array(value, order="C")).reshape(x.shape)
    if np.may_share_memory(x, raw):
        x[...] = value
    elif x.size:
        raw.reshape(-1)[_view(_places(raw.shape), content.dtype, transforms)[0]] = value


def get(token, device, core, space, buffer, transforms, *_, **__):
    return token, _read(_content(device, core, space, buffer), transforms)


def store(token, device, core, space, buffer, transforms, value, *_, **__):
    _write(_content(device, core, space, buffer), transforms, value)
    return token


def swap(token, device, core, space, buffer, transforms, value, mask, **_):
    content = _content(device, core, space, buffer)
    old = _read(content, transforms)
    _write(content, transforms, value if mask is None else np.where(mask, value, old))
    return token, old


def dma_start(token, device, core, space, buffer, transforms, *destination, **_):
    _, value = get(token, device, core, space, buffer, transforms)
    return store(token, device, core, *destination[:3], value)


def dma_wait(token, *_, **__):
    return token


for replacement in get, store, swap, dma_start, dma_wait:
    mock.patch.object(interpreter, replacement.__name__, replacement).start()
