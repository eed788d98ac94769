"""A decoder with a score head: transformers', a Tunix critic's, or rows of its own logits' head."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.format_version import check_marker
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import HEAD, HF_CONVENTION
from maxtext_vllm.runtime.scorer import HeadLayers
from maxtext_vllm.source import Source
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import TABLE, usual_name
from maxtext_vllm.weights.huggingface.quantized import with_quantized
from maxtext_vllm.weights.huggingface.tensor_files import list_tensors
from maxtext_vllm.weights.load import checkpoint_path
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext.checkpoint import MaxTextWeights
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint, open_checkpoint
from maxtext_vllm.weights.maxtext.overrides import checked_config
from maxtext_vllm.weights.pooling.embedding_model import has_adapter, headless, open_decoder

_TUNIX_HEADS = "score/kernel", "value_head/kernel"


def open_reward_model(
    values: Mapping[str, Any], files: ModelFiles, settings: Config
) -> tuple[Source, HeadLayers]:
    """Returns the decoder's weights and the score head.

    The source is described as tied, since it has no head for logits.
    """
    config = _checked_config(values, files, settings)
    if path := checkpoint_path(files, settings):
        return _from_tunix(open_checkpoint(path), headless(config), settings)
    head = _stored_head(files, values, config.vocab.embed_dim)
    return open_decoder(config, values, files), head


def open_token_scorer(
    values: Mapping[str, Any],
    files: ModelFiles,
    settings: Config,
    labels: Sequence[int],
    against: int | None,
) -> tuple[Source, HeadLayers]:
    """Returns the decoder's weights, and a head for the logits of `labels`, less `against`'s."""
    config = _checked_config(values, files, settings)
    if checkpoint_path(files, settings):
        raise ConfigError(
            "Scores from tokens' logits need a Hugging Face folder. Write one with `maxtext-vllm "
            "convert`."
        )
    if config.vocab.soft_cap:
        raise ConfigError(
            "This model caps its logits (final_logit_softcapping), which scores from tokens' "
            "logits do not implement. Serve it with --runner generate, and ask for logprobs."
        )
    ids = [*labels, *([] if against is None else [against])]
    if max(ids) >= config.vocab.size:
        raise ConfigError(
            f"The score needs token {max(ids)}, and the model has {config.vocab.size}. Use the "
            "model's own tokenizer."
        )
    stored = with_quantized(list_tensors(files), read_scheme(values))
    tensors = {usual_name(config, name): each for name, each in stored.items()}
    table = tensors.get("lm_head.weight", tensors.get(TABLE) if config.vocab.tied else None)
    if table is None:
        raise WeightsError(
            f"{files} has no lm_head.weight, and so no logits. If it has a score head, drop "
            "classifier_from_token."
        )
    shape = config.vocab.size, config.vocab.embed_dim
    require_match({"lm_head.weight": table.shape}, {"lm_head.weight": shape}, str(files))
    rows = np.asarray(table.lazily()[ids], np.float32) * config.vocab.logits_scale
    kernel = (rows if against is None else rows[:-1] - rows[-1]).T
    return open_decoder(config, values, files), [(kernel, np.zeros(len(labels), np.float32))]


def _checked_config(values: Mapping[str, Any], files: ModelFiles, settings: Config) -> ModelConfig:
    if has_adapter(files, settings):
        raise ConfigError("A scoring model's adapter is not read. Merge it, with any score head.")
    if settings.load_format == "dummy":
        raise ConfigError("A scoring model has no random weights. Drop --load-format dummy.")
    return checked_config(values, settings)


def _stored_head(files: ModelFiles, values: Mapping[str, Any], embed_dim: int) -> HeadLayers:
    tensors = with_quantized(list_tensors(files), read_scheme(values))
    stored = {name: each for name, each in tensors.items() if re.match(r"score\.", name)}
    modules = ["score.0", "score.2"] if "score.0.weight" in stored else ["score"]
    if f"{modules[-1]}.weight" not in stored:
        raise _no_head(files)
    labels = stored[f"{modules[-1]}.weight"].shape[0]
    expected: dict[str, tuple[int, ...]] = {}
    widths = dict.fromkeys(modules, embed_dim)
    widths[modules[-1]] = len(values.get("id2label") or ()) or labels
    for module, width in widths.items():
        expected[f"{module}.weight"] = width, embed_dim
        if f"{module}.bias" in stored:
            expected[f"{module}.bias"] = (width,)
    require_match({n: each.shape for n, each in stored.items()}, expected, f"The head in {files}")
    read = {name: each.read().astype(np.float32) for name, each in stored.items()}
    return [
        (read[f"{module}.weight"].T, read.get(f"{module}.bias", np.zeros(width, np.float32)))
        for module, width in widths.items()
    ]


def _from_tunix(
    checkpoint: Checkpoint, config: ModelConfig, settings: Config
) -> tuple[Source, HeadLayers]:
    name = next((name for name in _TUNIX_HEADS if name in checkpoint.arrays), None)
    if name is None:
        raise _no_head(checkpoint.path)
    (kernel,) = checkpoint.read(name)
    require_match({name: kernel.shape}, {name: (config.vocab.embed_dim, 1)}, str(checkpoint.path))
    arrays = {key.removeprefix("transformer/base/"): a for key, a in checkpoint.arrays.items()}
    decoder = dataclasses.replace(
        checkpoint, arrays={key: array for key, array in arrays.items() if key not in (name, HEAD)}
    )
    if decoder.hf_convention:
        check_marker(decoder.read(HF_CONVENTION)[0], str(checkpoint.path))
    keys = {"normalize_embedding_logits": False, **settings.architecture}  # There are no logits.
    source = MaxTextWeights(config, decoder, settings.model_name, keys)
    return source, [(kernel.astype(np.float32), np.zeros(1, np.float32))]


def _no_head(where: object) -> WeightsError:
    return WeightsError(
        f"{where} has no score head. Name a reward model, drop --convert, or for a reranker that "
        "answers with a token give classifier_from_token in --hf-overrides."
    )
