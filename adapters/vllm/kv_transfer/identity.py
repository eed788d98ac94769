"""What a prefill server and a decode server must agree on: the model, and each prompt."""

import dataclasses
import hashlib
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from maxtext_vllm.adapters.vllm.config.loading import runner_settings
from maxtext_vllm.adapters.vllm.distributed.agreement import describe_config
from maxtext_vllm.config.schema import STORAGE_SETTINGS
from maxtext_vllm.source import Source
from maxtext_vllm.utils import versions
from maxtext_vllm.weights.fingerprint import digest_of

_LONGEST_VALUE = 40


def describe_server(vllm_config: VllmConfig, source: Source, tower: Any) -> dict[str, Any]:
    """Returns all that decides a page's numbers. It reads every weight again."""
    described = describe_config(vllm_config, source)
    described.pop("transformers_version in config.json", None)
    settings = runner_settings(vllm_config)
    return described | {
        "maxtext-vllm's version": versions.installed("maxtext-vllm"),
        "dtype": vllm_config.model_config.dtype,
        **{name: getattr(settings, name) for name in sorted(STORAGE_SETTINGS)},
        "the architecture": dataclasses.replace(source.config, config_json=""),
        "the weights": digest_of(source.tensors()),
        "the tower's weights": tower and digest_of(tower.tensors()),
    }


def in_short(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else hashlib.sha256(text.encode()).hexdigest()[:16]


def prompt_digest(request: Request, server: dict[str, str]) -> str:
    """Returns a name for a prompt's pages. No client can make two unlike servers agree on one."""
    adapter = request.lora_request and request.lora_request.lora_path  # The digest of its contents.
    media = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
    parts = (
        request.prompt_token_ids,
        request.prompt_is_token_ids,
        adapter,
        request.cache_salt,
        media,
    )
    digest = hashlib.sha256(ascii((sorted(server.items()), parts)).encode())
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
