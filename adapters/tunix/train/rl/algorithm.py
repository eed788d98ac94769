"""The settings as one of Tunix's algorithms."""

from typing import Any

from jax.sharding import Mesh
from tunix.rl.grpo.grpo_learner import GRPOConfig
from tunix.rl.ppo.ppo_learner import PPOConfig

from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config import Config, make_config


def with_correction(
    settings: Settings, config: Config, *, has_experts: bool, mesh: Mesh
) -> Settings:
    """Settles `sampler_is=auto`. Whatever compares sampler and trainer needs the same routing."""
    correction = settings.sampler_is
    if correction == "auto":
        # With `use_rollout_logps`, the loss's own ratio is the correction.
        needless = settings.use_rollout_logps or _is_exact(config, mesh)
        correction = None if needless and not settings.off_policy_steps else "token"
    compared = bool(correction) or settings.use_rollout_logps
    replay = settings.return_routed_experts or (has_experts and compared)
    return settings.model_copy(update={"sampler_is": correction, "return_routed_experts": replay})


def _is_exact(config: Config, mesh: Mesh) -> bool:
    """Returns whether trainer and sampler both run on a CPU in float32, unquantized.

    An accelerator rounds the inputs of a product even in float32.
    """
    return mesh.devices.flat[0].platform == "cpu" and all(
        {each.dtype, each.weight_dtype} <= {None, "float32"}
        and not (each.quantization or each.quantize_kvcache)
        for each in (config, make_config(config.vllm_additional({})["maxtext_config"]))
    )


def uses_samplers_logprobs(settings: Settings) -> bool:
    return settings.use_rollout_logps or bool(settings.sampler_is)


def algorithm(settings: Settings) -> Any:
    shared = {
        "num_iterations": settings.num_iterations,
        "beta": settings.grpo_beta,
        "epsilon": settings.grpo_epsilon,
        "epsilon_high": settings.epsilon_high,
        "epsilon_c": settings.epsilon_c,
        "sampler_is": settings.sampler_is,
        "sampler_is_threshold": settings.sampler_is_threshold,
    }
    if settings.is_ppo:
        return PPOConfig(
            **shared,
            gamma=settings.gamma,
            gae_lambda=settings.gae_lambda,
            clip_range_value=settings.clip_range_value,
            entropy_coef=settings.entropy_coef,
            kl_method=settings.kl_loss_mode,
            use_rollout_logps=uses_samplers_logprobs(settings),
        )
    return GRPOConfig(
        **shared,
        num_generations=settings.num_generations,
        advantage_estimator=settings.advantage_estimator,
        loss_algo=settings.loss_algo,
        loss_agg_mode=settings.loss_agg_mode,
        kl_loss_mode=settings.kl_loss_mode,
        # With one update a batch and no log-probabilities from the sampler, Tunix needs no pass
        # to find the old policy's: they are the new one's.
        use_rollout_logps=uses_samplers_logprobs(settings) or settings.num_iterations == 1,
    )
