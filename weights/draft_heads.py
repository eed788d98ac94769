"""The weights of an MTP layer or an EAGLE-3 head, without those that it takes from the target."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of, read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.families.common.tensors import Renames
from maxtext_vllm.families.draft_heads import eagle3_config, mtp_config
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import TABLE, LinkedTensors, usual_name
from maxtext_vllm.weights.huggingface.pickles import tensors_or_pickles
from maxtext_vllm.weights.huggingface.quantized import with_quantized
from maxtext_vllm.weights.huggingface.tensor_files import (
    Stored,
    list_tensors,
)
from maxtext_vllm.weights.maxtext.orbax_folders import is_checkpoint_folder

_EAGLE3: Renames = {
    r"t2d|verifier_": None,  # Only training reads these.
    r"(model\.)?(midlayer|layers\.0)\.hidden_norm\.": "model.layers.0.hnorm.",
    r"(model\.)?(midlayer|layers\.0)\.": "model.layers.0.",
    r"(model\.)?(?=(fc|fc_norm|input_norm|norm|embed_tokens)\.)": "model.",
    r"": "",
}


def open_mtp(files: ModelFiles, target: ModelConfig) -> LinkedTensors:
    if is_checkpoint_folder(files.folder):
        raise WeightsError(
            f"{files} is a MaxText checkpoint, whose MTP layers are not read. In "
            '--speculative-config, name the Hugging Face model that it came from with "model".'
        )
    values = files.config()
    model = read_config(values)
    config = mtp_config(model, target)
    renames = family_of(model).mtp_tensors
    assert renames is not None
    tensors = with_quantized(list_tensors(files), read_scheme(values))
    found = {usual_name(model, name): each for name, each in tensors.items()}
    stored = _renamed(found, renames(model))
    if not stored:
        raise WeightsError(
            f"{files} has no MTP layer: transformers leaves it out when it saves a model. In "
            '--speculative-config, name the published model with "model".'
        )
    return _linked(config, stored, files, borrowed={EMBEDDING, HEAD})


def open_eagle3(files: ModelFiles, target: ModelConfig) -> LinkedTensors:
    values = files.config()
    config = eagle3_config(values, target)
    stored = _renamed(with_quantized(tensors_or_pickles(files), read_scheme(values)), _EAGLE3)
    if offsets := stored.pop("d2t", None):
        ids = _target_ids(offsets, config.vocab.size, files)
        if len(ids) < config.vocab.size:
            stored["d2t"] = Stored(ids.shape, "float32", lambda: ids.astype(np.float32))
    return _borrowing(config, stored, files, target)


def _borrowing(
    config: ModelConfig, stored: dict[str, Stored], files: ModelFiles, target: ModelConfig
) -> LinkedTensors:
    """As in vLLM, an EAGLE-3 head with no table or no output head of its own has the target's."""
    vocab = config.vocab
    assert vocab.draft_head is not None
    same_width = vocab.embed_dim == target.vocab.embed_dim
    borrowed = {EMBEDDING} if same_width and TABLE not in stored else set()
    if same_width and "lm_head.weight" not in stored and not vocab.draft_head.vocab_size:
        if not target.vocab.tied:
            borrowed.add(HEAD)
        elif borrowed:
            config = replace(config, vocab=replace(vocab, tied=True))
    return _linked(config, stored, files, borrowed)


def _renamed(tensors: Mapping[str, Stored], renames: Renames) -> dict[str, Stored]:
    renamed = {}
    for name, stored in tensors.items():
        match = next(filter(None, (re.match(start, name) for start in renames)), None)
        if match and (start := renames[match.re.pattern]) is not None:
            renamed[start + name[match.end() :]] = stored
    return renamed


def _target_ids(offsets: Stored, vocab_size: int, files: ModelFiles) -> np.ndarray:
    """Returns the target's id for each of the head's ids. `d2t` holds the differences."""
    ids = offsets.read().ravel()
    ids = ids + np.arange(len(ids))
    if not np.isin(ids, np.arange(vocab_size)).all():
        raise WeightsError(f"d2t in {files} points outside the vocabulary. Download it again.")
    return ids


def _linked(
    config: ModelConfig, stored: dict[str, Stored], files: ModelFiles, borrowed: set[str]
) -> LinkedTensors:
    shapes = {path: shape for path, shape in model_shapes(config).items() if path not in borrowed}
    return LinkedTensors(config, stored, shapes, str(files))
