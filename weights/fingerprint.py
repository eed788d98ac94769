"""Tells checkpoints apart from samples of their weights, without reading them whole."""

import hashlib
import random
from collections.abc import Iterable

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


def _some(names: Iterable[str], count: int) -> list[str]:
    """Picks names at random, since a fixed stride could miss one kind of matrix in every layer."""
    ordered = sorted(names)
    return random.Random(0).sample(ordered, min(count, len(ordered)))
