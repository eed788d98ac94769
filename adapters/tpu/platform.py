"""tpu-inference's platform, serving our model and refusing what its runner would ignore."""

from typing import TYPE_CHECKING, Any

from tpu_inference import envs
from tpu_inference.platforms.tpu_platform import TpuPlatform

from maxtext_vllm.adapters.vllm.platform import check_model
from maxtext_vllm.adapters.vllm.plugin import TPU_WORKER
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_REMEDY = f"On one host, {TPU_WORKER}=maxtext has it"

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


class MaxTextTpuPlatform(TpuPlatform):
    serves_maxtext = True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.model_config is not None:
            check_model(vllm_config)
            _check_runner(vllm_config)
            _name_our_model(vllm_config.model_config)
        super().check_and_update_config(vllm_config)
        sharding = vllm_config.sharding_config
        if sharding.total_devices != sharding.tp_size:
            raise ConfigError(
                "tpu-inference's worker splits this model only by --tensor-parallel-size and "
                f"--enable-expert-parallel, and `vllm serve` adds replicas. {_REMEDY} all."
            )

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from maxtext_vllm.adapters.vllm import refusals

        refusals.check_request(params)
        given = {n: getattr(params, n) for n in _IGNORED_BY_THE_SAMPLER}
        ignored = [n for n, v in given.items() if v and v != _IGNORED_BY_THE_SAMPLER[n]]
        if params.seed is not None and params.temperature:
            ignored.append("seed")
        for name in ignored:
            refusals.refuse(
                name,
                f"is not implemented by tpu-inference's sampler. {_REMEDY}. If it is the model's "
                "own default, start with --generation-config vllm",
            )


def _check_runner(vllm_config: "VllmConfig") -> None:
    from maxtext_vllm.adapters.vllm.parallel import mesh_sizes

    if envs.MODEL_IMPL_TYPE not in ("auto", "flax_nnx"):
        raise ConfigError("MODEL_IMPL_TYPE would serve another model than MaxText's. Unset it.")
    if envs.USE_BATCHED_RPA_KERNEL:
        raise ConfigError("USE_BATCHED_RPA_KERNEL has another cache layout. Unset it.")
    if mesh_sizes(vllm_config)["data"] > 1:
        raise ConfigError(f"tpu-inference's worker has no data_parallelism. {_REMEDY}.")
    if not (mode := vllm_config.model_config.logprobs_mode).endswith("logprobs"):
        raise ConfigError(f"tpu-inference's worker has no --logprobs-mode {mode}. {_REMEDY}.")


def _name_our_model(model_config: Any) -> None:
    """The runner finds the model, and sizes its cache, by these fields."""
    from maxtext_vllm.adapters.vllm.model import ARCHITECTURE, config_values

    attention = read_config(config_values(model_config)).layers[0].attention
    model_config.hf_config.architectures = [ARCHITECTURE]
    if latent := attention.latent:  # One head whose key and value hold the compressed vector.
        text, sizes = model_config.hf_text_config, model_config.model_arch_config
        text.head_dim = sizes.head_size = -(-(latent.kv_rank + latent.rope_dim) // 2)
        text.num_key_value_heads = sizes.total_num_kv_heads = 1
        sizes.is_deepseek_mla = False
