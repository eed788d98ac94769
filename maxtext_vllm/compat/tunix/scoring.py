"""Makes Tunix's learners score a batch as it was sampled, and correct for the sampler when asked.

Each part can go when Tunix mends its own:
- `get_actor_per_token_logps` takes no routed experts. So the old policy and `sampler_is` see
  other experts than the loss does.
- PPO replays no experts, ignores `sampler_is` and `use_rollout_logps`, and samples for evaluation
  as for training.
- GRPO ignores `sampler_is` if the rollout returns no log-probabilities, and packing drops both its
  weights and the routed experts.
- GRPO runs the old policy for a correction that its loss can make itself, when both are the same.
- DAPO ignores `dynamic_sampling`, and the agentic learner `degenerate_group_masking`.
- A loss cannot be given scores: it computes them, from padded rows.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_vllm.compat.patch import copy_with, patch
from maxtext_vllm.compat.tunix import routing as tunix_routing
from maxtext_vllm.errors import ConfigError

_CORRECTIONS = ("sampler_is", "sampler_rs", "seq_logprob_error_threshold")
_LIMITS = ("sampler_is_threshold", "sampler_rs_min", "sampler_rs_max")

type _Original = Callable[..., Any]


@dataclasses.dataclass
class _Batch:
    """What was sampled for the batch that a learner is preparing."""

    mode: Any
    config: Any
    lengths: Sequence[int] = ()
    experts: Sequence[np.ndarray | None] | None = None
    logprobs: Sequence[np.ndarray] | None = None

    def aligned_experts(self, prompts: jax.Array, completions: jax.Array) -> np.ndarray | None:
        from tunix.rl.common import align_routed_experts

        aligned: np.ndarray | None = align_routed_experts(
            self.experts, self.lengths, prompts.shape[1], completions.shape[1]
        )
        return aligned

    def padded_logprobs(self, width: int) -> jax.Array | None:
        if self.logprobs is None:
            return None
        return jnp.asarray([np.pad(row, (0, width - len(row))) for row in self.logprobs])


@dataclasses.dataclass
class _Replay:
    """The experts of the rows that are still to be scored, a micro-batch at a time."""

    experts: Any

    def take(self, rows: int) -> Any:
        taken, self.experts = self.experts[:rows], self.experts[rows:]
        return taken


_batch: contextvars.ContextVar[_Batch | None] = contextvars.ContextVar("batch", default=None)
_replay: contextvars.ContextVar[_Replay | None] = contextvars.ContextVar("replay", default=None)
_answer: contextvars.ContextVar[_Original | None] = contextvars.ContextVar("answer", default=None)


@contextlib.contextmanager
def _holding[T](variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _replaying(experts: Any) -> contextlib.AbstractContextManager[None]:
    return _holding(_replay, None if experts is None else _Replay(experts))


def answered_by(function: _Original) -> contextlib.AbstractContextManager[None]:
    """Has this thread's calls of `compute_per_token_logps` go to `function`, for a while."""
    return _holding(_answer, function)


def noted(output: Any) -> Any:
    """Takes a rollout's output as the samples of the batch that a learner is preparing."""
    batch = _batch.get()
    assert batch is not None
    batch.lengths = [len(tokens) for tokens in output.tokens]
    batch.experts = output.routed_experts
    batch.logprobs = output.logprobs
    return output


def sampled_experts(prompts: jax.Array, completions: jax.Array) -> np.ndarray | None:
    """Returns the experts of the batch that a learner is preparing, if the rollout gave any."""
    batch = _batch.get()
    return batch.aligned_experts(prompts, completions) if batch else None


@functools.cache
def score_as_sampled() -> None:
    tunix_routing.keep_in_cluster()  # First, since what follows reads its result.
    _patch_cluster()
    _patch_grpo()
    _patch_ppo()
    _refuse_what_is_ignored()


def _patch_cluster() -> None:
    from tunix.rl import common
    from tunix.rl.rl_cluster import RLEngine

    @patch(RLEngine, "generate")
    def noting(original: _Original, *args: Any, **kwargs: Any) -> Any:
        if (batch := _batch.get()) is None or batch.lengths:  # A reward function may sample too.
            return original(*args, **kwargs)
        return noted(original(*args, **{"mode": batch.mode} | kwargs))

    @patch(RLEngine, "get_actor_per_token_logps")
    def replaying(
        original: _Original,
        self: Any,
        prompt_tokens: jax.Array,
        completion_tokens: jax.Array,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with _replaying(sampled_experts(prompt_tokens, completion_tokens)):
            return original(self, prompt_tokens, completion_tokens, *args, **kwargs)

    @patch(common, "compute_per_token_logps")
    def routed(original: _Original, *args: Any, **kwargs: Any) -> Any:
        if replay := _replay.get():
            kwargs["routed_experts"] = replay.take(len(kwargs["prompt_tokens"]))
        return (_answer.get() or original)(*args, **kwargs)


def _patch_grpo() -> None:
    from tunix.rl.agentic import agentic_grpo_learner
    from tunix.rl.grpo.grpo_learner import GRPOLearner
    from tunix.rl.rl_cluster import Mode

    @patch(GRPOLearner, "_generate_and_compute_advantage")
    def preparing(
        original: _Original, self: Any, training_input: Any, mode: Any = Mode.TRAIN
    ) -> Any:
        config = self.algo_config
        fusable = mode == Mode.TRAIN and config.num_iterations == 1 and _asked(config)
        fusable = fusable and config.policy_loss_fn == "grpo"  # It reads the original config.
        if fusable and getattr(self.rl_engine, "corrects_in_loss", lambda: False)():
            self = copy_with(self, algo_config=copy_with(config, **dict.fromkeys(_CORRECTIONS)))
        with _holding(_batch, _Batch(mode, config)):
            return original(self, training_input, mode)

    @patch(agentic_grpo_learner.GRPOLearner, "_process_results")
    def processing(
        original: _Original, self: Any, trajectories: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        lengths = [len(item.traj["conversation_tokens"]) for item in trajectories]
        experts = [item.traj.get("routed_experts") for item in trajectories]
        with _holding(_batch, _Batch(None, self.algo_config, lengths, experts)):
            return original(self, trajectories, *args, **kwargs)


def _patch_ppo() -> None:
    from tunix.rl import common
    from tunix.rl.ppo.ppo_learner import PPOLearner
    from tunix.rl.rl_cluster import Mode, RLEngine

    @patch(RLEngine, "get_old_per_token_logps")
    def as_in_grpo(
        original: _Original,
        self: Any,
        prompt_tokens: jax.Array,
        completion_tokens: jax.Array,
        micro_batch_size: int | None = None,
    ) -> Any:
        """Returns the old policy's log-probabilities, from where GRPO takes them.

        The rollout routes afresh when it scores, so a batch with experts is not left to it.
        """
        tokens = prompt_tokens, completion_tokens
        batch = _batch.get()
        from_rollout = batch and batch.config.use_rollout_logps and not _asked(batch.config)
        if batch is None or (from_rollout and not batch.experts):
            return original(self, *tokens, micro_batch_size)
        if from_rollout and batch.logprobs:
            return batch.padded_logprobs(completion_tokens.shape[1])
        ids = self.rollout.pad_id(), self.rollout.eos_id()
        return self.get_actor_per_token_logps(*tokens, *ids, micro_batch_size)

    @patch(PPOLearner, "_generate_and_compute_advantage")
    def preparing(
        original: _Original, self: Any, training_input: Any, mode: Any = Mode.TRAIN
    ) -> Any:
        batch = _Batch(mode, self.algo_config)
        with _holding(_batch, batch):
            example = original(self, training_input, mode)
        experts = batch.aligned_experts(example.prompt_ids, example.completion_ids)
        example = example.replace(routed_experts=jax.device_put(experts))
        if not _asked(batch.config):
            return example
        metrics, weights, mask = common.sampler_trainer_agreement(
            batch.padded_logprobs(example.completion_ids.shape[1]),
            example.old_per_token_logps,
            example.completion_mask,
            **{name: getattr(batch.config, name) for name in (*_CORRECTIONS, *_LIMITS)},
        )
        self.rl_engine.buffer_metrics(metrics, mode=mode)
        # A token's loss is proportional to its advantage, clipped or not.
        advantages = example.advantages * (1 if weights is None else weights)
        return example.replace(advantages=advantages, completion_mask=mask)

    @patch(PPOLearner, "__init__")
    def replaying(original: _Original, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        trainer = self.rl_engine.actor_trainer
        loss = trainer.loss_fn

        def replayed(model: Any, train_example: Any, algo_config: Any) -> Any:
            with _replaying(train_example.routed_experts):
                return loss(model, train_example, algo_config)

        trainer.with_loss_fn(replayed, has_aux=True)


def _asked(config: Any) -> list[str]:
    """Returns the corrections that a learner's config asks for."""
    return [name for name in _CORRECTIONS if getattr(config, name) is not None]


def _refuse_what_is_ignored() -> None:
    from tunix.rl.agentic import agentic_grpo_learner
    from tunix.rl.rl_cluster import Mode
    from tunix.rl.rl_learner import RLLearner

    @patch(agentic_grpo_learner.GRPOLearner, "__init__")
    def checking_agents(original: _Original, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.algo_config.degenerate_group_masking:
            raise ConfigError("Tunix never reads degenerate_group_masking. Leave it false.")

    @patch(RLLearner, "__init__")
    def checking(original: _Original, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config = self.algo_config
        if getattr(config, "dynamic_sampling", False):
            raise ConfigError(
                "Tunix never reads dynamic_sampling. Set it to False in DAPOConfig, or use "
                "`maxtext-vllm train-rl rl.algo_variant=dapo`, which has it."
            )
        sampling = self.rl_engine.get_rollout_config(Mode.TRAIN)
        compared = config.use_rollout_logps and sampling.return_logprobs
        if (asked := _asked(config)) and not (compared or config.score_centering):
            raise ConfigError(
                f"{asked[0]} needs the sampler's log-probabilities. Set return_logprobs=True in "
                "RolloutConfig, and leave use_rollout_logps true."
            )
        dropped = asked + ["return_routed_experts"] * sampling.return_routed_experts
        if dropped and self._packing_enabled:
            raise ConfigError(
                f"{dropped[0]} has no effect when this learner packs sequences. Unset it, or "
                "max_seq_tokens_per_device."
            )
