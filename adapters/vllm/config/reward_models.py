"""Which checkpoints are reward models, and what vLLM's front end must be told of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vllm.config import PoolerConfig, VllmConfig

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES

_FAMILIES_OWN = {
    name: model for family in FAMILIES.values() for name, model in family.reward_models.items()
}
_SUFFIXES = "ForSequenceClassification", "ForTokenClassification", *_FAMILIES_OWN
_HONOURED = frozenset(
    """
    enable_flash_late_interaction logit_mean logit_sigma pooling_type returned_token_ids
    seq_pooling_type step_tag_id task tok_pooling_type use_activation
    """.split()
)


def reward_architecture(values: Mapping[str, Any]) -> str | None:
    names = values.get("architectures") or ()
    return next((name for name in names if str(name).endswith(_SUFFIXES)), None)


def complete_arguments(arguments: Any, architecture: str) -> None:
    """Gives a reward model the pooling defaults that vLLM's own class for it has."""
    if arguments.runner not in ("auto", "pooling") or arguments.convert == "embed":
        raise ConfigError(f"A {architecture} only gives scores. Drop --runner and --convert.")
    arguments.runner = "pooling"
    arguments.convert = "classify"
    given = arguments.pooler_config or {}
    pooler = PoolerConfig(**given) if isinstance(given, Mapping) else dataclasses.replace(given)
    if (own := _FAMILIES_OWN.get(architecture)) is not None:
        pooler.task = pooler.task or "token_classify"
        if own.step_tag is None:
            pooler.use_activation = bool(pooler.use_activation)
        else:
            pooler.tok_pooling_type = pooler.tok_pooling_type or "STEP"
            pooler.step_tag_id = own.step_tag if pooler.step_tag_id is None else pooler.step_tag_id
    arguments.pooler_config = pooler
    if pooler.tok_pooling_type == "STEP" and arguments.enable_chunked_prefill is None:
        arguments.enable_chunked_prefill = True  # vLLM's own pooler could not.


def check_pooler(vllm_config: VllmConfig) -> None:
    model = vllm_config.model_config
    pooler = model.pooler_config
    if model.runner_type != "pooling":
        if pooler is not None:
            raise ConfigError("--pooler-config is for a reward model, and this is none. Drop it.")
        return
    if model.convert_type != "classify":
        raise ConfigError(
            "maxtext-vllm does not implement --runner pooling for embeddings. Only reward models "
            "are pooled: for a checkpoint with a score head, add --convert classify."
        )
    if vllm_config.lora_config:
        raise ConfigError("A reward model has no adapter for each request. Drop --enable-lora.")
    plain = PoolerConfig()
    names = (field.name for field in dataclasses.fields(pooler) if field.name not in _HONOURED)
    refused = [name for name in names if getattr(pooler, name) != getattr(plain, name)]
    if pooler.seq_pooling_type != "LAST":
        refused.append(f"pooling_type {pooler.seq_pooling_type}")
    if pooler.step_tag_id is not None and pooler.tok_pooling_type != "STEP":
        refused.append("step_tag_id without pooling_type STEP")
    if refused:
        raise ConfigError(
            f"maxtext-vllm does not implement {refused[0]} in --pooler-config. Drop it."
        )
