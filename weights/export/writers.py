"""Writes weights as MaxText's converter does, or as transformers does."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from maxtext_vllm.compat.orbax_checksums import writing_checksums
from maxtext_vllm.families import family_of
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.families.towers.common import TowerFamily
from maxtext_vllm.format_version import FORMAT_VERSION, VERSION_KEY
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.layers.parameters import MoEBiasVar, weights
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.source import model_shapes
from maxtext_vllm.utils.versions import warn_if_untested
from maxtext_vllm.weights.huggingface.tables import ExpertStack, Link, links
from maxtext_vllm.weights.huggingface.tensor_files import CHECKSUM_PREFIX, INDEX, SINGLE, checksum
from maxtext_vllm.weights.maxtext.stacking import SCAN_AXIS, stacks, with_idle_indexers

type Tensors = Iterable[tuple[str, np.ndarray]]


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    """Raises `OSError` for a full disk, which TensorStore and safetensors report differently."""
    try:
        yield
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        cause = str(error).partition(" [")[0]
        raise OSError(f"Could not write the weights. Is the disk full? Cause: {cause}") from error


def write_maxtext(
    folder: Path,
    config: ModelConfig,
    tensors: Tensors,
    *,
    scanned: bool,
    notes: Mapping[str, Any],
    tower: Mapping[str, np.ndarray] | None = None,
) -> Path:
    """Writes step 0 of a training state with no optimizer, and returns its path within `folder`.

    That path is the checkpoint's `load_parameters_path`.
    """
    import orbax.checkpoint as ocp  # Slow to import, and only writing needs it.

    warn_if_untested("orbax-checkpoint")
    values = dict(tensors)
    if scanned:
        config = with_idle_indexers(config)
    declared, shapes = weights(Transformer(config)), model_shapes(config)
    flat = {f"params/params/{path}": np.ascontiguousarray(x) for path, x in (tower or {}).items()}
    for name, stack in stacks(config, SCAN_AXIS if scanned else None).items():
        dtype = next((values[path].dtype for path in stack.paths if path in values), np.float32)
        idle = np.broadcast_to(np.zeros((), dtype), shapes[stack.paths[0]])
        layers = [values.pop(path, idle) for path in stack.paths]
        if len({layer.dtype for layer in layers}) > 1:
            layers = [layer.astype(np.float32) for layer in layers]
        array = layers[0] if stack.axis is None else np.stack(layers, stack.axis)
        array = np.ascontiguousarray(array).reshape(stack.shape(shapes))
        kind = type(declared[stack.paths[0]])
        collection = kind.__name__ if issubclass(kind, MoEBiasVar) else "params"
        flat[f"params/{collection}/{name}"] = array
    tree = {"step": 0, "opt_state": {}, **traverse_util.unflatten_dict(flat, sep="/")}
    chunks = traverse_util.unflatten_dict(
        dict.fromkeys(flat, ocp.SaveArgs(chunk_byte_size=32 << 20)), sep="/"
    )
    save_args = {"step": ocp.SaveArgs(), "opt_state": {}, **chunks}
    # On the item as well as the step, since the item's folder is often copied alone.
    version = {VERSION_KEY: FORMAT_VERSION}
    item = ocp.args.PyTreeSave(tree, save_args=save_args, custom_metadata=version)
    handlers = {"items": ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)}
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
    with (
        _writing(),
        writing_checksums(),
        ocp.CheckpointManager(folder, item_handlers=handlers, options=options) as manager,
    ):
        metadata = {"scan_layers": scanned, **notes, **version}
        manager.save(0, args=ocp.args.Composite(items=item), custom_metadata=metadata)
    return Path("0", "items")


def write_huggingface(folder: Path, tensors: Tensors, shard_bytes: int = 2 << 30) -> None:
    """Writes tensors that have transformers' names."""
    shards: list[list[str]] = []
    shard: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_tensors(folder / f"{len(shards)}.part", shard)
        shards.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > shard_bytes:
            flush()
        shard[name] = tensor
        total = total + tensor.nbytes
    flush()
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for index, file in enumerate([SINGLE] if len(files) == 1 else files):
        (folder / f"{index}.part").rename(folder / file)
    if len(files) > 1:
        names = {name: file for file, held in zip(files, shards, strict=True) for name in held}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": names})


def write_tensors(path: Path, tensors: dict[str, np.ndarray], **notes: str) -> None:
    metadata = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION), **notes}
    checksums = {CHECKSUM_PREFIX + name: checksum(tensor) for name, tensor in tensors.items()}
    with _writing():
        safetensors.numpy.save_file(tensors, path, metadata | checksums)
    path.chmod(0o644)


def their_tensors(
    config: ModelConfig, tensors: Tensors, tower: TowerFamily | None = None
) -> Tensors:
    """Yields a decoder's tensors as transformers stores them, alone or beside such a `tower`."""
    table = links(config, model_shapes(config))
    gains: dict[str, Any] = dict.fromkeys(x.name for x in table.values() if x.form is Form.GAINS)

    def placed() -> Iterator[tuple[Link | ExpertStack, np.ndarray]]:
        for path, weight in tensors:
            link = table[path]
            stack = ExpertStack.of(config, path, link)
            if link.form is Form.GAINS:
                gains[link.name] = weight
            elif link.form is not Form.EXPERTS:
                yield link, weight.astype(np.int64) if link.form is Form.INTEGERS else weight
            elif tower and tower.turns_experts:  # It reads a square as if it were not turned.
                yield (
                    dataclasses.replace(stack, inputs_first=len(set(stack.their_shape[1:])) > 1),
                    weight,
                )
            else:
                yield stack if family_of(config).stacked_experts else link, weight

    ungained = {}
    for name, tensor in assembled(placed()):
        if name in gains:
            ungained[name] = tensor
        else:
            yield tower.decoder_name(name) if tower else name, tensor
    yield from (
        (name, tensor * gains[name].astype(np.float32)) for name, tensor in ungained.items()
    )
    for name, numbers in family_of(config).constant_tensors(config).items():
        yield name, np.array(numbers, np.int64)


def assembled(weights: Iterable[tuple[Link | ExpertStack, np.ndarray]]) -> Tensors:
    """Yields each of transformers' tensors, once every weight that it holds has come."""
    begun: dict[str, tuple[np.ndarray, int]] = {}  # With how many numbers are still to come.
    for place, weight in weights:
        if isinstance(place, Link) and (place.form is Form.EXPERTS or place.columns):
            parts = [weight[:, columns] for columns in place.columns] or weight
            for name, part in zip(place.names, parts, strict=True):
                yield name, np.ascontiguousarray(place.view(part))
            continue
        if place.name not in begun:
            empty = np.empty(place.their_shape, weight.dtype)
            begun[place.name] = empty, empty.size
        tensor, left = begun.pop(place.name)
        if tensor.dtype != weight.dtype:
            tensor = tensor.astype(np.float32)
        place.view(tensor)[...] = weight
        if left == weight.size:
            yield place.name, tensor
        else:
            begun[place.name] = tensor, left - weight.size


def write_config(path: Path, values: Mapping[str, Any]) -> None:
    write_json(path, {**values, VERSION_KEY: FORMAT_VERSION})


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
