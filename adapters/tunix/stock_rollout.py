"""What `rollout_engine="vllm"` makes: Tunix's rollout, sampling what `MaxTextRollout` would."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from tunix.generate import utils
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.vllm_rollout import VllmRollout
from vllm import SamplingParams

from maxtext_vllm.adapters.tunix import settings
from maxtext_vllm.adapters.tunix.actors import describe
from maxtext_vllm.adapters.tunix.lora import with_room_for
from maxtext_vllm.adapters.tunix.model import NO_TOKEN, TunixMaxTextAdapter
from maxtext_vllm.adapters.tunix.outputs import SCORING, completion_logprobs
from maxtext_vllm.adapters.tunix.seeds import RowSeeds
from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from maxtext_vllm.adapters.vllm.environment import TPU_WORKER, uses_tpu_inference
from maxtext_vllm.adapters.vllm.rl.from_memory import starting_a_rollout
from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.tunix.learners import mend_learners
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.trainer import tunix_models
from maxtext_vllm.weights.trainer.actor_lora import check_merged_lora, served_lora


def is_for(actor: Any) -> bool:
    """Returns whether `StockRollout` serves this actor.

    In tpu-inference's worker, Tunix's own models are no concern of this package.
    """
    if isinstance(actor, TunixMaxTextAdapter):
        return True
    return tunix_models.class_name(actor) is not None and not uses_tpu_inference()


class _Tokenizer(TokenizerAdapter):
    """A tokenizer whose pad id is `NO_TOKEN`.

    The sampler pads prompts with its tokenizer's pad id, and the rollout reports that one.
    """

    def pad_id(self) -> int:
        return NO_TOKEN


class StockRollout(VllmRollout):
    """Tunix's `VllmRollout`, with the actor's dtype and end tokens.

    Only the rollout's config shapes the samples.
    """

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Any,
        cache_config_or_size: Any,
        mesh: Mesh,
        rollout_config: Any,
    ) -> None:
        mend_learners()
        actor = describe(model, None, Config(), mesh)
        tokens = RolloutTokens(tokenizer, actor.end_tokens)
        self._as_trainer = settings.wants_trainer_logprobs(rollout_config)
        self._seeds = RowSeeds(by_prompt=rollout_config.rollout_vllm_server_mode)
        self._seeds_lock = threading.Lock()
        lora = None if uses_tpu_inference() else served_lora(model, actor.model)
        config = dataclasses.replace(
            rollout_config,
            eos_tokens=[*(rollout_config.eos_tokens or ()), *tokens.ends],
            rollout_vllm_kwargs=with_room_for(lora, _engine_arguments(rollout_config, actor.dtype)),
        )
        if not uses_tpu_inference():
            config = _in_one_engine(config, mesh)
        plain = tokenizer.tokenizer if isinstance(tokenizer, TokenizerAdapter) else tokenizer
        with starting_a_rollout(self._as_trainer, lora):
            super().__init__(model, _Tokenizer(plain), cache_config_or_size, mesh, config)
        if not uses_tpu_inference():  # There each sync checks it.
            check_merged_lora(model, lora, self._sampler.model_runner.executor.preparer)
        self._sampler.model_runner.prompt_temperature = config.temperature or 1.0
        self._run = (
            "_generate_server_mode" if config.rollout_vllm_server_mode else "_generate_offline"
        )
        patch(self._sampler, "tokenize")(lambda original, text: tokens.encode(text))
        patch(self._sampler, self._run)(_with_row_seeds(self._seeds, self._seeds_lock))

    def generate(self, prompts: Any, rollout_config: Any, **options: Any) -> Any:
        if uses_tpu_inference():
            self._check_for_tpu_inference(rollout_config)
        return super().generate(prompts, rollout_config, **options)

    def _check_for_tpu_inference(self, config: Any) -> None:
        remedy = f"or unset {TPU_WORKER}."
        if config.seed is not None:
            raise ConfigError(
                f"tpu-inference's worker takes no seed for a row. Drop seed, {remedy}"
            )
        cut = (config.top_k or 0) > 0 or (config.top_p or 1) < 1
        if self._as_trainer and config.return_logprobs and config.temperature and cut:
            raise ConfigError(
                "With top_k or top_p, the log-probabilities of tpu-inference's worker are not the "
                f"trainer's. Drop those or return_logprobs, {remedy}"
            )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array, completion_mask: Any = None
    ) -> jax.Array:
        """Returns each completion token's log-probability, and 0 for padding.

        Tunix's own method ignores its arguments, and returns the scores of the last call's samples.
        """
        if uses_tpu_inference():
            raise ConfigError(f"tpu-inference's worker cannot score tokens. Unset {TPU_WORKER}.")

        def score(rows: list[list[int]]) -> list[Any]:
            prompts = [{"prompt_token_ids": row} for row in rows]
            run = getattr(self._sampler, self._run)
            return list(
                run(prompts, SamplingParams(**SCORING), return_logprobs=False, num_logprobs=1)
            )

        return completion_logprobs(
            prompt_tokens, completion_tokens, completion_mask, NO_TOKEN, score
        )

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        super().update_params(params, filter_types)
        with self._seeds_lock:
            self._seeds.count_sync()


def _engine_arguments(config: Any, actor_dtype: jnp.dtype) -> dict[str, Any]:
    """Returns vLLM's arguments, set so that the folder gives no dtype or sampling defaults."""
    defaults: dict[str, Any] = {"generation_config": "vllm", "language_model_only": True}
    if "dtype" not in (config.rollout_vllm_additional_config or {}).get("maxtext_config", {}):
        defaults["dtype"] = jnp.dtype(config.data_type or actor_dtype).name
    return defaults | dict(config.rollout_vllm_kwargs)


def _in_one_engine(config: Any, mesh: Mesh | None) -> Any:
    """Returns the config with its data parallelism moved into one engine's mesh.

    To vLLM, `data_parallel_size` counts engines in other processes, which no sync reaches.
    """
    tensor, data = config.tensor_parallel_size, config.data_parallel_size
    if mesh:
        tensor, data, _ = utils.resolve_parallelism_sizes(
            mesh, tensor, data, config.expert_parallel_size
        )
    if data <= 1:
        return config
    additional = config.rollout_vllm_additional_config or {}
    sharding = additional.get("sharding") or {}
    strategy = {**(sharding.get("sharding_strategy") or {}), "data_parallelism": data}
    return dataclasses.replace(
        config,
        tensor_parallel_size=tensor,
        data_parallel_size=1,
        rollout_vllm_additional_config={
            **additional,
            "sharding": {**sharding, "sharding_strategy": strategy},
        },
    )


def _with_row_seeds(seeds: RowSeeds, lock: threading.Lock) -> Callable[..., Any]:
    def run(original: Callable[..., Any], prompts: list[Any], params: Any, **options: Any) -> Any:
        shared = params if isinstance(params, list) else [params] * len(prompts)
        if (seed := getattr(shared[0], "seed", None)) is None:
            return original(prompts, params, **options)
        with lock:
            drawn = seeds.take(None, seed, [prompt["prompt_token_ids"] for prompt in prompts])
        own = [each.clone() for each in shared]
        for each, row_seed in zip(own, drawn, strict=True):
            each.seed = row_seed
        return original(prompts, own, **options)

    return run
