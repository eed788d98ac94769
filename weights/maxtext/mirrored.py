"""Reads the `m3` models whose modules have transformers' names, and compute what those do.

Each layer's array is shown as the tensor that transformers would store, for the family's table.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
import tensorstore as ts

from maxtext_vllm.families import family_of
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.huggingface.checkpoint import LinkedTensors
from maxtext_vllm.weights.huggingface.tensor_files import Stored
from maxtext_vllm.weights.maxtext.checkpoint import refuse_unservable
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint
from maxtext_vllm.weights.maxtext.orbax_folders import reading

_BEFORE_SCAN = re.compile(r"(?:prefix_)?layers[_/](\d+)/(.*)")
_IN_SCAN = re.compile(r"(?:super_block|cycles)/[a-z]+_(\d+)/(.*)")
_AFTER_SCAN = re.compile(r"suffix_layers[_/](\d+)/(.*)")
_NOT_TURNED = re.compile(r"(embedding|conv1d/weight|compress_ape|compress_gate)$")


def is_mirrored(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    return family_of(config).maxtext.m3_mirrors_transformers and EMBEDDING not in checkpoint.arrays


def mirrored_weights(config: ModelConfig, checkpoint: Checkpoint) -> LinkedTensors:
    refuse_unservable(checkpoint)
    tensors = {
        _their_name(path): _stored(checkpoint, path, array)
        for path, array in _by_layer(config, checkpoint)
    }
    return LinkedTensors(config, tensors, model_shapes(config), str(checkpoint.path))


def _by_layer(config: ModelConfig, checkpoint: Checkpoint) -> Iterator[tuple[str, ts.TensorStore]]:
    """Yields each layer's arrays under `layers/N`, and the others but for the MTP module's."""
    arrays = {name.removeprefix("decoder/"): array for name, array in checkpoint.arrays.items()}
    before = len({found[1] for found in map(_BEFORE_SCAN.fullmatch, arrays) if found})
    stacks = {found[1]: arrays[found[0]] for found in map(_IN_SCAN.fullmatch, arrays) if found}
    after = before + sum(array.shape[0] for array in stacks.values())
    for name, array in arrays.items():
        if found := _BEFORE_SCAN.fullmatch(name):
            yield f"layers/{found[1]}/{found[2]}", array
        elif found := _AFTER_SCAN.fullmatch(name):
            yield f"layers/{after + int(found[1])}/{found[2]}", array
        elif found := _IN_SCAN.fullmatch(name):
            for block in range(array.shape[0]):
                index = before + block * len(stacks) + int(found[1])
                yield f"layers/{index}/{found[2]}", array[block]
        elif name.startswith("ple/"):  # A scan keeps the n-gram embeddings apart.
            index = next((i for i, layer in enumerate(config.layers) if layer.ngrams), 0)
            yield f"layers/{index}/{name}", array
        elif not name.startswith("mtp/"):
            yield name, array


def _their_name(path: str) -> str:
    path = re.sub(r"^token_embedder/", "embed_tokens/", path)
    path = re.sub(r"(/linear)?/kernel$|/embedding$|(norm\w*)/scale$", r"\2/weight", path)
    name = path.replace("/", ".")
    return name if name.startswith("lm_head") else f"model.{name}"


def _stored(checkpoint: Checkpoint, path: str, array: ts.TensorStore) -> Stored:
    if "/experts/" in path and array.ndim > 2:  # Gate and up lie along the last axis but one.
        turned = array.transpose([0, *range(2, array.ndim), 1])
        shape = array.shape[0], math.prod(array.shape[2:]), array.shape[1]
    else:
        turned = array if _NOT_TURNED.search(path) else array.T
        shape = turned.shape

    def read() -> np.ndarray:
        with reading(checkpoint.path, path):
            return np.asarray(turned.read().result()).reshape(shape)

    return Stored(shape, array.dtype.name, read)
