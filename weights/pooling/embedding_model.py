"""A decoder whose hidden states are the result, so that it needs no head."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import Source
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import HuggingFaceWeights
from maxtext_vllm.weights.load import checkpoint_path, open_weights
from maxtext_vllm.weights.lora.peft_config import CONFIG as PEFT_CONFIG
from maxtext_vllm.weights.maxtext.overrides import checked_config

_HEADS = r"(score|lm_head)\..*"


def open_embedding_model(values: Mapping[str, Any], files: ModelFiles, settings: Config) -> Source:
    is_random = settings.load_format == "dummy"
    if is_random or checkpoint_path(files, settings) or has_adapter(files, settings):
        return open_weights(values, files, settings)
    return open_decoder(checked_config(values, settings), values, files)


def open_decoder(config: ModelConfig, values: Mapping[str, Any], files: ModelFiles) -> Source:
    return HuggingFaceWeights(headless(config), files, read_scheme(values), unread=_HEADS)


def headless(config: ModelConfig) -> ModelConfig:
    """Returns the model described as tied, which has no tensor for logits."""
    return dataclasses.replace(config, vocab=dataclasses.replace(config.vocab, tied=True))


def has_adapter(files: ModelFiles, settings: Config) -> bool:
    beside = not checkpoint_path(files, settings) and files.find(PEFT_CONFIG)
    return bool(beside or settings.lora_restore_path or settings.hf_lora_adapter_path)
