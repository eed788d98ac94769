"""Replaces a running engine's weights with a trainer's, for either kind of Tunix rollout."""

import contextvars
import dataclasses
import logging
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.config.settings import engine_settings
from maxtext_vllm.adapters.vllm.spec_decode.speculation import Speculation
from maxtext_vllm.adapters.vllm.worker.model_runner import MaxTextModelRunner
from maxtext_vllm.adapters.vllm.worker.weight_updates import StagedWeights
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.lora.slots import LoraLimits
from maxtext_vllm.lora.unmerged import shared_limits
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.runtime.memory import require_lora_room
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.weights.serving_weights import ServingWeights
from maxtext_vllm.source import Source
from maxtext_vllm.weights.trainer.live import LiveWeights
from maxtext_vllm.weights.trainer.parcel import PARCEL

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Given:
    """What an engine that starts in this process serves, in place of a model's folder."""

    source: Source
    mesh: jax.sharding.Mesh
    images: ImageTable | None = None


@dataclasses.dataclass(frozen=True)
class ForRollout:
    """What a rollout asks of the engine that it is starting.

    With `trainer_logprobs`, only the temperature changes the logits before they are scored.
    `lora` makes room for the actor's LoRA, which every request then gets.
    """

    trainer_logprobs: bool
    lora: LoraLimits | None


GIVEN: contextvars.ContextVar[Given | None] = contextvars.ContextVar("given", default=None)
ROLLOUT: contextvars.ContextVar[ForRollout | None] = contextvars.ContextVar("rollout", default=None)


class SyncingRunner(MaxTextModelRunner):
    """A model runner whose weights can be replaced.

    Tunix's sampler finds `state`, `mesh` and the `model` hooks here. It hands canonical weights to
    a model that has a serving layout of its own, as this one does, and leaves alone a `state` that
    is a dict.
    """

    state: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, vllm_config: VllmConfig, executor: ModelRunner, speculation: Speculation | None
    ) -> None:
        super().__init__(vllm_config, executor, speculation)
        self._settings = engine_settings(vllm_config)
        self._synced = False
        self._named_lora = executor.limits.lora if vllm_config.lora_config else None
        self._rollout = rollout = ROLLOUT.get()
        if rollout and rollout.trainer_logprobs:
            options = executor.sampler.options
            executor.sampler.options = dataclasses.replace(options, processed=False, tempered=True)
        if (given := GIVEN.get()) and isinstance(given.source, LiveWeights):
            self._take_lora(given.source)

    def sync(self, state: Any, actor: nnx.Module | None, settings: Config | None = None) -> None:
        lora = self._rollout.lora if self._rollout else None
        config = self.executor.config
        self.replace_weights(LiveWeights(state, config, actor, settings or self._settings, lora))

    def _take_lora(self, source: LiveWeights | StagedWeights) -> None:
        """Serves the source's LoRA, or none. The slots are emptied, since each held the old one."""
        with jax.transfer_guard("allow"):
            self.actors_lora = source.unmerged_lora()
        self.executor.set_lora(shared_limits(self._named_lora, source.lora_limits))

    def replace_weights(self, source: LiveWeights | StagedWeights) -> None:
        """Replaces the weights one at a time, once all are checked.

        The caller drops the prefix cache.
        """
        executor = self.executor
        same_model = source.config == executor.config
        old_dtypes = _dtypes(executor.weights)
        old_slots = executor.limits.lora
        kept = executor.preparer.specs.keys() - source.paths
        can_keep = same_model and (self._synced or self._real)
        if kept and not (can_keep and executor.weights.can_keep(kept)):
            raise WeightsError(f"The state has no {min(kept)}. Sync the model's whole state first.")
        executor.weights.require_room(source.coded)
        require_lora_room(executor, shared_limits(self._named_lora, source.lora_limits))
        if not same_model:
            logger.info("Following the trainer's model, in %s's form.", source.config.convention)
            executor.set_config(source.config)
        with no_ambient_mesh():
            try:
                executor.weights.sync(source.tensors(), source.coded)
                self._take_lora(source)
            except BaseException:  # Half of each model must not pass for either.
                executor.weights.free(source.paths)
                raise
        self._synced = True
        if executor.encoder_cache is not None:
            executor.encoder_cache.clear()
        new_dtypes = _dtypes(executor.weights)
        changed = not same_model or any(new_dtypes[name] != old for name, old in old_dtypes.items())
        changed = changed or executor.limits.lora != old_slots
        if changed and not self.model_config.enforce_eager:
            with jax.transfer_guard("allow"):
                self.warm_up()

    @property
    def _real(self) -> bool:
        return self._settings.load_format != "dummy"

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.executor.plan.mesh

    @property
    def model(self) -> "SyncingRunner":
        return self

    def modules(self) -> tuple[()]:
        """Returns no torch modules. vLLM looks for them here when its engine is collected."""
        return ()

    def canonical_weight_specs(self, state: Any) -> dict[str, jax.ShapeDtypeStruct]:
        return {PARCEL: jax.ShapeDtypeStruct((), np.float32)}

    def load_canonical_weights(self, weights: dict[str, Any], state: Any) -> None:
        if PARCEL not in weights:
            raise _unmapped()
        if not self._rollout:
            raise WeightsError(
                "A bare VllmSampler would not sample what the trainer scores. Use "
                'rollout_engine="vllm", Tunix\'s VllmRollout, or MaxTextRollout.'
            )
        self.sync(weights[PARCEL].state, weights[PARCEL].actor)

    def refresh_state_leaves(self) -> None:
        """Raises if no sync has ever reached the runner.

        Tunix ends each sync with this, also one in which it matched no weight at all.
        """
        if not self._synced:
            raise _unmapped()


def _dtypes(weights: ServingWeights) -> dict[str, list[np.dtype]]:
    return {name: [x.dtype for x in jax.tree.leaves(w)] for name, w in weights.by_name().items()}


def _unmapped() -> WeightsError:
    return WeightsError(
        "None of the trainer's weights reached the sampler. Leave rollout_mapping_config unset, "
        "with a TunixMaxTextAdapter or one of Tunix's own models as the actor; or use "
        "MaxTextRollout."
    )
