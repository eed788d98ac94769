"""Replaces a running engine's weights with a trainer's, for either kind of Tunix rollout."""

import contextvars
import dataclasses
import logging
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.runner import Runner
from maxtext_vllm.adapters.vllm.settings import engine_settings
from maxtext_vllm.compat.ambient_mesh import no_ambient_mesh
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.serving_weights import ServingWeights
from maxtext_vllm.source import Source
from maxtext_vllm.weights import tunix_models
from maxtext_vllm.weights.live import LiveWeights
from maxtext_vllm.weights.parcel import PARCEL

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Given:
    """What an engine that starts in this process serves, in place of a model's folder."""

    source: Source
    mesh: jax.sharding.Mesh


GIVEN: contextvars.ContextVar[Given | None] = contextvars.ContextVar("given", default=None)


class SyncingRunner(Runner):
    """Tunix's sampler finds `state`, `mesh` and the `model` hooks here.

    It hands canonical weights to a model that has a serving layout of its own, as this one does,
    and leaves alone a `state` that is a dict.
    """

    state: ClassVar[dict[str, Any]] = {}

    def __init__(self, vllm_config: VllmConfig, core: ModelRunner) -> None:
        super().__init__(vllm_config, core)
        self._settings = engine_settings(vllm_config)
        self._synced = False

    def sync(self, state: Any, actor: nnx.Module | None, settings: Config | None = None) -> None:
        """One weight at a time, once all are checked. The caller drops the prefix cache."""
        core = self.core
        source = LiveWeights(state, core.config, actor, settings or self._settings)
        same_model = source.config == core.config
        old_dtypes = _dtypes(core.weights)
        kept = core.preparer.specs.keys() - source.paths
        can_keep = same_model and (self._synced or self._real)
        if kept and not (can_keep and core.weights.can_keep(kept)):
            raise WeightsError(f"The state has no {min(kept)}. Sync the model's whole state first.")
        if not same_model:
            logger.info("Following the trainer's model, in %s's form.", source.config.convention)
            core.set_config(source.config)
        with no_ambient_mesh():
            try:
                core.weights.sync(source.tensors())
            except BaseException:  # Half of each model must not pass for either.
                core.weights.free(source.paths)
                raise
        self._synced = True
        new_dtypes = _dtypes(core.weights)
        changed = not same_model or any(new_dtypes[name] != old for name, old in old_dtypes.items())
        if changed and not self.model_config.enforce_eager:
            with jax.transfer_guard("allow"):
                self.warm_up()

    @property
    def _real(self) -> bool:
        return self._settings.load_format != "dummy"

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.core.plan.mesh

    @property
    def model(self) -> "SyncingRunner":
        return self

    def modules(self) -> tuple[()]:
        """vLLM looks for torch modules in a runner's `model` when its engine is collected."""
        return ()

    def canonical_weight_specs(self, state: Any) -> dict[str, jax.ShapeDtypeStruct]:
        return {PARCEL: jax.ShapeDtypeStruct((), np.float32)}

    def load_canonical_weights(self, weights: dict[str, Any], state: Any) -> None:
        if PARCEL not in weights:
            raise _unmapped()
        if not self._synced:
            self._warn_of_differences(weights[PARCEL].actor)
        self.sync(weights[PARCEL].state, weights[PARCEL].actor)

    def _warn_of_differences(self, actor: Any) -> None:
        """Tunix's own rollout takes these from the model's folder, and not from the trainer."""
        tunix_model = tunix_models.described(actor)
        dtype = tunix_model[1] if tunix_model else actor.base.dtype
        if dtype != self.core.dtype:
            logger.warning(
                "The sampler is in %s and the trainer in %s. Set dtype in rollout_vllm_kwargs.",
                self.core.dtype,
                dtype,
            )
        defaults = self.model_config.get_diff_sampling_param()
        if kept := sorted(defaults.keys() & {"min_p", "repetition_penalty", "top_k"}):
            logger.warning(
                "The model's default %s will shape the samples, unknown to the trainer. Set "
                'generation_config to "vllm" in rollout_vllm_kwargs.',
                " and ".join(kept),
            )

    def refresh_state_leaves(self) -> None:
        """Tunix ends each sync with this, also one in which it matched no weight at all."""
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
