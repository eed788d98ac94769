"""The engine flags and request fields that are not implemented. None is accepted and ignored."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import msgspec
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from maxtext_vllm.compat.sampling_params import verify_fields
from maxtext_vllm.errors import ConfigError


class _Flag(NamedTuple):
    name: str
    field: str
    accepted: tuple[Any, ...] = (None, False, 0, "", [], {}, set())
    remedy: str = "Drop it"


_AUTO = (None, "auto")
_KERNELS = "Drop it: the kernels are chosen for the device"
FLAGS = [
    _Flag("--runner", "model_config.runner_type", ("generate",), "Only generation is served"),
    _Flag("--convert", "model_config.convert_type", ("none",), "Only generation is served"),
    _Flag("--model-impl", "model_config.model_impl", ("auto", "vllm")),
    _Flag("--model-weights", "model_config.model_weights", remedy="Use a folder or a hub name"),
    _Flag("--model-class-overrides", "model_config.model_class_overrides"),
    _Flag(
        "--quantization",
        "model_config.quantization",
        remedy="Set quantization=int8 in maxtext_config",
    ),
    _Flag("--quantization-config", "model_config.quantization_config"),
    _Flag("--enable-prompt-embeds", "model_config.enable_prompt_embeds", remedy="Send token ids"),
    _Flag("--logits-processors", "model_config.logits_processors", remedy="Use logit_bias"),
    _Flag("--return-sampling-mask", "model_config.return_sampling_mask"),
    _Flag(
        "--enable-trace-replay", "model_config.enable_trace_replay", remedy="Use prompt_logprobs"
    ),
    _Flag("--use-fp64-gumbel", "model_config.use_fp64_gumbel"),
    _Flag("--enable-cumem-allocator", "model_config.enable_cumem_allocator"),
    _Flag("--enable-return-routed-experts", "aux_output_config.enable_return_routed_experts"),
    _Flag(
        "--load-format",
        "load_config.load_format",
        ("auto", "hf", "safetensors", "dummy"),
        "Use auto or dummy",
    ),
    _Flag("--safetensors-load-strategy", "load_config.safetensors_load_strategy", (None, "lazy")),
    _Flag("--model-loader-extra-config", "load_config.model_loader_extra_config"),
    _Flag(
        "--kv-cache-dtype",
        "cache_config.cache_dtype",
        _AUTO,
        "Set quantize_kvcache in maxtext_config",
    ),
    _Flag("--kv-cache-dtype-skip-layers", "cache_config.kv_cache_dtype_skip_layers"),
    _Flag("--kv-sharing-fast-prefill", "cache_config.kv_sharing_fast_prefill"),
    _Flag("--kv-offloading-size", "cache_config.kv_offloading_size"),
    _Flag("--prefix-match-unit", "cache_config.prefix_match_unit", remedy="Use --block-size"),
    _Flag("--cpu-offload-gb", "offload_config.uva.cpu_offload_gb"),
    _Flag("--offload-group-size", "offload_config.prefetch.offload_group_size"),
    _Flag("--pipeline-parallel-size", "parallel_config.pipeline_parallel_size", (1,)),
    _Flag("--prefill-context-parallel-size", "parallel_config.prefill_context_parallel_size", (1,)),
    _Flag("--decode-context-parallel-size", "parallel_config.decode_context_parallel_size", (1,)),
    _Flag("--nnodes", "parallel_config.nnodes", (1,), "Use --data-parallel-size-local"),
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
    _Flag("--compilation-config", "compilation_config.compile_sizes"),
    _Flag("--enable-layerwise-nvtx-tracing", "observability_config.enable_layerwise_nvtx_tracing"),
    _Flag("--profiler-config", "profiler_config.profiler", remedy="Use py-spy or jax.profiler"),
    _Flag("--enable-lora", "lora_config", remedy="Merge the adapter into the weights"),
    _Flag("--speculative-config", "speculative_config"),
    _Flag("--watermark-config", "watermark_config"),
    _Flag("--diffusion-config", "diffusion_config"),
    _Flag("--kv-transfer-config", "kv_transfer_config"),
    _Flag("--ec-transfer-config", "ec_transfer_config"),
    _Flag("--weight-transfer-config", "weight_transfer_config"),
    _Flag("VLLM_USE_V2_MODEL_RUNNER", "use_v2_model_runner", remedy="Unset it"),
]


def check_flags(vllm_config: VllmConfig) -> None:
    for flag in FLAGS:
        value = operator.attrgetter(flag.field)(vllm_config)
        if value not in flag.accepted:
            shown = f" {value}" if type(value) in (str, int, float) else ""
            raise ConfigError(f"maxtext-vllm does not implement {flag.name}{shown}. {flag.remedy}.")


def check_request(prompt: Mapping[str, Any], params: SamplingParams) -> None:
    """Runs in the front end, where an error is one request's HTTP 400."""
    verify_fields(params)
    if not all(0 <= token < 2**31 for token in prompt.get("prompt_token_ids") or ()):
        refuse("prompt", "holds a token id outside the vocabulary")
    if params.seed is not None and params.seed < -1 < params.seed + params.n:
        refuse("seed", "would count up to -1, which means none, for one of n. Use 0 or more")
    for name in "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties":
        if getattr(params.structured_outputs, name, None):
            refuse(name, "has no effect in a request. See --structured-outputs-config")
    if params.thinking_token_budget is not None:
        refuse("thinking_token_budget", "is not implemented. Limit the answer with max_tokens")
    if params.extra_args:
        refuse("extra_args", "(vllm_xargs, kv_transfer_params) has no effect here. Leave it out")
    if params.watermarking:
        refuse("watermarking", "is not implemented. Leave it out")
    if params.routed_experts_prompt_start:
        refuse("routed_experts_prompt_start", "is not implemented. Leave it out")
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        refuse(
            "skip_reading_prefix_cache", "must be true with prompt_logprobs: a hit has no logits"
        )
    if not 1e-6 <= params.repetition_penalty <= 1e6:
        refuse("repetition_penalty", "would overflow the logits. Keep it from 1e-6 to 1e6")
    if any(math.isnan(bias) or bias > 1e30 for bias in (params.logit_bias or {}).values()):
        refuse("logit_bias", "holds a NaN or an overflowing value. Keep each from -100 to 100")
    for name in params.__struct_fields__:
        value = getattr(params, name)
        if name == "seed" and value is not None:
            value = [value, value + params.n]
        try:  # As vLLM will, to send it to the engine's process.
            msgspec.msgpack.encode(value)
        except (OverflowError, UnicodeError):
            refuse(name, "holds a number over 64 bits, or half of a surrogate pair. Correct it")


def refuse(name: str, reason: str) -> NoReturn:
    raise VLLMValidationError(f"{name} {reason}.", parameter=name)
