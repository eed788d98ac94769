"""How many bytes the KV cache gets, and what still fits beside it."""

import math

import jax
import numpy as np

from maxtext_vllm.backends.xla import sparse_attention
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.lora.slots import LoraLimits, LoraSlots
from maxtext_vllm.model.architecture import LayerConfig, MoeConfig
from maxtext_vllm.quant.coded import bits_of
from maxtext_vllm.quant.scaled import ScaledMatrix
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.source import device_memory, free_memory
from maxtext_vllm.utils import host
from maxtext_vllm.utils.placement import from_every_host

_GIB = 2**30
DEFAULT_SHARE = 0.9


def kv_cache_bytes(
    runner: ModelRunner,
    exactly: int | None = None,
    share: float | None = None,
    draft: ModelRunner | None = None,
) -> int:
    """Returns the KV cache's size in bytes on each device.

    `share` is the part of JAX's memory for weights, cache and activations. A `draft` model has a
    page for each of the runner's.
    """
    if (memory := _memory(runner)) is None:
        if exactly is None:
            raise ConfigError(
                "The devices do not report their memory, so the KV cache cannot be sized. Give "
                "--kv-cache-memory-bytes (in MaxEngine, pagedattn_num_pages)."
            )
        return exactly
    if runner.plan.mesh.is_multi_process:  # Every host must come to the same size.
        memory = from_every_host(runner.plan.mesh, np.array(memory)).min(axis=0).tolist()
    total, free = memory
    if exactly is not None:
        if exactly > free:
            raise ConfigError(
                f"A KV cache of {exactly / _GIB:.1f} GiB was asked for, and {free / _GIB:.1f} GiB "
                "is free. Lower --kv-cache-memory-bytes (in MaxEngine, pagedattn_num_pages)."
            )
        return exactly

    runners = [runner, draft] if draft else [runner]
    page_bytes = sum(each.kv_cache.page_bytes for each in runners)
    if share is None and runner.plan.on_cpu:
        in_flight = 2 * runner.limits.max_tokens
        pages = runner.kv_cache.layout.pages_held(runner.limits.max_length, in_flight)
        one_sequence = pages * page_bytes
        every_sequence = runner.limits.max_sequences * one_sequence
        wanted = max(one_sequence, min(every_sequence, 4 * _GIB, total // 8))
        return int(min(wanted + page_bytes, free // 2))  # vLLM keeps one page back.
    share = share or DEFAULT_SHARE
    weight_bytes = sum(each.weights.nbytes for each in runners)
    weight_bytes += runner.lora.nbytes if runner.lora else 0
    weight_bytes += runner.tower.weights.nbytes if runner.tower else 0
    size = min(int(total * share) - weight_bytes, free) - sum(map(working_bytes, runners))
    if size < 2 * page_bytes:
        raise ConfigError(
            f"{share:.2g} of {total / _GIB:.1f} GiB leaves no room for a KV cache beside "
            f"{weight_bytes / _GIB:.1f} GiB of weights ({free / _GIB:.1f} GiB is free). "
            "Raise --gpu-memory-utilization, or use a 16-bit dtype or more devices."
        )
    return int(size)


def require_lora_room(runner: ModelRunner, limits: LoraLimits | None) -> None:
    """Raises unless LoRA slots of these limits fit in place of the runner's."""
    if not limits or limits == runner.limits.lora:
        return
    needed = LoraSlots(runner.preparer, limits).nbytes
    room = free_memory(runner.plan.mesh.local_devices) + (runner.lora.nbytes if runner.lora else 0)
    if needed > room:
        raise ConfigError(
            f"The LoRA needs {needed / _GIB:,.2f} GiB on each device, where there is room for "
            f"{room / _GIB:,.2f} GiB. Start the engine with a smaller KV cache, by "
            "--gpu-memory-utilization or --kv-cache-memory-bytes."
        )


def _memory(runner: ModelRunner) -> tuple[int, int] | None:
    """Returns the bytes that JAX may use on a device, and those of them that are free."""
    devices = runner.plan.mesh.local_devices
    stats = device_memory(devices[0])
    if "bytes_limit" in stats:
        return stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"]
    if devices[0].platform != "cpu":
        return None
    total, free = host.memory()  # Virtual CPU devices share it.
    return total // len(devices), free // len(devices)


def working_bytes(runner: ModelRunner) -> int:
    """Returns a bound on the bytes of a step's temporaries.

    Those of one step may be held while the next is started.
    """
    layers = map(runner.plan.local, set(runner.config.layers))
    width = max(activation_count(layer, runner.plan.attention_groups) for layer in layers)
    width += 3 * math.prod(runner.config.vocab.layer_inputs or (0,))
    itemsize = 4 if runner.preparer.method.quantized else runner.backend.product_bytes(runner.dtype)
    forward = runner.token_buckets.largest * width * itemsize
    logits = 4 * runner.row_buckets.largest * runner.config.vocab.size
    if any(layer.sparse_attention for layer in runner.config.layers):
        forward += sparse_attention.WORKING_BYTES
    return forward + 5 * logits + _decoding_bytes(runner) + _media_bytes(runner)


def _media_bytes(runner: ModelRunner) -> int:
    """Returns the bytes of the encoder cache, and of the tower's largest pass."""
    if runner.encoder_cache is None:
        return 0
    patches = 0
    if tower := runner.tower:
        layer = tower.plan.local(tower.config.layer)
        kept = len(tower.config.deepstack_layers) * layer.embed_dim
        patches = tower.buckets.largest * (activation_count(layer) + kept)
    return runner.encoder_cache.nbytes + patches * runner.backend.product_bytes(runner.dtype)


def _decoding_bytes(runner: ModelRunner) -> int:
    """Returns the bytes that XLA needs to decode the largest quantized matrix.

    It decodes one matrix, or one expert's, at a time: to float32, then to the activations' dtype.
    """
    if not runner.backend.decodes_matrices:
        return 0
    weights = runner.weights.by_name()
    sizes = [0]
    for leaf in jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, ScaledMatrix)):
        if isinstance(leaf, ScaledMatrix):
            *_, rows, width = leaf.codes.sharding.shard_shape(leaf.codes.shape)
            sizes.append(rows * width * 8 // bits_of(leaf.code))
    return max(sizes) * (4 + runner.dtype.itemsize)


def activation_count(layer: LayerConfig, attention_groups: int = 1) -> int:
    """Returns how many numbers a token's activations take in a layer, if none were freed."""
    mlp = layer.mlp
    if isinstance(mlp, MoeConfig):
        hidden = mlp.top_k * (3 * mlp.expert.width + 2 * layer.embed_dim)
        hidden += 3 * mlp.shared.width if mlp.shared else 0
    else:
        hidden = 3 * mlp.width
    return 4 * layer.attention.activation_width * attention_groups + hidden + 6 * layer.hidden_width
