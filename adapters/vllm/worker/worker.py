"""The vLLM worker: one process that loads the model onto JAX's devices and runs its steps."""

import dataclasses
import functools
import posixpath
import time
from typing import Any, NamedTuple
from urllib.parse import quote

import jax
from vllm.config import CacheConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from maxtext_vllm.adapters.vllm.config.gpus import share_of_pool
from maxtext_vllm.adapters.vllm.config.loading import engine_tower, engine_weights, runner_settings
from maxtext_vllm.adapters.vllm.config.parallel import engine_mesh, mesh_over_hosts
from maxtext_vllm.adapters.vllm.config.pooling_models import TASKS
from maxtext_vllm.adapters.vllm.distributed.agreement import describe_model
from maxtext_vllm.adapters.vllm.distributed.meeting import HOSTS
from maxtext_vllm.adapters.vllm.kv_transfer.base import PageMover
from maxtext_vllm.adapters.vllm.kv_transfer.exchange import Exchange
from maxtext_vllm.adapters.vllm.kv_transfer.identity import describe_server
from maxtext_vllm.adapters.vllm.kv_transfer.offload import Offloader
from maxtext_vllm.adapters.vllm.kv_transfer.settings import offloaded_bytes
from maxtext_vllm.adapters.vllm.log import share_log
from maxtext_vllm.adapters.vllm.media.limits import media_limits, trainers_limits
from maxtext_vllm.adapters.vllm.media.trainers_images import restore_image_ids
from maxtext_vllm.adapters.vllm.spec_decode.loading import load_draft, open_draft
from maxtext_vllm.adapters.vllm.spec_decode.speculation import Speculation
from maxtext_vllm.adapters.vllm.worker import cache_groups, routed_experts
from maxtext_vllm.adapters.vllm.worker.lora import lora_limits
from maxtext_vllm.adapters.vllm.worker.outputs import columns
from maxtext_vllm.adapters.vllm.worker.pooling import PoolingRunner
from maxtext_vllm.adapters.vllm.worker.pooling_heads import PoolingHead, open_pooling_model
from maxtext_vllm.adapters.vllm.worker.rl_calls import RlCalls
from maxtext_vllm.adapters.vllm.worker.sync import GIVEN, ROLLOUT, SyncingRunner
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.compat.vllm.engine.engine_core import announce_worker
from maxtext_vllm.compat.vllm.engine.failed_requests import blaming_the_caller
from maxtext_vllm.compat.vllm.engine.grouped_pages import PageGroups
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.vision.tower import TowerSource
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache
from maxtext_vllm.runtime.drafts.draft_runner import keeps_every_page
from maxtext_vllm.runtime.media.embeddings import MediaLimits
from maxtext_vllm.runtime.memory import kv_cache_bytes
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sampling.sampler import LogprobOptions
from maxtext_vllm.source import Source


class _Opened(NamedTuple):
    source: Source
    pooling_head: PoolingHead | None
    draft: Source | None
    tower: TowerSource | None


class MaxTextWorker(RlCalls, WorkerBase):
    model_runner: Any  # A `SyncingRunner`, or for embeddings and scores a `PoolingRunner`.
    page_mover: PageMover | None = None
    _profiling = False

    def init_device(self) -> None:
        share_log()
        announce_worker(self)
        self._given = GIVEN.get()
        if self._given:
            self._mesh = self._given.mesh
        elif hosts := HOSTS.get():
            self._mesh = mesh_over_hosts(self.vllm_config, hosts)
        else:
            self._mesh = engine_mesh(self.vllm_config)
        # GPU hosts share out the tuning of a program, and would wait for one that had it cached.
        if not (self._mesh.is_multi_process and jax.default_backend() == "gpu"):
            enable_compile_cache()

    def _open(self) -> _Opened:
        given = self._given
        self._given = None
        head = None
        if self.model_config.runner_type == "pooling":
            source, head = open_pooling_model(self.vllm_config)
        else:
            source = given.source if given else engine_weights(self.vllm_config)
        draft = open_draft(self.vllm_config, source.config)
        return _Opened(source, head, draft, engine_tower(self.vllm_config, source))

    @no_ambient_mesh()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        images = self._given.images if self._given else None
        if hosts := HOSTS.get():
            source, head, draft, tower = hosts.agree_on_model(
                self._open, lambda opened: describe_model(self.vllm_config, opened.source)
            )
        else:
            source, head, draft, tower = self._open()
        limits = self._limits(source.config, draft.config if draft else None)
        media = media_limits(self.vllm_config, source.config, tower.config if tower else None)
        media = trainers_limits(self.vllm_config, images) if images else media
        mode = self.model_config.logprobs_mode
        logprobs = LogprobOptions(
            max_logprobs=columns(self.model_config.max_logprobs, source.config.vocab.size),
            normalize=mode.endswith("logprobs"),
            processed=mode.startswith("processed"),
        )
        self._executor = ModelRunner.build(
            source,
            self._mesh,
            dataclasses.replace(limits, media=media),
            runner_settings(self.vllm_config),
            logprobs=logprobs,
            progress=self.load_config.use_tqdm_on_load,
        )
        if tower:
            self._executor.load_tower(tower)
        cache_groups.prepare_scheduler(self.vllm_config, self._executor)
        self._draft = load_draft(self.vllm_config, draft, self._executor) if draft else None
        if head:
            self.model_runner = PoolingRunner(self._executor, head)
        else:
            drafts = self.vllm_config.speculative_config
            speculation = drafts and Speculation(self.vllm_config, self._executor, self._draft)
            self.model_runner = SyncingRunner(self.vllm_config, self._executor, speculation)
        self._start_rl_calls(source)
        self.page_mover = self._page_mover(source, tower)

    def _page_mover(self, source: Source, tower: TowerSource | None) -> PageMover | None:
        if not self.vllm_config.kv_transfer_config:
            return None
        if self._executor.plan.attention_groups > 1:
            raise ConfigError(
                "maxtext-vllm does not implement KV offload or transfer with enable_dp_attention. "
                "Drop one."
            )
        if size := offloaded_bytes(self.vllm_config):
            return Offloader(self._runners, size)
        if ROLLOUT.get():
            raise ConfigError("A rollout's weights change. Drop its kv_transfer_config.")
        model = describe_server(self.vllm_config, source, tower)
        return Exchange(self.vllm_config, self._executor, model)

    def get_kv_connector_handshake_metadata(self) -> None:
        """Does nothing: our connectors have no handshake."""

    def _limits(self, config: ModelConfig, draft: ModelConfig | None) -> Limits:
        head = draft and draft.vocab.draft_head
        groups = not self.scheduler_config.disable_hybrid_kv_cache_manager
        if returns_experts := self.vllm_config.aux_output_config.enabled:
            routed_experts.check_model(config)
        if returns_experts or draft or offloaded_bytes(self.vllm_config):
            groups = groups and keeps_every_page(config)
        rollout = ROLLOUT.get()
        actors_lora = rollout.lora if rollout else None
        return Limits(
            max_length=self.model_config.max_model_len,
            max_sequences=self.scheduler_config.max_num_seqs,
            max_tokens=self.scheduler_config.max_num_batched_tokens,
            page_size=self.cache_config.block_size,
            cache_groups=groups,
            dp_attention=runner_settings(self.vllm_config).enable_dp_attention,
            returns_experts=returns_experts,
            lora=lora_limits(self.lora_config, config) if self.lora_config else actors_lora,
            taps=head.taps if head else (),
            max_drafts=self.vllm_config.num_speculative_tokens if draft else 0,
        )

    @property
    def page_groups(self) -> PageGroups:
        return PageGroups(self._executor.plan.attention_groups, self._executor.page_size)

    @property
    def media_limits(self) -> MediaLimits | None:
        return self._executor.limits.media

    def link(self, scheduler: Any) -> None:
        """Connects the worker to the scheduler, which calls this once it has been made.

        A follower has no scheduler.
        """
        self.restart_requests = lambda: scheduler.reset_prefix_cache(True)
        cache_groups.count_every_groups_pages(self.cache_config, self._executor)

    def admit(self, request: Any) -> None:
        """Prepares vLLM's `EngineCoreRequest` before it is hashed. This may run beside a step."""
        if request.lora_request:
            request.lora_request = self._adapters.resolved(request.lora_request)
        if self.media_limits and self.media_limits.images:
            restore_image_ids(request)
        if request.pooling_params:
            self.model_runner.admit(request)

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        return cache_groups.cache_specs(self._executor, self._draft)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        share = cache.gpu_memory_utilization
        # vLLM's default is meant for a GPU of one's own. On a host it would take nearly all memory.
        unset = self._executor.plan.on_cpu and share == CacheConfig().gpu_memory_utilization
        share = None if unset else share_of_pool(share)
        return kv_cache_bytes(self._executor, cache.kv_cache_memory_bytes, share, self._draft)

    def update_max_model_len(self, max_model_len: int) -> None:
        """Takes the length that vLLM has cut to fit the KV cache.

        It sets the width of every step's page table.
        """
        self.model_config.max_model_len = max_model_len
        for runner in self._runners:
            runner.set_max_length(min(max_model_len, runner.limits.max_length))

    @no_ambient_mesh()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        for runner in self._runners:
            runner.kv_cache.allocate(kv_cache_config.num_blocks)
        self.model_runner.initialize_kv_cache(kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        if not self.model_config.enforce_eager:
            self.model_runner.warm_up()
            if self.page_mover:
                self.page_mover.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - start, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        pools = isinstance(self.model_runner, PoolingRunner)
        return TASKS[self.model_config.convert_type] if pools else ("generate",)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if isinstance(self.model_runner, PoolingRunner):
            return self.model_runner.execute_model(scheduler_output)
        self._moves = scheduler_output.kv_connector_metadata
        before = self.page_mover and functools.partial(self.page_mover.before_step, self._moves)
        if self.model_runner.execute_model(scheduler_output, before):
            return None
        if self.page_mover:
            self.page_mover.after_step(self._moves, busy=False)
        return EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        output: AsyncModelRunnerOutput = self.model_runner.sample_tokens(grammar_output)
        if self.page_mover:
            self.page_mover.after_step(self._moves, busy=True)
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.model_runner.take_drafts()

    def delete_kv_cache(self) -> None:
        """Frees the KV cache. Tunix calls this once it has dropped the prefix cache."""
        self.discard(["kv_cache"])

    def reinitialize_kv_cache(self) -> None:
        """Does nothing: the next step allocates the KV cache, even after a refused sync."""

    @blaming_the_caller()
    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """Starts or stops a JAX trace, in the folder that `--profiler-config` names."""
        config = self.vllm_config.profiler_config
        if not config.profiler:
            raise ConfigError("The engine has no profiler. Start it with --profiler-config.")
        if is_start == self._profiling:
            return
        if is_start:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = int(config.torch_profiler_with_stack)
            name = quote(profile_prefix or "", safe="").replace(".", "%2E")
            folder = posixpath.join(config.torch_profiler_dir, name)
            jax.profiler.start_trace(folder, profiler_options=options)
        self._profiling = is_start
        if not is_start:
            jax.profiler.stop_trace()

    def synchronize_device(self) -> None:
        jax.block_until_ready(self._executor.kv_cache.pools)

    def reset_encoder_cache(self) -> None:
        if (cache := self._executor.encoder_cache) is not None:
            cache.clear()

    def shutdown(self) -> None:
        if self.page_mover:
            self.page_mover.close()
        for name in (
            "page_mover",
            "model_runner",
            "_executor",
            "_draft",
            "_kept_on_host",
            "_store",
            "_offloaded",
            "_update",
        ):
            self.__dict__.pop(name, None)
