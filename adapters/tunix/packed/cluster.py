"""Tunix's cluster, with the passes of the actor, the reference and the old policy packed."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl import trainer as rl_trainer
from tunix.rl import utils as rl_utils
from tunix.rl.packing import validate_packing_budget
from tunix.rl.rl_cluster import Mode, Role

from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.packed.models import (
    batch_of,
    can_pack,
    parts_of,
    stays_padded,
    trained_kind,
)
from maxtext_vllm.adapters.tunix.packed.trainer import PackedTrainer
from maxtext_vllm.adapters.tunix.rollout import MaxTextRollout
from maxtext_vllm.compat.patch import patched
from maxtext_vllm.compat.tunix.scoring import sampled_experts
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.training.scorer import PackedScorer, Remat

_REMAT = "auto", "none", "full"


class RLCluster(rl_cluster.RLEngine):
    """Use it in place of Tunix's `RLCluster`, with any of its learners. The results are the same.

    No padding is computed, and a prompt is computed once for all its samples.

    Args:
        remat: Which layers are computed again in the backward pass: `none`, `full`, or with `auto`
            those whose activations do not fit. The default is `auto`, or `full` for an actor that
            was made with `remat=True`.
        images: What the ids past the vocabulary stand for. The training commands make one.
    """

    def __init__(
        self,
        *,
        actor: Any,
        reference: Any = None,
        cluster_config: Any,
        remat: Remat | None = None,
        images: ImageTable | None = None,
        **others: Any,
    ) -> None:
        if remat not in (None, *_REMAT):
            raise ConfigError(f"remat must be one of {', '.join(_REMAT)}, not {remat!r}.")
        training = cluster_config.training_config
        max_tokens = training.max_seq_tokens_per_device
        limits = ["max_seq_tokens_per_device"] if max_tokens else []
        limits += ["The image column"] if images else []
        self._options = limits + (["remat"] if remat else [])
        self._packs_actor = can_pack(actor, "actor", self._options)
        if self._packs_actor and cluster_config.offload_to_cpu:
            self._packs_actor = stays_padded("actor", "offload_to_cpu is set", self._options)
        self._packs_whole = self._packs_actor and trained_kind(actor) is nnx.Param
        self._packs_reference = (
            self._packs_actor and reference and can_pack(reference, "reference", limits)
        )
        if limits and others.get("critic"):
            stays_padded("critic", "only a policy's passes are packed", limits)
        if max_tokens:  # It limits our packs, and Tunix is not to make its own.
            self._check_limit(max_tokens, cluster_config.rollout_config)
            unset = "max_seq_tokens_per_device", "max_seq_token_per_tpu", "train_micro_batch_size"
            training = dataclasses.replace(training, **dict.fromkeys(unset))
            cluster_config = dataclasses.replace(cluster_config, training_config=training)
        remat = remat or ("full" if self._packs_actor and actor.remat else "auto")
        self._scorer = PackedScorer(remat, max_tokens, images=images)
        self.clock = Clock()
        super().__init__(actor=actor, reference=reference, cluster_config=cluster_config, **others)
        self._synced_at = self.actor_trainer.train_steps

    def _check_limit(self, max_tokens: int, rollout_config: Any) -> None:
        """Raises now, and not at the first long sample, unless the longest fits a device."""
        config = rollout_config[Mode.TRAIN] if isinstance(rollout_config, dict) else rollout_config
        validate_packing_budget(max_tokens, config.max_prompt_length, config.max_tokens_to_generate)

    def _init_engine(self) -> None:
        padded = rl_trainer.Trainer

        def trainer(*, model: nnx.Module, **arguments: Any) -> Any:
            if not self._packs_actor or model is not self.train_actor:
                return padded(model=model, **arguments)
            return PackedTrainer(
                scorer=self._scorer,
                clock=self.clock,
                options=self._options,
                model=model,
                **arguments,
            )

        with patched(rl_trainer, "Trainer", trainer), self._sharing_the_old_policy():
            super()._init_engine()

    @contextlib.contextmanager
    def _sharing_the_old_policy(self) -> Iterator[None]:
        """Has Tunix keep the actor's own arrays as the old policy, and not a copy on the host."""
        if not self._packs_actor:
            yield
            return
        move = rl_utils.put_params_on_memory_kind

        def shared(state: Any, kind: str) -> Any:
            return _snapshot(state) if kind == "pinned_host" else move(state, kind)

        with patched(rl_utils, "put_params_on_memory_kind", shared):
            yield

    @property
    def _is_on_policy(self) -> bool:
        return bool(self.actor_trainer.train_steps == self._synced_at)

    def corrects_in_loss(self) -> bool:
        """Returns whether the next update's loss can stand in for a pass of the old policy.

        If so, its comparison with the sampler joins the cluster's metrics, as that pass's would.
        """
        if fused := self._packs_actor and self._is_on_policy:
            self.actor_trainer.report_agreement = self.buffer_metrics
        return fused

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self.clock.timing("rollout"):
            return super().generate(*args, **kwargs)

    def update_actor(self, *args: Any, **kwargs: Any) -> None:
        if self._packs_whole and not self._is_on_policy:  # It needs the old policy's room.
            old = self._anchor_policy_state  # type: ignore[has-type]
            self._anchor_policy_state = rl_utils.put_params_on_memory_kind(old, "pinned_host")
        super().update_actor(*args, **kwargs)

    def sync_weights(self, *, increment_global_steps: bool = True) -> None:
        with self.clock.timing("sync"), self._sharing_the_old_policy():
            if self._packs_whole:  # First, since the sampler needs the old policy's room.
                self._anchor_policy_state = _snapshot(nnx.state(self.actor_trainer.model))
            super().sync_weights(increment_global_steps=increment_global_steps)
        self._synced_at = self.actor_trainer.train_steps

    def get_ref_per_token_logps(
        self,
        prompt_tokens: jax.Array,
        completion_tokens: jax.Array,
        pad_id: int,
        eos_id: int,
        micro_batch_size: int | None = None,
        segment_ids: jax.Array | None = None,
        segment_positions: jax.Array | None = None,
        token_mask: jax.Array | None = None,
    ) -> Any:
        rows = prompt_tokens, completion_tokens, pad_id
        with self.clock.timing("reference"):
            if not self._packs_reference or segment_ids is not None:
                rest = eos_id, micro_batch_size, segment_ids, segment_positions, token_mask
                return super().get_ref_per_token_logps(*rows, *rest)
            if token_mask is None:  # An agent's other episodes are still using the cache.
                self._free_kv_cache()
            model = self.inference_worker.get_model("reference")
            return self._logprobs(model, None, *rows, token_mask, None)

    def _free_kv_cache(self) -> None:
        """Frees the cache before the reference runs on its devices, and not only for the actor."""
        frees = self.get_rollout_config(Mode.TRAIN).rollout_vllm_free_kv_cache_during_weight_sync
        shared = self.is_colocated(Role.REFERENCE, Role.ROLLOUT)
        if frees and shared and isinstance(self.rollout, MaxTextRollout):
            self.rollout.close()

    def get_actor_per_token_logps(
        self,
        prompt_tokens: jax.Array,
        completion_tokens: jax.Array,
        pad_id: int,
        eos_id: int,
        micro_batch_size: int | None = None,
        temperature: float | None = None,
        segment_ids: jax.Array | None = None,
        segment_positions: jax.Array | None = None,
        token_mask: jax.Array | None = None,
    ) -> Any:
        rows = prompt_tokens, completion_tokens, pad_id
        with self.clock.timing("old_policy"):
            if not self._packs_actor or segment_ids is not None:
                rest = micro_batch_size, temperature, segment_ids, segment_positions, token_mask
                return super().get_actor_per_token_logps(*rows, eos_id, *rest)
            self.release_rollout_for_training()
            state = rl_utils.put_params_on_memory_kind(self._anchor_policy_state, "device")
            model = nnx.merge(nnx.graphdef(self.actor_trainer.model), state)
            experts = sampled_experts(prompt_tokens, completion_tokens)
            return self._logprobs(model, temperature, *rows, token_mask, experts)

    def _logprobs(self, model: nnx.Module, temperature: float | None, *rows: Any) -> jax.Array:
        if temperature is None:
            temperature = self.get_rollout_config(Mode.TRAIN).temperature
        scores = self._scorer.scores(parts_of(model), batch_of(*rows), temperature)
        return jnp.asarray(scores.logprobs)


def _snapshot(state: Any) -> Any:
    """Returns the same arrays in new variables, which later updates leave alone."""
    return jax.tree.map(lambda array: array, state)
