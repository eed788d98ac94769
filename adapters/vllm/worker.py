"""The vLLM worker: one process that loads the model onto JAX's devices and runs its steps."""

import dataclasses
import time

import jax
import torch
from vllm.config import CacheConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from maxtext_vllm.adapters import tpu
from maxtext_vllm.adapters.vllm.loading import engine_layout, engine_weights
from maxtext_vllm.adapters.vllm.parallel import engine_mesh
from maxtext_vllm.adapters.vllm.platform import share_log
from maxtext_vllm.adapters.vllm.sync import GIVEN, SyncingRunner
from maxtext_vllm.runtime.compile_cache import enable_compile_cache
from maxtext_vllm.runtime.memory import pool_bytes
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.sharding import no_ambient_mesh
from maxtext_vllm.weights.load import served_weights


class MaxTextWorker(WorkerBase):
    model_runner: SyncingRunner

    def init_device(self) -> None:
        share_log()
        enable_compile_cache()
        self._given = GIVEN.get()
        self._mesh = self._given.mesh if self._given else engine_mesh(self.vllm_config)

    @no_ambient_mesh()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        model, scheduler = self.model_config, self.scheduler_config
        given, self._given = self._given, None
        source = given.source if given else engine_weights(self.vllm_config)
        layout = engine_layout(self.vllm_config, source.config, self._mesh)
        limits = Limits(
            page_size=self.cache_config.block_size,
            max_length=model.max_model_len,
            max_sequences=scheduler.max_num_seqs,
            max_tokens=scheduler.max_num_batched_tokens,
        )
        self._runtime = Runtime(layout, limits, tpu.kernel_offer(layout.platform))
        self._runtime.set_weights(
            served_weights(source, layout, progress=self.load_config.use_tqdm_on_load)
        )
        self.model_runner = SyncingRunner(self.vllm_config, self._runtime)

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        """vLLM only hands out page numbers, so it is told of one layer as large as them all."""
        size = self.cache_config.block_size
        per_token = self._runtime.page_bytes // size
        spec = FullAttentionSpec(
            block_size=size, num_kv_heads=1, head_size=per_token, head_size_v=0, dtype=torch.uint8
        )
        return {"layers": spec}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        share = cache.gpu_memory_utilization
        # vLLM's default is meant for a GPU of one's own. On a host it would take nearly all memory.
        unset = self._runtime.layout.on_cpu and share == CacheConfig().gpu_memory_utilization
        return pool_bytes(self._runtime, cache.kv_cache_memory_bytes, None if unset else share)

    def update_max_model_len(self, max_model_len: int) -> None:
        """vLLM has cut it to fit the pool. It sets the width of every step's page table."""
        self.model_config.max_model_len = max_model_len
        self._runtime.limits = dataclasses.replace(self._runtime.limits, max_length=max_model_len)

    @no_ambient_mesh()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._runtime.allocate(kv_cache_config.num_blocks)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        if not self.model_config.enforce_eager:
            self.model_runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - start, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        return None if self.model_runner.execute(scheduler_output) else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        return self.model_runner.sample(grammar_output)

    def delete_kv_cache(self) -> None:
        """Tunix calls this, once it has dropped the prefix cache."""
        self._runtime.free_pool()

    def reinitialize_kv_cache(self) -> None:
        """The next step does that, so that it also happens after a refused sync."""

    def synchronize_device(self) -> None:
        jax.block_until_ready(self._runtime.pool)

    def reset_encoder_cache(self) -> None:
        """There is no encoder. vLLM calls this whenever it clears its caches."""

    def shutdown(self) -> None:
        for name in ("model_runner", "_runtime"):
            self.__dict__.pop(name, None)
