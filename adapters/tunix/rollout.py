"""A Tunix rollout on vLLM that takes everything it needs from the actor."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutOutput

from maxtext_vllm.adapters.tunix import settings
from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from maxtext_vllm.adapters.vllm.from_memory import engine_for
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.call_queue import Call, CallQueue
from maxtext_vllm.transformer import Transformer, default_dtype
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.live import LiveWeights
from maxtext_vllm.weights.load import companion_files, config_values
from maxtext_vllm.weights.overrides import checked_config


class MaxTextRollout(BaseRollout):
    """Give the class to `ClusterConfig(rollout_engine=...)`, or make one and call `generate`.

    Args:
        rollout_actor: A `TunixMaxTextAdapter` or a `Transformer`, with LoRA or not.
        tokenizer: Any that Tunix takes. With None, prompts are token ids.
        mesh: The devices to sample on.
        rollout_config: Tunix's `RolloutConfig`.
        config: For `quantization` and the like; or, where the actor is MaxText's own model, for
            `hf_model_name` and `model_name`.
        pad_id: Instead of the tokenizer's. -1 can never be sampled.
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
    ) -> None:
        settings.check(rollout_config)
        self._actor = rollout_actor
        self._rollout_config = rollout_config
        self._settings = config or Config()
        self._generations = 0
        self._calls = CallQueue()
        self._mesh = devices = settings.rollout_mesh(mesh, rollout_config)
        settings.check_seed(rollout_config, devices)
        base = getattr(rollout_actor, "base", rollout_actor)
        if isinstance(base, Transformer):
            model = base.config
            dtype = base.dtype
            ends = base.end_tokens
        elif config:
            files = ModelFiles(config.source, token=config.token)
            model = checked_config(config_values(files, config), config)
            ends = companion_files(files, config).end_tokens()
            dtype = jnp.dtype(config.dtype or default_dtype(devices.devices.flat[0]))
        else:
            raise ConfigError(
                f"A {type(base).__name__} is not from load_model. For MaxText's own model, pass "
                "config=initialize(hf_model_name=..., model_name=...)."
            )
        self._tokens = RolloutTokens(tokenizer, ends, pad_id)
        source = LiveWeights(rollout_actor, model, rollout_actor, self._settings)
        arguments = settings.engine_arguments(rollout_config, devices, dtype, model.max_positions)
        arguments = settings.with_maxtext_settings(arguments, rollout_config, self._settings)
        self._llm = engine_for(source, devices, arguments)
        engine = self._llm.llm_engine
        self._runner = engine.model_executor.driver_worker.model_runner
        self._runner.prompt_temperature = rollout_config.temperature or 1.0
        weakref.finalize(self, engine.engine_core.shutdown).atexit = False

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: Any,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        """One completion a row, with its end token. Equal prompts share their prefill."""
        settings.check(rollout_config)
        settings.check_same_engine(rollout_config, self._rollout_config)
        if prompt_token_ids is not None and prompts is None:
            rows = [np.asarray(row).tolist() for row in prompt_token_ids]
        elif prompt_token_ids is None and prompts is not None:
            texts = [prompts] if isinstance(prompts, str) else prompts
            rows = [self._tokens.encode(str(text)) for text in texts]
        else:
            raise ValueError("Give exactly one of prompts and prompt_token_ids.")
        return self._calls.run(lambda call: self._generate(call, rows, rollout_config))

    def _generate(self, call: Call, rows: list[list[int]], rollout_config: Any) -> RolloutOutput:
        options = settings.sampling_options(rollout_config, self._tokens.ends)
        settings.check_seed(rollout_config, self._mesh)
        seeds = settings.row_seeds(rollout_config.seed, self._generations, len(rows))
        self._generations += 1
        call.on_undo(self._uncount, self._generations)
        results = self._run(call, rows, [{**options, "seed": seed} for seed in seeds])
        outputs = [result.outputs[0] for result in results]
        self._tokens.watch_for_pad([*rows, *(output.token_ids for output in outputs)])
        width = rollout_config.max_prompt_length
        fields = {
            "text": [self._tokens.decode(list(output.token_ids)) for output in outputs],
            "tokens": [np.array(output.token_ids, np.int32) for output in outputs],
            "left_padded_prompt_tokens": self._tokens.left_padded(rows, width),
            "prompt_lengths": np.array(list(map(len, rows)), np.int32),
            **_scores(outputs, options["logprobs"]),
        }
        return RolloutOutput(
            **{f.name: fields.get(f.name) for f in dataclasses.fields(RolloutOutput)}
        )

    def _uncount(self, generation: int) -> None:
        """So that a repeat gets the same seeds, unless another call has had the next ones."""
        if self._generations == generation:
            self._generations -= 1

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array, completion_mask: Any = None
    ) -> jax.Array:
        """At the rollout's temperature, as PPO's loss scores them; 0 for padding."""
        prompts = np.asarray(prompt_tokens)
        completions = np.asarray(completion_tokens)
        real = completions != self.pad_id() if completion_mask is None else completion_mask
        real = np.asarray(real, bool)
        rows = [
            [*prompt[prompt != self.pad_id()].tolist(), *completion[kept].tolist()]
            for prompt, completion, kept in zip(prompts, completions, real, strict=True)
        ]
        scoring = {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}
        logps = np.zeros(completions.shape, np.float32)
        results = self._calls.run(lambda call: self._run(call, rows, [scoring] * len(rows)))
        for index, result in enumerate(results):
            first = len(rows[index]) - real[index].sum()
            logps[index, real[index]] = _chosen(rows[index][first:], result.prompt_logprobs[first:])
        return jnp.asarray(logps)

    def _run(self, call: Call, rows: list[list[int]], options: list[dict[str, Any]]) -> list[Any]:
        from vllm import SamplingParams

        if not rows or not all(rows):
            raise ValueError("There is no prompt, or one is empty.")
        vocab = self._runner.core.config.vocab.size
        if not 0 <= min(map(min, rows)) <= max(map(max, rows)) < vocab:
            raise ValueError(f"A token id is outside the vocabulary of {vocab}. Is it padding?")
        needed = max(map(len, rows)) + options[0]["max_tokens"]
        if needed > (room := self._llm.llm_engine.model_config.max_model_len):
            raise ValueError(
                f"A prompt and its completion need {needed} tokens, and there is room for {room}. "
                "Shorten them, or raise kv_cache_size in the config that the rollout was made "
                "with: in a cluster, the one for training."
            )
        params = [SamplingParams(**each) for each in options]
        if params[0].n != 1:
            raise ConfigError("A rollout gives one sample a row. Repeat the prompt, and drop n.")
        if not self._runner.core.weights.complete:
            raise RuntimeError("The sampler's weights were freed. Call update_params first.")
        engine = self._llm.llm_engine
        prompts = [{"prompt_token_ids": row} for row in rows]
        call.on_undo(self._abort, self._llm.enqueue(prompts, params, use_tqdm=False))
        results = []
        while engine.has_unfinished_requests():
            if call.abandoned:
                raise InterruptedError
            results += [result for result in engine.step() if result.finished]
        results.sort(key=lambda result: int(result.request_id))
        if any(result.outputs[0].finish_reason == "error" for result in results):
            raise FloatingPointError("The logits are not finite. Has the training diverged?")
        return results

    def _abort(self, request_ids: list[str]) -> None:
        self._llm.llm_engine.abort_request(request_ids, internal=True)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """Checks the whole state, whichever filter made it, then replaces the weights."""

        def sync(call: Call) -> None:
            self._forget_prefixes()
            self._runner.sync(params, self._actor, self._settings)

        self._calls.run(sync)

    def _forget_prefixes(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM could not drop its prefix cache. Make a new rollout.")

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Tunix calls this where the trainer shares the devices, and syncs before it samples."""
        if getattr(self._rollout_config, "rollout_vllm_free_kv_cache_during_weight_sync", True):
            self.close()
        if free_weights and getattr(self._rollout_config, "rollout_vllm_delete_dst_buffers", True):
            core = self._runner.core
            trained = [p for p, v in core.preparer.declared.items() if isinstance(v, nnx.Param)]
            self._calls.run(lambda call: core.weights.free(trained))

    def close(self) -> None:
        """Frees the KV cache. A learner calls this when it ends, and the rollout stays usable."""

        def free(call: Call) -> None:
            self._forget_prefixes()
            self._runner.core.kv_cache.free()

        self._calls.run(free)

    def pad_id(self) -> int:
        return self._tokens.pad

    def eos_id(self) -> int:
        return next(iter(self._tokens.ends), self._tokens.pad)

    def model(self) -> None:
        """Not the actor: Tunix would take the weights for shared, and never sync them."""


def _chosen(tokens: Sequence[int], logprobs: Sequence[Any]) -> np.ndarray:
    pairs = zip(tokens, logprobs, strict=True)
    return np.array([given[token].logprob for token, given in pairs], np.float32)


def _scores(outputs: list[Any], best: int | None) -> dict[str, list[np.ndarray]]:
    if best is None:
        return {}
    scores = {"logprobs": [_chosen(output.token_ids, output.logprobs) for output in outputs]}
    if best > 1:
        ranked = [
            np.array(
                [sorted((-v.logprob, t) for t, v in step.items())[:best] for step in o.logprobs]
            )
            for o in outputs
        ]
        scores["topk_token_ids"] = [each[..., 1].astype(np.int32) for each in ranked]
        scores["topk_logprobs"] = [-each[..., 0].astype(np.float32) for each in ranked]
    return scores
