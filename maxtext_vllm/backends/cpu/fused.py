"""The kernels that do several of a layer's small steps at once, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla import rope
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.model.architecture import AttentionConfig, Norm
from maxtext_vllm.model.batch import ForwardBatch


def _constants(norm: Norm) -> dict[str, np.float32]:
    return {"epsilon": np.float32(norm.epsilon), "offset": np.float32(norm.offset)}


def add_and_norm(norm: Norm, x: Array, update: Array, scale: Array) -> tuple[Array, Array]:
    call = jax.ffi.ffi_call("maxtext_add_and_norm", [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2)
    total, normed = call(x, update, scale.astype(jnp.float32), **_constants(norm))
    return total, normed


def can_position(config: AttentionConfig, heads: Heads, cache: KVPages) -> bool:
    rare = config.unit_qk or config.unit_values or config.temperature or heads.k is None
    return not rare and heads.q.dtype == cache.keys.dtype == jnp.float32


def position_and_write(
    config: AttentionConfig, norm: Norm, heads: Heads, cache: KVPages, batch: ForwardBatch
) -> tuple[Array, KVPages]:
    queries = jax.ShapeDtypeStruct((len(heads.q), config.heads, config.head_dim), jnp.float32)
    pages = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in cache[:2]]
    call = jax.ffi.ffi_call("maxtext_heads", [queries, *pages], input_output_aliases={9: 1, 10: 2})
    q, keys, values = call(
        *(jnp.zeros(0) if array is None else array.astype(jnp.float32) for array in heads),
        rope.frequencies(config.rope, int(config.head_dim * config.rope.fraction)),
        batch.query_start_loc,
        batch.seq_lens,
        batch.block_tables,
        *cache[:2],
        amplitude=np.float32(rope.amplitude(config.rope)),
        interleaved=config.rope.interleaved,
        **_constants(norm),
    )
    return q, KVPages(keys, values)
