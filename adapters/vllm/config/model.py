"""`MaxTextForCausalLM` as vLLM's front end sees it, and vLLM's config as our loader needs it."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.platforms import current_platform

from maxtext_vllm.adapters.vllm.config import pooling_models
from maxtext_vllm.adapters.vllm.config.parallel import fold_expert_flag
from maxtext_vllm.adapters.vllm.config.stubs import ARCHITECTURE, VISION_STUBS, MaxTextForCausalLM
from maxtext_vllm.errors import ConfigError, suggest
from maxtext_vllm.families import consolidated, family_of_config_json, read_config, text_config
from maxtext_vllm.families.common.quantization import SCHEME_KEYS
from maxtext_vllm.utils import host
from maxtext_vllm.weights.hf_overrides import overridden
from maxtext_vllm.weights.hub import ModelFiles

logger = logging.getLogger(__name__)

_VALUES = "maxtext_vllm_values"  # On transformers' config, which travels to the engine's process.
_END_TOKENS = "maxtext_vllm_end_tokens"
# Overrides that vLLM's front end reads, beside those that every transformers config has.
_READ_BY_VLLM = {"head_dtype", "max_model_len", "max_seq_len", "model_max_length", "torch_dtype"}

# What vLLM had for each name that we have claimed: its model, and its hooks for the config.
_vllms_own: dict[str, tuple[Any, Any]] = {}


class _ConfigHooks(VerifyAndUpdateConfig):
    """Hooks that run before vLLM acts on the config, where the platform's hook comes too late."""

    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        if model_config.runner != "draft":  # vLLM has rewritten that; the worker reads the file.
            if not hasattr(model_config.hf_config, _VALUES):
                setattr(model_config.hf_config, _VALUES, _read_values(model_config))
            read_config(config_values(model_config))
            pooling_models.complete_model_config(model_config, config_values(model_config))
        vars(model_config.hf_config).pop("dual_chunk_attention_config", None)  # See `_fit_length`.
        for config in model_config.hf_config, model_config.hf_text_config:
            # Or vLLM would set up kernels of its own for it.
            removed = [vars(config).pop(key, None) for key in SCHEME_KEYS]
            if any(removed):
                model_config.model_arch_config = model_config.get_model_arch_config()
        # Otherwise vLLM turns cache groups off, for the sake of its own kernels' speed.
        model_config.attention_chunk_size = None
        # vLLM would keep the replicas of a model with experts in lock step, to share those.
        model_config.model_arch_config.num_experts = 0

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        _fit_length(vllm_config)
        end_tokens(vllm_config.model_config)  # Its files may be gone by the first request.
        sizes = fold_expert_flag(vllm_config)
        if sizes["expert"] * sizes["tensor"] > 1:
            # Not at the top: it imports JAX, which takes a while.
            from maxtext_vllm.runtime.sharding_plan import check_sharding

            config = read_config(config_values(vllm_config.model_config))
            check_sharding(config, sizes["expert"], sizes["tensor"])
        outputs = vllm_config.structured_outputs_config
        family = family_of_config_json(config_values(vllm_config.model_config))
        if family.reasoning_parser and not vllm_config.model_config.skip_tokenizer_init:
            outputs.reasoning_parser = outputs.reasoning_parser or family.reasoning_parser


def _fit_length(vllm_config: VllmConfig) -> None:
    """Cuts vLLM's default `max_model_len` to what we can serve, and checks one that is given.

    That default counts on extensions of the context that we do not have. Where a flag of the
    model's lifts the limit, a longer `max_model_len` sets it, as in vLLM.
    """
    model_config = vllm_config.model_config
    values = config_values(model_config)
    config = read_config(values)
    if config.longer_needs and model_config.original_max_model_len in (None, -1):
        model_config.max_model_len = min(model_config.max_model_len, config.max_positions)
    flag = config.longer_with
    if flag and flag not in values and model_config.max_model_len > config.max_positions:
        logger.warning(
            "--max-model-len is over %d, so %s applies to every request, as in vLLM. Sequences up "
            "to that length then get other logits than in transformers. To avoid that, lower it.",
            config.max_positions,
            flag,
        )
        values[flag] = True
        setattr(model_config.hf_config, _VALUES, values)
        config = read_config(values)
    config.check_length(model_config.max_model_len)


def register() -> None:
    """Registers our model with vLLM, under its own name and under every architecture's.

    vLLM's torch models cannot run on our platform. A model is thus served, or refused, without a
    slow import of its torch twin. On a TPU those models do run, under tpu-inference, so there the
    names are taken once the model is known.
    """
    if not hasattr(type(current_platform), "serves_maxtext"):
        raise ConfigError(
            "vLLM did not pick maxtext-vllm's platform. Unset VLLM_TARGET_DEVICE, "
            "which makes vLLM skip platform plugins."
        )
    ModelRegistry.register_model(ARCHITECTURE, MaxTextForCausalLM)
    MODELS_CONFIG_MAP[ARCHITECTURE] = _ConfigHooks
    if not host.on_tpu():
        claim_all()


def claim_all() -> None:
    for name in ModelRegistry.get_supported_archs() - {ARCHITECTURE}:
        claim(name)


def release_all() -> None:
    """Gives every name back to vLLM's own model."""
    for name, own in _vllms_own.items():
        for table, entry in zip((ModelRegistry.models, MODELS_CONFIG_MAP), own, strict=True):
            if entry is None:
                del table[name]
            else:
                table[name] = entry
    _vllms_own.clear()


def claim(architecture: str) -> None:
    own = ModelRegistry.models.get(architecture), MODELS_CONFIG_MAP.get(architecture)
    _vllms_own.setdefault(architecture, own)
    ModelRegistry.models[architecture] = ModelRegistry.models[ARCHITECTURE]
    if architecture in VISION_STUBS:
        ModelRegistry.register_model(architecture, VISION_STUBS[architecture])
    MODELS_CONFIG_MAP[architecture] = _ConfigHooks


def is_ours(vllm_config: VllmConfig) -> bool:
    return not host.on_tpu() or hasattr(vllm_config.model_config.hf_config, _VALUES)


def config_values(model_config: ModelConfig) -> dict[str, Any]:
    """Returns the values of config.json, after `--hf-config-path` and `--hf-overrides`."""
    return dict(getattr(model_config.hf_config, _VALUES))


def end_tokens(model_config: ModelConfig) -> Sequence[int]:
    """Returns the model's end tokens.

    They are those of every other front end, unless `--generation-config` names a folder.
    """
    if not hasattr(model_config.hf_config, _END_TOKENS):
        setattr(model_config.hf_config, _END_TOKENS, list(_read_end_tokens(model_config)))
    tokens: list[int] = getattr(model_config.hf_config, _END_TOKENS)
    return tokens


def _read_end_tokens(model_config: ModelConfig) -> Sequence[int]:
    def files(source: str) -> ModelFiles:
        return ModelFiles(source, model_config.revision, model_config.hf_token)

    if model_config.generation_config not in ("auto", "vllm"):
        listed = model_config.try_get_generation_config().get("eos_token_id")
        return [listed] if isinstance(listed, int) else listed or ()
    elsewhere = model_config.hf_config_path
    return files(model_config.model).end_tokens(files(elsewhere) if elsewhere else None)


def _read_values(model_config: ModelConfig) -> dict[str, Any]:
    """Reads config.json from the file, as `load_model` does, so that both build one model."""
    files = ModelFiles(
        model_config.hf_config_path or model_config.model,
        model_config.revision,
        model_config.hf_token,
        consolidated=model_config.config_format == consolidated.VLLM_NAME,
    )
    # vLLM takes a hub's error, or a file that it cannot read, for "no such file".
    if model_config.generation_config == "auto" and (path := files.find("generation_config.json")):
        try:
            GenerationConfig._dict_from_json_file(path)
        except ValueError as error:
            raise ConfigError(
                f"transformers cannot read {path}: {error}. Save it as JSON in plain UTF-8."
            ) from None
    overrides = model_config.hf_overrides
    if callable(overrides):
        return dict(model_config.hf_config.to_dict())
    in_file = files.config()
    values = overridden(in_file, overrides)
    known = {
        *in_file,
        *text_config(in_file),
        *_READ_BY_VLLM,
        *pooling_models.overrides_read(model_config),
        *dir(type(model_config.hf_text_config)),
    }
    for key in overrides.keys() - known:
        others = {name: value for name, value in overrides.items() if name != key}
        has_effect = read_config(overridden(in_file, others)) != read_config(values)
        if not (has_effect or key.startswith("rope_")):
            raise ConfigError(
                f"--hf-overrides has {key!r}, which this model does not read.{suggest(key, known)} "
                "Drop it."
            )
    return values
