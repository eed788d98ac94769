"""The model behind a `MaxEngine`: its mesh, its parameters, and the KV cache that it owns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from maxtext_vllm.adapters.jetstream.pages import PageManager
from maxtext_vllm.config import Config
from maxtext_vllm.config.schema import MAXENGINE_LENGTH
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.lora.unmerged import UnmergedLora
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import HEAD
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache
from maxtext_vllm.runtime.memory import kv_cache_bytes
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner, PassOutput
from maxtext_vllm.runtime.weights.serving_weights import Weights
from maxtext_vllm.sharding import configured_mesh
from maxtext_vllm.utils.integers import cdiv
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import config_values, configured_weights
from maxtext_vllm.weights.maxtext.overrides import checked_config
from maxtext_vllm.weights.trainer.actor_lora import check_merged_lora, served_lora
from maxtext_vllm.weights.trainer.live import LiveWeights

_SPARE_PREFIXES = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Params:
    """Weights as they are served, and the LoRA of the model that they came from."""

    weights: Weights
    config: ModelConfig = dataclasses.field(metadata={"static": True})
    lora: UnmergedLora | None = dataclasses.field(default=None, metadata={"static": True})


def engine_mesh(config: Config, devices: Sequence[jax.Device] | None) -> Mesh:
    """Returns the engine's mesh. As in MaxText, devices that are left over share the batch."""
    mesh = configured_mesh(config, devices)
    count = len(jax.local_devices() if devices is None else devices)
    if config.ici_data_parallelism == 1 and count > mesh.size and count % mesh.size == 0:
        return configured_mesh(config.model_copy(update={"ici_data_parallelism": -1}), devices)
    return mesh


class ServedModel:
    def __init__(self, config: Config, mesh: Mesh, slots: int) -> None:
        config.require_text_only("MaxEngine")
        self._settings = config
        self._slots = slots
        self.files = ModelFiles(config.source, token=config.token)
        self._described = model = checked_config(config_values(self.files, config), config)
        length = config.max_target_length or min(MAXENGINE_LENGTH, model.max_positions)
        if length > model.max_positions:
            raise ConfigError(
                f"max_target_length={length} is over the model's {model.max_positions} positions."
            )
        enable_compile_cache()
        limits = Limits(
            max_length=length,
            max_sequences=slots,
            max_tokens=max(length, slots),
            page_size=config.pagedattn_tokens_per_page or None,
        )
        self.runner = ModelRunner.build(model, mesh, limits, config)
        self.current: Params | None = None

    def prepare(self, given: Any) -> Params:
        if isinstance(given, Params):
            return given
        if given is None:
            source = configured_weights(self.files, self._settings)
            return Params(self.runner.prepare(source), source.config)
        actor = given if isinstance(given, nnx.Module) else None
        lora = None if actor is None else served_lora(actor, self._described)
        live = LiveWeights(given, self._described, actor, self._settings, lora)
        if not live.says_its_form:
            raise WeightsError(
                "These bare arrays could be in MaxText's form or in transformers'. For "
                "MaxText's, set model_name. For a model from load_model, give the model itself."
            )
        if missing := self.runner.preparer.declared.keys() - live.paths:
            raise WeightsError(f"params has no {min(missing)}. Give the model's whole state.")
        if actor is not None:
            check_merged_lora(actor, lora, self.runner.preparer_for(live.config))
        return Params(self.runner.prepare(live), live.config, live.unmerged_lora())

    def use(self, params: Any) -> Params:
        runner = self.runner
        if params is self.current and params is not None:
            return params
        # The weights may have a head of their own, though config.json ties it.
        if not isinstance(params, Params) or {*params.weights, HEAD} != {
            *runner.weights.names,
            HEAD,
        }:
            raise TypeError("params must be what this engine's load_params returned.")
        if params.config != runner.config:
            runner.set_config(params.config)
        runner.weights.update(params.weights)
        runner.set_lora(params.lora.limits if params.lora else None)
        self.current = params
        return params

    def forward(
        self, chunks: Sequence[SequenceChunk], logits_indices: Sequence[int]
    ) -> list[PassOutput]:
        """Starts a step with the parameters that are in use, and their LoRA."""
        if self.current and (lora := self.current.lora) and self.runner.lora:
            (slot,) = self.runner.lora.activate({"actor": lambda: lora.factors}).values()
            chunks = [chunk._replace(lora_slot=slot) for chunk in chunks]
        return self.runner.forward(chunks, logits_indices)

    @functools.cached_property
    def pages(self) -> PageManager:
        """Allocates the KV cache at first use, and returns the manager of its pages.

        By default there is room for every slot at full length, and for prefixes that wait for one.
        """
        runner = self.runner
        cache = runner.kv_cache
        if count := self._settings.pagedattn_num_pages:
            kv_cache_bytes(runner, exactly=count * cache.page_bytes)
        else:
            share = self._settings.hbm_utilization_vllm or (0.5 if runner.plan.on_cpu else None)
            sequences = self._slots + max(self._slots, _SPARE_PREFIXES)
            wanted = sequences * cdiv(runner.limits.max_length, runner.page_size)
            count = min(wanted, kv_cache_bytes(runner, share=share) // cache.page_bytes)
        cache.allocate(count)
        return PageManager(count, runner.page_size, cache.copy_page, bool(runner.config.delta_net))
