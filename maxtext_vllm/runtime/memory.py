"""How many bytes the KV pool gets."""

from maxtext_vllm import host
from maxtext_vllm.architecture import MoeConfig
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.step import Runtime

_GIB = 2**30


def pool_bytes(runtime: Runtime, exactly: int | None = None, share: float | None = None) -> int:
    """On each device. `share` is the part of its memory for weights, pool and activations."""
    stats = runtime.layout.mesh.local_devices[0].memory_stats() or {}
    if "bytes_limit" in stats:
        total, free = stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"]
    else:  # Virtual CPU devices share the host's memory.
        total, free = (size // len(runtime.layout.mesh.local_devices) for size in host.memory())
    if exactly is not None:
        if exactly > free:
            raise ConfigError(
                f"A KV pool of {exactly / _GIB:.1f} GiB was asked for, and {free / _GIB:.1f} GiB "
                "is free. Lower --kv-cache-memory-bytes (in MaxEngine, pagedattn_num_pages)."
            )
        return exactly

    limits, working = runtime.limits, _working_bytes(runtime)
    one_sequence = -(-limits.max_length // limits.page_size) * runtime.page_bytes
    spare = runtime.page_bytes  # vLLM keeps one page back.
    if share is None and runtime.layout.on_cpu:
        wanted = max(one_sequence, min(limits.max_sequences * one_sequence, 4 * _GIB, total // 8))
        return int(min(wanted + spare, free // 2))
    size = min(int(total * (share or 0.9)) - runtime.weight_bytes, free) - working
    if size < 2 * runtime.page_bytes:
        raise ConfigError(
            f"{share or 0.9} of {total / _GIB:.1f} GiB leaves no room for a KV pool beside "
            f"{runtime.weight_bytes / _GIB:.1f} GiB of weights ({free / _GIB:.1f} GiB is free). "
            "Raise --gpu-memory-utilization, or use a 16-bit dtype or more devices."
        )
    return int(size)


def _working_bytes(runtime: Runtime) -> int:
    """A generous bound on one layer's activations, and on the sampler's copies of the logits."""
    widths = []
    for layer in set(runtime.config.layers):
        mlp = layer.mlp
        width = (
            mlp.chosen * (mlp.expert.width + layer.embed_dim)
            if isinstance(mlp, MoeConfig)
            else mlp.width
        )
        widths.append(width + layer.embed_dim + layer.attention.heads * layer.attention.head_dim)
    activations = 4 * runtime.token_buckets.largest * max(widths)
    return 4 * (activations + 8 * runtime.row_buckets.largest * runtime.config.vocab.size)
