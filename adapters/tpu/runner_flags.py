"""What tpu-inference's runner must be told of our model, and the options that it would ignore."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpu_inference import envs

from maxtext_vllm.adapters.vllm.environment import TPU_WORKER
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.utils.integers import cdiv

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_REMEDY = f"For that, unset {TPU_WORKER}"

# Each with the value at which it has no effect.
_IGNORED_BY_THE_SAMPLER = {
    "allowed_token_ids": None,
    "bad_words": None,
    "frequency_penalty": 0,
    "logit_bias": None,
    "logprob_token_ids": None,
    "min_p": 0,
    "min_tokens": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


def check_request(params: Any, scores_prompts: bool) -> None:
    from maxtext_vllm.adapters.vllm.options import refuse
    from maxtext_vllm.adapters.vllm.server import refusals

    refusals.check_options(params)
    if params.thinking_token_budget is not None:
        refuse("thinking_token_budget", f"is not implemented by tpu-inference's sampler. {_REMEDY}")
    for name in _ignored(lambda name: getattr(params, name)):
        refuse(name, f"is not implemented by tpu-inference's sampler. {_REMEDY}")
    if params.seed is not None and params.temperature:
        refuse("seed", f"is not implemented by tpu-inference's sampler. {_REMEDY}")
    if params.prompt_logprobs is not None and not scores_prompts:
        refuse("prompt_logprobs", "would not fit. Lower --max-num-batched-tokens")
    if params.logprobs == -1:
        refuse("logprobs", "of -1 gives none in tpu-inference's runner. Give a count")
    if params.logprobs == 0:  # The runner would give none, not even the sampled token's.
        params.logprobs = 1


def can_score_prompts(vllm_config: "VllmConfig") -> bool:
    """Returns whether a whole step's logits fit on a chip, as `prompt_logprobs` needs."""
    size = vllm_config.model_config.get_vocab_size() * 4
    size *= vllm_config.scheduler_config.max_num_batched_tokens
    return bool(size / vllm_config.parallel_config.tensor_parallel_size < 2**30)


def check_sharding(sharding: Any) -> None:
    if sharding.total_devices != sharding.tp_size:
        raise ConfigError(
            "tpu-inference's worker splits this model only by --tensor-parallel-size and "
            f"--enable-expert-parallel, and `vllm serve` adds replicas. Or unset {TPU_WORKER}."
        )


def _ignored(value_of: Callable[[str], Any]) -> list[str]:
    neutral = _IGNORED_BY_THE_SAMPLER
    return [name for name in neutral if value_of(name) and value_of(name) != neutral[name]]


def check_flags(vllm_config: "VllmConfig") -> None:
    from maxtext_vllm.adapters.vllm.config.loading import runner_settings
    from maxtext_vllm.adapters.vllm.config.parallel import mesh_sizes
    from maxtext_vllm.adapters.vllm.config.settings import engine_settings

    if envs.USE_BATCHED_RPA_KERNEL:
        raise ConfigError("USE_BATCHED_RPA_KERNEL has another cache layout. Unset it.")
    if engine_settings(vllm_config).quantize_kvcache:
        raise ConfigError(f"tpu-inference's worker has no quantize_kvcache. {_REMEDY}.")
    for flag, given in {
        "enable_dp_attention": runner_settings(vllm_config).enable_dp_attention,
        "--enable-lora": vllm_config.lora_config,
        "--enable-return-routed-experts": vllm_config.aux_output_config.enabled,
        "--enable-sleep-mode": vllm_config.model_config.enable_sleep_mode,
        "--kv-offloading-size": vllm_config.cache_config.kv_offloading_size is not None,
        "--kv-transfer-config": vllm_config.kv_transfer_config,
        "--nnodes": vllm_config.parallel_config.nnodes > 1 or vllm_config.parallel_config.node_rank,
        "--profiler-config": vllm_config.profiler_config.profiler,
        "--runner pooling": vllm_config.model_config.runner_type == "pooling",
        "--speculative-config": vllm_config.speculative_config,
        "--weight-transfer-config": vllm_config.weight_transfer_config,
    }.items():
        if given:
            raise ConfigError(f"tpu-inference's worker has no {flag} for this model. {_REMEDY}.")
    if mesh_sizes(vllm_config)["data"] > 1:
        raise ConfigError(f"tpu-inference's worker has no data_parallelism. {_REMEDY}.")
    if vllm_config.cache_config.kv_cache_memory_bytes is not None:
        raise ConfigError(f"tpu-inference's worker has no --kv-cache-memory-bytes. {_REMEDY}.")
    if vllm_config.model_config.max_logprobs < 1:
        raise ConfigError("tpu-inference's worker needs --max-logprobs of 1 or more.")
    for name in _ignored(vllm_config.model_config.get_diff_sampling_param().get):
        neutral = json.dumps({name: _IGNORED_BY_THE_SAMPLER[name]})
        raise ConfigError(
            f"The model's default {name} is not implemented by tpu-inference's sampler. Add "
            f"--override-generation-config '{neutral}'. {_REMEDY}."
        )
    if not (mode := vllm_config.model_config.logprobs_mode).endswith("logprobs"):
        raise ConfigError(f"tpu-inference's worker has no --logprobs-mode {mode}. {_REMEDY}.")


def name_our_model(model_config: Any) -> None:
    """Sets the fields by which tpu-inference's runner finds the model and sizes its cache."""
    from maxtext_vllm.adapters.vllm.config.model import config_values
    from maxtext_vllm.adapters.vllm.config.stubs import ARCHITECTURE

    attention = read_config(config_values(model_config)).attentions[0]
    model_config.hf_config.architectures = [ARCHITECTURE]
    if latent := attention.latent:  # One head whose key and value hold the compressed vector.
        text = model_config.hf_text_config
        sizes = model_config.model_arch_config
        text.head_dim = sizes.head_size = cdiv(latent.kv_rank + latent.rope_dim, 2)
        text.num_key_value_heads = sizes.total_num_kv_heads = 1
        sizes.is_deepseek_mla = False
