"""Each of vLLM's engine arguments is honoured, harmless or refused. One in no list is refused."""

import dataclasses
import operator
from typing import Any, NamedTuple, NoReturn

from vllm.config import CompilationConfig, VllmConfig

from maxtext_vllm.adapters.vllm.config.gpus import expects_gpu
from maxtext_vllm.adapters.vllm.environment import TPU_WORKER, uses_tpu_inference
from maxtext_vllm.adapters.vllm.options import Options
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import consolidated
from maxtext_vllm.utils import host

# By us, or by vLLM's front end and scheduler. A few values of some are refused where they are read.
HONOURED = frozenset(
    """
    _api_process_count _api_process_rank additional_config aggregate_engine_logging async_scheduling
    block_size code_revision collect_detailed_traces config_format custom_histogram_buckets
    data_parallel_address data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb
    data_parallel_multi_port_external_lb data_parallel_rank data_parallel_rpc_port
    data_parallel_size data_parallel_size_local data_parallel_start_rank device_ids
    disable_hybrid_kv_cache_manager mamba_cache_mode prefix_cache_retention_interval
    disable_log_stats disable_sliding_window distributed_executor_backend download_dir dtype
    enable_chunked_prefill enable_expert_parallel enable_log_requests
    enable_logging_iteration_details enable_prefix_caching enforce_eager fail_on_environ_validation
    generation_config gpu_memory_utilization hf_config_path hf_overrides hf_token
    kv_cache_memory_bytes kv_cache_metrics kv_cache_metrics_sample kv_events_config
    language_model_only log_config_file log_level logging_config logprobs_mode
    long_prefill_token_threshold long_prefill_token_threshold_adaptive max_logprobs max_model_len
    max_num_active_seqs max_num_batched_tokens max_num_queued_reqs max_num_queued_tokens
    max_num_scheduled_tokens max_num_seqs model num_gpu_blocks_override otlp_traces_endpoint
    override_generation_config performance_mode prefix_caching_hash_algo reasoning_config
    reasoning_parser reasoning_parser_plugin renderer_num_workers revision
    scheduler_reserve_full_isl scheduling_policy seed served_model_name
    show_hidden_metrics_for_version shutdown_timeout skip_tokenizer_init stream_interval
    structured_outputs_config tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision
    tokens_only trust_remote_code use_tqdm_on_load watermark worker_extension_cls
    sleep_preserve_parameter_names convert enable_lora enable_return_routed_experts
    enable_sleep_mode lora_dtype lora_target_modules max_cpu_loras max_lora_rank max_loras
    pooler_config weight_transfer_config
    kv_offloading_backend kv_offloading_size kv_transfer_config
    per_request_spec_decode_metrics spec_method spec_model spec_tokens speculative_config
    distributed_timeout_seconds master_addr master_port nnodes node_rank
    allowed_local_media_path allowed_media_domains disable_chunked_mm_input enable_prompt_embeds
    interleave_mm_strings limit_mm_per_prompt media_io_kwargs mm_hasher_algorithm
    mm_processor_cache_gb mm_processor_kwargs enable_mm_processor_stats
    """.split()
)

# Each tunes something that never runs here, so that every value gives the same server.
_HARMLESS_BY_REASON = {
    "what only vLLM's own towers and workers do, with no effect on a result": """
        mm_encoder_fp8_scale_save_margin mm_ipc_gpu_memory_gb mm_shm_cache_max_object_size_mb
        skip_mm_profiling video_pruning_method
    """,
    "a feature whose own flag is refused": """
        allow_deprecated_quantization cp_kv_cache_interleave_size cpu_offload_params
        dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend
        dcp_kv_cache_interleave_size dcp_q_replicate elastic_ep_max_dp_size
        eplb_config fault_tolerance_config
        offload_backend offload_num_in_group offload_params offload_prefetch_step
        pt_load_map_location safetensors_prefetch_block_size
        safetensors_prefetch_num_threads
    """,
    "adapters of experts, towers and score heads, which are refused": """
        enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora
        max_lora_cls_labels
    """,
    "torch's kernels and collectives": """
        all2all_backend cpu_distributed_timeout_seconds disable_cascade_attn
        disable_custom_all_reduce disable_nccl_for_dp_synchronization
        dp_sync_interval enable_ep_weight_filter enable_flashinfer_autotune enable_shm_tensor_arena
        gdn_prefill_backend jit_monitor_verbose kda_decode_backend kda_prefill_backend
        optimization_level prefill_schedule_interval sparse_indexer_topk_backend
        enable_nccl_comm_suspend fully_sharded_loras sleep_mode_offload_cudagraph
        specialize_active_lora
    """,
    "vLLM's own recurrent kernels, and speculation with them": """
        enable_mamba_shared_prefix_checkpoint mamba_backend mamba_cache_philox_rounds
        mamba_ssu_algorithm replayssm_buffer_len swa_bounded_replay
    """,
    "a recurrent state, and is refused in cache_groups.py for a model that has one": """
        enable_mamba_cache_stochastic_rounding mamba_block_size mamba_cache_dtype mamba_config
        mamba_ssm_cache_dtype use_replayssm
    """,
}
HARMLESS = frozenset(" ".join(_HARMLESS_BY_REASON.values()).split())

WEIGHT_TRANSFER = "checkpoint"
_KERNELS = "Drop it: the kernels are chosen for the device"

# At any value but vLLM's default. Each has its remedy.
REFUSED = {
    **dict.fromkeys(
        """
        cudagraph_metrics default_mm_loras enable_hc_sp enable_mfu_metrics enable_mm_embeds
        engram_config expert_placement_strategy io_processor_plugin
        mm_encoder_fp8_scale_save_path mm_encoder_only
        ray_workers_use_nsight
        """.split(),
        "Drop it",
    ),
    **dict.fromkeys(
        ("attention_config", "ir_op_priority", "kernel_config", "monokernel"), _KERNELS
    ),
    **dict.fromkeys(("numa_bind_cpus", "numa_bind_nodes"), "Start the server under numactl"),
    "compilation_config": "Drop it: XLA compiles the model, and --enforce-eager skips its warm-up",
    "ignore_patterns": "Drop it: only the files that the model needs are downloaded",
    "jit_monitor_mode": "Set JAX_LOG_COMPILES=1 to see each compilation",
    "max_parallel_loading_workers": "Drop it: one process loads one tensor at a time",
}
# These feed a field that `FLAGS` or the platform refuses.
REFUSED_UNDER_ANOTHER_NAME = frozenset(
    """
    aux_output_config enable_dbo scheduler_cls ubatch_size worker_cls
    """.split()
)

# Refused only where the engine takes images. For text they change nothing.
REFUSED_WITH_IMAGES = frozenset(
    """
    ec_manager_config mm_device_do_normalize mm_encoder_attn_backend mm_encoder_attn_dtype
    mm_encoder_fp8_scale_path mm_encoder_tp_mode mm_processor_cache_type mm_processor_device
    mm_tensor_ipc video_pruning_rate
    """.split()
)


class _Flag(NamedTuple):
    """A flag that is refused by its value in the finished config.

    A checkpoint or an environment variable may set that value too.
    """

    name: str
    field: str
    accepted: tuple[Any, ...] = (None, False, 0, "", [], {}, set())
    remedy: str = "Drop it"


_OF_THE_PROFILER = {
    "profiler",
    "torch_profiler_dir",
    "torch_profiler_with_stack",
    "ignore_frontend",
}
_AUTO = (None, "auto")
FLAGS = [
    _Flag("--runner", "model_config.runner_type", ("generate", "pooling")),
    _Flag("--model-impl", "model_config.model_impl", ("auto", "vllm")),
    _Flag("--model-weights", "model_config.model_weights", remedy="Use a folder or a hub name"),
    _Flag("--model-class-overrides", "model_config.model_class_overrides"),
    _Flag(
        "--quantization",
        "model_config.quantization",
        remedy="Use fp8 or int8. A quantized checkpoint needs no flag",
    ),
    _Flag("--quantization-config", "model_config.quantization_config"),
    _Flag("--logits-processors", "model_config.logits_processors", remedy="Use logit_bias"),
    _Flag("--return-sampling-mask", "model_config.return_sampling_mask"),
    _Flag(
        "--enable-trace-replay", "model_config.enable_trace_replay", remedy="Use prompt_logprobs"
    ),
    _Flag("--use-fp64-gumbel", "model_config.use_fp64_gumbel"),
    _Flag("--enable-cumem-allocator", "model_config.enable_cumem_allocator"),
    _Flag("max_bytes in --aux-output-config", "aux_output_config.max_bytes"),
    _Flag(
        "--load-format",
        "load_config.load_format",
        ("auto", "hf", "safetensors", "dummy", consolidated.VLLM_NAME),
        "Use auto or dummy",
    ),
    _Flag("--safetensors-load-strategy", "load_config.safetensors_load_strategy", (None, "lazy")),
    _Flag("--model-loader-extra-config", "load_config.model_loader_extra_config"),
    _Flag(
        "--kv-cache-dtype",
        "cache_config.cache_dtype",
        _AUTO,
        "Use auto or fp8, or set quantize_kvcache in maxtext_config for int8",
    ),
    _Flag("--kv-cache-dtype-skip-layers", "cache_config.kv_cache_dtype_skip_layers"),
    _Flag("--kv-sharing-fast-prefill", "cache_config.kv_sharing_fast_prefill"),
    _Flag("--prefix-match-unit", "cache_config.prefix_match_unit", remedy="Use --block-size"),
    _Flag("--cpu-offload-gb", "offload_config.uva.cpu_offload_gb"),
    _Flag("--offload-group-size", "offload_config.prefetch.offload_group_size"),
    _Flag("--pipeline-parallel-size", "parallel_config.pipeline_parallel_size", (1,)),
    _Flag("--prefill-context-parallel-size", "parallel_config.prefill_context_parallel_size", (1,)),
    _Flag("--decode-context-parallel-size", "parallel_config.decode_context_parallel_size", (1,)),
    _Flag("--numa-bind", "parallel_config.numa_bind", remedy="Start the server under numactl"),
    _Flag("--enable-eplb", "parallel_config.enable_eplb"),
    _Flag("--enable-elastic-ep", "parallel_config.enable_elastic_ep"),
    _Flag("--enable-dbo or --ubatch-size", "parallel_config.use_ubatching"),
    _Flag("--enable-batch-sharded-sampling", "parallel_config.enable_batch_sharded_sampling"),
    _Flag("--enable-fault-tolerance", "parallel_config.enable_fault_tolerance"),
    _Flag("--attention-backend", "attention_config.backend", remedy=_KERNELS),
    _Flag("--moe-backend", "kernel_config.moe_backend", _AUTO, _KERNELS),
    _Flag("--linear-backend", "kernel_config.linear_backend", _AUTO, _KERNELS),
    _Flag("--cudagraph-capture-sizes", "compilation_config.cudagraph_capture_sizes"),
    _Flag("--max-cudagraph-capture-size", "compilation_config.max_cudagraph_capture_size"),
    _Flag("--enable-layerwise-nvtx-tracing", "observability_config.enable_layerwise_nvtx_tracing"),
    _Flag(
        "--profiler-config",
        "profiler_config.profiler",
        (None, "torch"),
        'Use "torch", which here gives JAX\'s traces',
    ),
    _Flag(
        "--structured-outputs-config.backend",
        "structured_outputs_config.backend",
        ("auto", "guidance", "xgrammar", "outlines"),
        "Drop it: that library does not work with this vLLM",
    ),
    _Flag("--watermark-config", "watermark_config"),
    _Flag("--diffusion-config", "diffusion_config"),
    _Flag("--ec-transfer-config", "ec_transfer_config"),
    _Flag("VLLM_USE_V2_MODEL_RUNNER", "use_v2_model_runner", remedy="Unset it"),
]


_BY_VALUE = {flag.name[2:].replace("-", "_") for flag in FLAGS} | REFUSED_UNDER_ANOTHER_NAME
_BY_VALUE |= REFUSED_WITH_IMAGES
_ARGUMENTS = Options(
    HONOURED | _BY_VALUE, HARMLESS, REFUSED, "Drop it: it is newer than this package"
)


def check_flags(vllm_config: VllmConfig) -> None:
    for flag in FLAGS:
        value = operator.attrgetter(flag.field)(vllm_config)
        if value not in flag.accepted:
            shown = f" {value}" if type(value) in (str, int, float) else ""
            _refuse(flag.name + shown, flag.remedy)
    model = vllm_config.model_config
    transfer = vllm_config.weight_transfer_config
    if transfer and transfer.backend != WEIGHT_TRANSFER:
        remedy = f'Drop it, or use the back end "{WEIGHT_TRANSFER}"'
        _refuse(f"--weight-transfer-config with {transfer.backend}", remedy)
    profiler = vllm_config.profiler_config
    profiler.ignore_frontend = True  # That would be torch's profiler.
    for field in dataclasses.fields(profiler):
        if field.name not in _OF_THE_PROFILER and getattr(profiler, field.name) != getattr(
            type(profiler)(), field.name
        ):
            _refuse(f"{field.name} in --profiler-config", "Drop it")
    if model.enable_sleep_mode and model.sleep_preserve_parameter_names:
        _refuse("--sleep-preserve-parameter-names", "Drop it, and sleep at level 1")


def check_arguments(arguments: Any) -> None:
    """Raises if `EngineArgs` has a refused flag. It runs before vLLM fills in its defaults."""
    fields = {field.name: field for field in dataclasses.fields(arguments)}
    for name, remedy in _ARGUMENTS.unheeded(fields):
        if not _is_neutral(arguments, fields[name]):
            _refuse("--" + name.replace("_", "-"), remedy)
    if arguments.enable_lora and arguments.lora_dtype not in (None, "auto", arguments.dtype):
        _refuse("--lora-dtype", "Drop it: adapters have the dtype of the activations")
    if arguments.device_ids and not (expects_gpu() or host.on_tpu()):
        _refuse("--device-ids on a CPU", "Drop it, or pin the server to cores with taskset")
    if arguments.device_ids and arguments.distributed_executor_backend == "ray":
        _refuse("--device-ids under Ray", "Drop it: Ray chooses the devices")
    if arguments.device_ids and host.on_tpu():
        _refuse("--device-ids on a TPU", "Use device_indexes in the sharding_strategy")


def check_image_arguments(arguments: Any) -> None:
    for field in dataclasses.fields(arguments):
        if field.name in REFUSED_WITH_IMAGES and not _is_neutral(arguments, field):
            _refuse("--" + field.name.replace("_", "-"), "Drop it, or add --language-model-only")


def _is_neutral(arguments: Any, field: dataclasses.Field[Any]) -> bool:
    value = getattr(arguments, field.name)
    factory = field.default_factory
    default: Any = field.default if factory is dataclasses.MISSING else factory()
    if isinstance(value, CompilationConfig) and not value.mode:  # Torch's compiler is off already.
        default.mode = value.mode
    return value is None or bool(value == default)


def _refuse(flag: str, remedy: str) -> NoReturn:
    raise ConfigError(f"maxtext-vllm does not implement {flag}. {remedy}.")


def check_sleep(level: int) -> None:
    if level not in (0, 1, 2):
        _refuse(f"sleep at level {level}", "Nothing has changed. The levels are 0, 1 and 2")
    if level and uses_tpu_inference():
        remedy = f"Nothing has changed. Unset {TPU_WORKER}"
        _refuse("sleep in tpu-inference's worker", remedy)
