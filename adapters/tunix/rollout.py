"""A Tunix rollout on vLLM that takes everything it needs from the actor."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutOutput

from maxtext_vllm.adapters.tunix import hosts, settings
from maxtext_vllm.adapters.tunix.actors import check_replay, describe
from maxtext_vllm.adapters.tunix.lora import check_lora_config, with_room_for
from maxtext_vllm.adapters.tunix.outputs import SCORING, completion_logprobs, rollout_output
from maxtext_vllm.adapters.tunix.requests import Requests
from maxtext_vllm.adapters.tunix.seeds import RowSeeds
from maxtext_vllm.adapters.tunix.tokens import RolloutTokens, whole_numbers
from maxtext_vllm.adapters.vllm.rl.from_memory import engine_for
from maxtext_vllm.compat.tunix.learners import mend_learners
from maxtext_vllm.compat.tunix.routing import keep_routed_experts
from maxtext_vllm.config import Config
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.utils.call_queue import Call, CallQueue, Pending
from maxtext_vllm.weights.trainer.actor_lora import check_merged_lora, served_lora
from maxtext_vllm.weights.trainer.live import LiveWeights


class MaxTextRollout(BaseRollout):
    """Give the class to `ClusterConfig(rollout_engine=...)`, or make one and call `generate`.

    Calls from several threads share the engine's steps. A sync waits for those that came before it.

    Args:
        rollout_actor: A `TunixMaxTextAdapter`, a `Transformer`, or one of Tunix's own Llama, Qwen
            and Gemma models, with LoRA or not.
        tokenizer: Any that Tunix takes. With None, prompts are token ids.
        mesh: The devices to sample on.
        rollout_config: Tunix's `RolloutConfig`.
        config: For `quantization` and the like; or, where the actor is MaxText's own model, for
            `hf_model_name` and `model_name`.
        pad_id: Instead of -1, which no prompt holds and no model samples.
        images: What a prompt's ids past the vocabulary stand for. The training commands make one.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None,
        rollout_config: Any,
        *,
        config: Config | None = None,
        pad_id: int | None = None,
        images: ImageTable | None = None,
    ) -> None:
        settings.check(rollout_config)
        mend_learners()
        self._actor = rollout_actor
        self._rollout_config = rollout_config
        self._calls = CallQueue()
        self._seeds = RowSeeds(by_prompt=rollout_config.rollout_vllm_server_mode)
        self._mesh = devices = settings.rollout_mesh(mesh, rollout_config)
        hosts.check_config(rollout_config, devices)
        about = settings.about_the_model(rollout_config, config or Config())
        model, dtype, ends, self._settings = describe(rollout_actor, config, about, devices)
        check_lora_config(rollout_actor, rollout_config.rollout_vllm_lora_config)
        if settings.returns_experts(rollout_config):
            check_replay(rollout_actor, model)
            keep_routed_experts(MaxTextRollout)
        self._tokens = RolloutTokens(tokenizer, ends, pad_id)
        if self._settings.stop_strings:
            self._tokens.require_tokenizer("stop_strings")
        arguments = settings.engine_arguments(rollout_config, devices, dtype, model.max_positions)
        arguments = settings.with_maxtext_settings(arguments, rollout_config, self._settings)
        as_trainer = settings.wants_trainer_logprobs(rollout_config)
        lora = served_lora(rollout_actor, model)
        arguments = with_room_for(lora, arguments)
        source = LiveWeights(rollout_actor, model, rollout_actor, self._settings, lora)
        self._llm = engine_for(
            source, devices, arguments, trainer_logprobs=as_trainer, lora=lora, images=images
        )
        engine = self._llm.llm_engine
        self._runner = engine.model_executor.driver_worker.model_runner
        self._requests = Requests(engine, self._tokens, model.max_positions, images)
        self._runner.prompt_temperature = rollout_config.temperature or 1.0
        weakref.finalize(self, engine.engine_core.shutdown).atexit = False
        check_merged_lora(rollout_actor, lora, self._runner.executor.preparer)

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: Any,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        """Samples one completion a row, with its end token. Equal prompts share their prefill."""
        settings.check(rollout_config)
        settings.check_same_engine(rollout_config, self._rollout_config)
        hosts.check_config(rollout_config, self._mesh)
        if prompt_token_ids is not None and prompts is None:
            rows = [whole_numbers(row) for row in prompt_token_ids]
        elif prompt_token_ids is None and prompts is not None:
            texts = [prompts] if isinstance(prompts, str) else prompts
            rows = [self.encode(str(text)) for text in texts]
        else:
            raise ValueError("Give exactly one of prompts and prompt_token_ids.")
        options = settings.sampling_options(rollout_config, self._settings, self._tokens.ends)

        def finish(results: list[Any]) -> RolloutOutput:
            return rollout_output(results, options, rollout_config, self._tokens)

        def start(call: Call) -> Pending[RolloutOutput]:
            seeds = self._seeds.take(call, rollout_config.seed, rows)
            return self._start(call, rows, [options | {"seed": seed} for seed in seeds], finish)

        return self._share_steps(start)

    def encode(self, text: str) -> list[int]:
        """Returns the ids that `generate` makes of a prompt."""
        return self._tokens.encode(text)

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array, completion_mask: Any = None
    ) -> jax.Array:
        """Returns each completion token's log-probability, and 0 for padding.

        They are at the rollout's temperature, as PPO's loss scores them.
        """

        def score(rows: list[list[int]]) -> list[Any]:
            options = [SCORING] * len(rows)
            return self._share_steps(lambda call: self._start(call, rows, options, list))

        return completion_logprobs(
            prompt_tokens, completion_tokens, completion_mask, self.pad_id(), score
        )

    def _share_steps[T](self, start: Callable[[Call], Pending[T]]) -> T:
        """Runs a call in steps that it shares with other calls, unless the mesh spans hosts.

        There a call would join at a different step on each host, so it runs alone.
        """
        if self._mesh.is_multi_process:
            return self._calls.run(lambda call: start(call).run_alone(call))
        return self._calls.run_shared(start)

    def _start[T](
        self,
        call: Call,
        rows: list[list[int]],
        options: list[dict[str, Any]],
        finish: Callable[[list[Any]], T],
    ) -> Pending[T]:
        hosts.require_same_call(self._mesh, rows, options)
        if not self._runner.executor.weights.complete:
            raise RuntimeError("The sampler's weights were freed. Call update_params first.")
        return self._requests.start(call, rows, options, finish)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """Checks the whole state, whichever filter made it, then replaces the weights."""

        def sync(call: Call) -> None:
            self._forget_prefixes()
            self._runner.sync(params, self._actor, self._settings)
            self._seeds.count_sync()

        self._calls.run(sync)

    def _forget_prefixes(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM could not drop its prefix cache. Make a new rollout.")

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Frees the KV cache and the trained weights, as far as the rollout's config says to.

        Tunix calls this where the trainer shares the devices, and syncs before it samples.
        """
        if self._rollout_config.rollout_vllm_free_kv_cache_during_weight_sync:
            self.close()
        if free_weights and self._rollout_config.rollout_vllm_delete_dst_buffers:
            executor = self._runner.executor
            trained = [p for p, v in executor.preparer.declared.items() if isinstance(v, nnx.Param)]
            self._calls.run(lambda call: executor.weights.free(trained))

    def close(self) -> None:
        """Frees the KV cache. A learner calls this when it ends, and the rollout stays usable."""

        def free(call: Call) -> None:
            self._forget_prefixes()
            self._runner.finish_steps()
            self._runner.executor.kv_cache.free()

        self._calls.run(free)

    def pad_id(self) -> int:
        return self._tokens.pad

    def eos_id(self) -> int:
        return next(iter(self._tokens.ends), self._tokens.pad)

    def model(self) -> None:
        """Returns None. Given the actor, Tunix would take the weights for shared, and not sync."""
