"""The worker's answers to vLLM's calls for RL: adapters, sleep and weight updates."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from maxtext_vllm.adapters.vllm.config.loading import engine_tower, engine_weights
from maxtext_vllm.adapters.vllm.config.model import config_values
from maxtext_vllm.adapters.vllm.config.settings import engine_settings
from maxtext_vllm.adapters.vllm.kv_transfer.settings import CONNECTOR
from maxtext_vllm.adapters.vllm.worker.lora import AdapterStore
from maxtext_vllm.adapters.vllm.worker.pooling_heads import open_pooling_model
from maxtext_vllm.adapters.vllm.worker.sync import SyncingRunner
from maxtext_vllm.adapters.vllm.worker.weight_updates import StagedWeights, WeightUpdate
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.compat.vllm.engine.failed_requests import blaming_the_caller
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.media.tower_runner import TowerRunner
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.offload import OffloadedWeights, free_devices
from maxtext_vllm.source import Source
from maxtext_vllm.weights.lora.adapter_reader import AdapterReader

logger = logging.getLogger(__name__)


class RlCalls:
    vllm_config: VllmConfig
    model_runner: Any
    _executor: ModelRunner
    _draft: ModelRunner | None
    restart_requests: Callable[[], object]
    """Drops the prefix cache, and has the running requests compute their tokens' pages again."""

    def _start_rl_calls(self, source: Source) -> None:
        self._offloaded: OffloadedWeights | None = None
        self._kept_on_host: list[tuple[ModelRunner | TowerRunner, OffloadedWeights]] = []
        self._weights_asleep = False
        self.restart_requests = lambda: None
        self._update = WeightUpdate(self._executor)
        self._store: AdapterStore | None = None
        if self.vllm_config.lora_config and (limits := self._executor.limits.lora):
            values = config_values(self.vllm_config.model_config)
            reader = AdapterReader(source, values, engine_settings(self.vllm_config))
            self._store = AdapterStore(reader, limits, self.vllm_config.lora_config.max_cpu_loras)

    @property
    def _runners(self) -> list[ModelRunner]:
        return [self._executor, self._draft] if self._draft else [self._executor]

    @property
    def _adapters(self) -> AdapterStore:
        if self._store is None:
            raise ConfigError("The engine takes no adapters. Start it with --enable-lora.")
        return self._store

    @blaming_the_caller()
    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._adapters.load(lora_request, afresh=True)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._adapters.ids()

    def sleep(self, level: int = 1) -> None:
        """Frees the weights and the KV cache. At level 1 the weights are kept on the host.

        The engine has paused, and dropped its prefix cache.
        """
        self.model_runner.finish_steps()
        self._offloaded = OffloadedWeights(self._executor) if level == 1 else None
        self._weights_asleep = True
        # No update brings a draft model's weights back, and a trainer's leaves out its tower.
        for owner in self._draft, self._executor.tower:
            if owner and owner.weights.by_name():  # A draft head borrows some of the target's.
                self._kept_on_host.append((owner, OffloadedWeights(owner)))
        for runner in self._runners:
            free_devices(runner)
        if not self._executor.plan.on_cpu:
            logger.info("JAX keeps the freed memory for this process. No other process gets it.")

    def discard(self, tags: Collection[str]) -> None:
        assert set(tags) == {"kv_cache"}, tags
        self.model_runner.finish_steps()
        for runner in self._runners:
            runner.kv_cache.free()

    @no_ambient_mesh()
    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Brings back the weights, the KV cache, or both, as `tags` say.

        After level 2 there are no weights until an update, and requests fail.
        """
        if not tags or "weights" in tags:
            # A trainer in this process may have synced newer ones meanwhile.
            if self._offloaded and not self._executor.weights.complete:
                self._offloaded.restore(self._executor)
                self.restart_requests()
            for owner, offloaded in self._kept_on_host:
                offloaded.restore(owner)
            self._offloaded = None
            self._kept_on_host = []
            self._weights_asleep = False
        if not tags or "kv_cache" in tags:
            for runner in self._runners:
                runner.kv_cache.ensure_allocated()

    @blaming_the_caller()
    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        if init_info:
            raise ConfigError(
                "Weights come as a checkpoint, with no connection. Send init_info={}."
            )

    def shutdown_weight_transfer_engine(self) -> None:
        self._update.abandon()

    @blaming_the_caller()
    def start_weight_update(self) -> None:
        if not isinstance(self.model_runner, SyncingRunner):
            raise ConfigError("A pooling model's weights are not updated. Restart the server.")
        self._require_no_peers()
        self._update.start()

    @blaming_the_caller()
    def start_draft_weight_update(self) -> None:
        raise ConfigError("A draft model's weights are not updated. Restart the server.")

    @blaming_the_caller()
    def update_weights(self, update_info: Any) -> str | None:
        values = config_values(self.vllm_config.model_config)
        return self._update.receive(update_info, values, engine_settings(self.vllm_config))

    @blaming_the_caller()
    def finish_weight_update(self) -> None:
        self._require_weights_awake()
        self._replace(self._update.take())

    @blaming_the_caller()
    def reload_weights(self) -> None:
        """Reloads the weights that the engine started with."""
        self._require_no_peers()
        self._require_weights_awake()
        if isinstance(self.model_runner, SyncingRunner):
            self._replace(self._own_weights())
        elif not self._executor.weights.complete:
            source, _ = open_pooling_model(self.vllm_config)
            self._executor.weights.update(self._executor.prepare(source, progress=False))

    @blaming_the_caller()
    def stage_own_weights(self) -> str | None:
        """Does the first half of `reload_weights`, on one of several hosts."""
        self._require_weights_awake()
        self.start_weight_update()
        return self._update.hold(self._own_weights())

    def _own_weights(self) -> StagedWeights:
        source = engine_weights(self.vllm_config)
        return StagedWeights(source, self._executor, tower=engine_tower(self.vllm_config, source))

    def _require_no_peers(self) -> None:
        config = self.vllm_config.kv_transfer_config
        if config and config.kv_connector == CONNECTOR:
            raise ConfigError(
                f"With {CONNECTOR} the weights are not updated, since its peers would keep the old "
                "ones. Restart the servers."
            )

    def _require_weights_awake(self) -> None:
        if self._weights_asleep:
            raise ConfigError('The engine sleeps. Call wake_up with the tag "weights" first.')

    def _replace(self, weights: StagedWeights) -> None:
        try:
            self.model_runner.replace_weights(weights)
            if weights.tower:
                with no_ambient_mesh():
                    self._executor.load_tower(weights.tower)
        finally:
            self.restart_requests()
