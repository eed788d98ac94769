"""Tells checkpoints apart, from samples of their weights or from all of them."""

import hashlib
import random
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from maxtext_vllm.config import Config
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.pickles import tensors_or_pickles
from maxtext_vllm.weights.load import checkpoint_path
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from maxtext_vllm.weights.maxtext.orbax_folders import reading

_TENSORS = 1024
_ORBAX_ARRAYS = 32  # Each costs a whole chunk.
_EDGE = 4


def fingerprint(files: ModelFiles, settings: Config) -> str:
    """Returns a digest that is the same for every copy of a checkpoint, wherever it lies."""
    digest = hashlib.sha256()
    if path := checkpoint_path(files, settings):
        checkpoint = open_checkpoint(path)
        for name in _some(checkpoint.arrays, _ORBAX_ARRAYS):
            array = checkpoint.arrays[name]
            corner = tuple(slice(min(size, _EDGE)) for size in array.shape)
            with reading(checkpoint.path, name):
                digest.update(array[corner].read().result().tobytes())
    elif settings.load_format != "dummy":
        tensors = tensors_or_pickles(files)
        for name in _some(tensors, _TENSORS):
            digest.update(tensors[name].sample())
    return digest.hexdigest()[:16]


def digest_of(tensors: Iterable[tuple[str, Any]]) -> str:
    """Returns a digest of every number in these named arrays or trees, in whatever order."""
    digests = [
        (path, index, hashlib.sha256(np.ascontiguousarray(array).view(np.uint8)).hexdigest())
        for path, tree in tensors
        for index, array in enumerate(jax.tree.leaves(tree))
    ]
    return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()[:16]


def _some(names: Iterable[str], count: int) -> list[str]:
    """Picks names at random, since a fixed stride could miss one kind of matrix in every layer."""
    ordered = sorted(names)
    return random.Random(0).sample(ordered, min(count, len(ordered)))
