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
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.runtime.step import Runtime
from maxtext_vllm.sharding import no_ambient_mesh
from maxtext_vllm.weights.live import LiveWeights
from maxtext_vllm.weights.parcel import PARCEL
from maxtext_vllm.weights.source import Source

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

    def __init__(self, vllm_config: VllmConfig, runtime: Runtime) -> None:
        super().__init__(vllm_config, runtime)
        self._settings, self._synced = engine_settings(vllm_config), False

    def sync(self, state: Any, actor: nnx.Module | None, settings: Config | None = None) -> None:
        """One weight at a time, once all are checked. The caller drops the prefix cache."""
        runtime = self.runtime
        source = LiveWeights(state, runtime.config, actor, settings or self._settings)
        same_model, held = source.config == runtime.config, runtime.weights
        kept = runtime.layout.declared.keys() - source.paths
        if kept and not (same_model and kept <= held.keys() and (self._synced or self._real)):
            raise WeightsError(f"The state has no {min(kept)}. Sync the model's whole state first.")
        forms = _forms(held)
        del held
        if not same_model:
            logger.info("Following the trainer's model, in %s's form.", source.config.convention)
            runtime.set_layout(runtime.layout.for_config(source.config))
        with no_ambient_mesh():
            try:
                for path, tensor in source.tensors():
                    runtime.set_weights({path: runtime.layout.prepare(path, tensor)})
            except BaseException:  # Half of each model must not pass for either.
                runtime.set_weights(dict.fromkeys(source.paths))
                raise
        self._synced = True
        new_forms = _forms(runtime.weights)
        changed = not same_model or any(new_forms[path] != form for path, form in forms.items())
        if changed and not self.model_config.enforce_eager:
            with jax.transfer_guard("allow"):
                self.warm_up()

    @property
    def _real(self) -> bool:
        return self._settings.load_format != "dummy"

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.runtime.layout.mesh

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
        if (dtype := actor.base.dtype) != self.runtime.layout.dtype:
            logger.warning(
                "The sampler is in %s and the trainer in %s. Set dtype in rollout_vllm_kwargs.",
                self.runtime.layout.dtype,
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


def _forms(weights: dict[str, Any]) -> dict[str, list[np.dtype]]:
    return {path: [x.dtype for x in jax.tree.leaves(value)] for path, value in weights.items()}


def _unmapped() -> WeightsError:
    return WeightsError(
        "None of the trainer's weights reached the sampler. Wrap the model in maxtext-vllm's "
        "TunixMaxTextAdapter and leave rollout_mapping_config unset, or use MaxTextRollout."
    )
