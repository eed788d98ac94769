"""The model behind a `MaxEngine`: its mesh, its parameters, and the pool that it owns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from maxtext_vllm.adapters import tpu
from maxtext_vllm.adapters.jetstream.pages import PageManager
from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.runtime.compile_cache import enable_compile_cache
from maxtext_vllm.runtime.layout import Layout, Served
from maxtext_vllm.runtime.memory import pool_bytes
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.sharding import configured_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.live import LiveWeights
from maxtext_vllm.weights.load import config_values, configured_weights, layout_for, served_weights
from maxtext_vllm.weights.overrides import checked_config
from maxtext_vllm.weights.source import Source

_DEFAULT_LENGTH, _SPARE_PREFIXES = 2048, 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Params:
    """Weights as they are served."""

    weights: dict[str, Served]
    config: ModelConfig = dataclasses.field(metadata={"static": True})


def engine_mesh(config: Config, devices: Sequence[jax.Device] | None) -> Mesh:
    """As in MaxText, devices that the settings leave over share the batch."""
    mesh, count = (
        configured_mesh(config, devices),
        len(jax.local_devices() if devices is None else devices),
    )
    if config.ici_data_parallelism == 1 and count > mesh.size and count % mesh.size == 0:
        return configured_mesh(config.model_copy(update={"ici_data_parallelism": -1}), devices)
    return mesh


class ServedModel:
    def __init__(self, config: Config, mesh: Mesh, slots: int) -> None:
        self._settings, self._slots = config, slots
        self.files = ModelFiles(config.source, token=config.token)
        self._described = model = checked_config(config_values(self.files, config), config)
        length = config.max_target_length or min(_DEFAULT_LENGTH, model.max_positions)
        if length > model.max_positions:
            raise ConfigError(
                f"max_target_length={length} is over the model's {model.max_positions} positions."
            )
        enable_compile_cache()
        layout = layout_for(model, mesh, config)
        usual = tpu.page_size(length, slots) if layout.platform == "tpu" else 16
        limits = Limits(
            config.pagedattn_tokens_per_page or usual, length, slots, max(length, slots)
        )
        self.runtime = Runtime(layout, limits, tpu.kernel_offer(layout.platform))
        self._current: Params | None = None

    def load(self, given: Any) -> Params:
        source: Source
        if isinstance(given, Params):
            return self.use(given)
        if given is None:
            source = configured_weights(self.files, self._settings)
        else:
            actor = given if isinstance(given, nnx.Module) else None
            source = LiveWeights(given, self._described, actor, self._settings)
            if not source.says_its_form:
                raise WeightsError(
                    "These bare arrays could be in MaxText's form or in transformers'. For "
                    "MaxText's, set model_name. For a model from load_model, give the model itself."
                )
            for path in self.runtime.layout.declared.keys() - source.paths:
                raise WeightsError(f"params has no {path}. Give the model's whole state.")
        layout: Layout = self.runtime.layout.for_config(source.config)
        return self.use(Params(served_weights(source, layout), source.config))

    def use(self, params: Any) -> Params:
        runtime = self.runtime
        if params is self._current and params is not None:
            return params
        if (
            not isinstance(params, Params)
            or params.weights.keys() != runtime.layout.declared.keys()
        ):
            raise TypeError("params must be what this engine's load_params returned.")
        if params.config != runtime.config:
            runtime.set_layout(runtime.layout.for_config(params.config))
        runtime.set_weights(params.weights)
        self._current = params
        return params

    @functools.cached_property
    def pages(self) -> PageManager:
        """By default, room for every slot at full length and for prefixes that wait for one."""
        runtime, settings = self.runtime, self._settings
        size = runtime.limits.page_size
        if count := settings.pagedattn_num_pages:
            pool_bytes(runtime, exactly=count * runtime.page_bytes)
        else:
            share = settings.hbm_utilization_vllm or (0.5 if runtime.layout.on_cpu else None)
            wanted = self._slots + max(self._slots, _SPARE_PREFIXES)
            wanted *= -(-runtime.limits.max_length // size)
            count = min(wanted, pool_bytes(runtime, share=share) // runtime.page_bytes)
        runtime.allocate(count)
        return PageManager(count, size, runtime.copy_page)
