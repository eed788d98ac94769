"""`--kv-offloading-size`. vLLM's scheduler half decides what to copy, and the worker copies it."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector as VllmsConnector,
)
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import (
    INVALID_JOB_ID,
    SimpleCPUOffloadMetadata,
    SimpleCPUOffloadWorkerMetadata,
)

from maxtext_vllm.adapters.vllm.kv_transfer.base import Connector, PageMover
from maxtext_vllm.compat.vllm.engine.engine_core import worker_of
from maxtext_vllm.compat.vllm.engine.offload_stores import skip_evicted_pages
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.kv_cache.offloaded_pages import offloaded_pages
from maxtext_vllm.runtime.model_runner import ModelRunner


class Offloader(PageMover):
    """Keeps this host's shards of the offloaded pages, a drafter's too."""

    def __init__(self, runners: Sequence[ModelRunner], size: int) -> None:
        self.page_bytes = sum(runner.kv_cache.page_bytes for runner in runners)  # On each device.
        self.slots = size // (self.page_bytes * runners[0].plan.mesh.size)
        if self.slots < 2:  # vLLM leaves one unused.
            raise ConfigError("--kv-offloading-size holds no page. It is in GiB. Raise it.")
        self._kept = [offloaded_pages(each.kv_cache, each.plan, self.slots) for each in runners]

    def warm_up(self) -> None:
        for kept in self._kept:
            kept.store([0], [0])
            kept.load([0], [0])

    def after_step(self, metadata: SimpleCPUOffloadMetadata, busy: bool) -> None:
        for kept in self._kept:
            if metadata.load_gpu_blocks:
                kept.load(metadata.load_gpu_blocks, metadata.load_cpu_blocks)
            if metadata.store_gpu_blocks:
                kept.store(metadata.store_gpu_blocks, metadata.store_cpu_blocks)


class OffloadingConnector(Connector, VllmsConnector):
    """A copy counts as done once its step is queued, since all later programs come after it."""

    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        self._ranks = vllm_config.parallel_config.world_size
        offloader = worker_of(vllm_config).page_mover
        extra = {"cpu_bytes_to_use": offloader.slots * offloader.page_bytes * self._ranks}
        vllm_config.kv_transfer_config.kv_connector_extra_config = extra
        super().__init__(vllm_config, role, kv_cache_config)
        assert self.scheduler_manager.num_cpu_blocks == offloader.slots
        skip_evicted_pages(self.scheduler_manager)
        self._loaded: set[str] = set()
        self._stored: dict[int, int] = {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> SimpleCPUOffloadMetadata:
        metadata = super().build_connector_meta(scheduler_output)
        self._loaded.update(metadata.load_event_to_reqs.get(metadata.load_event, ()))
        if metadata.store_event != INVALID_JOB_ID:
            self._stored[metadata.store_event] = self._ranks
        return metadata

    def take_output(self) -> KVConnectorOutput:
        loaded, stored = self._loaded, SimpleCPUOffloadWorkerMetadata(self._stored)
        self._loaded, self._stored = set(), {}
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=stored)

    def forget(self, request: Request) -> None:
        pool = self.scheduler_manager.cpu_block_pool
        groups = range(len(self._kv_cache_config.kv_cache_groups))
        keys = (make_block_hash_with_group_id(h, g) for h in request.block_hashes for g in groups)
        pages = map(pool.cached_block_hash_to_block.get_one_block, keys)
        pool.evict_blocks({page.block_id for page in pages if page})


# vLLM asks for either name, as `VLLM_USE_SIMPLE_KV_OFFLOAD` says.
SimpleCPUOffloadConnector = OffloadingConnector
