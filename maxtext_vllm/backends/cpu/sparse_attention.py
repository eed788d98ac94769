"""The indexer's choice of keys, and attention over each query's own list, where the pages lie."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.backends.paged import sequences_of_tokens, token_shape, value_dim
from maxtext_vllm.backends.sparse import Lines, Region
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries, joined_splits
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

# So that one token's keys can go to several threads. It does not depend on the batch, and so
# neither does a token's result.
_SPLIT_KEYS = 1024
_MOST_SPLITS = 4


def top_keys(
    top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
) -> Array:
    result = jax.ShapeDtypeStruct((len(queries.q), top_k), jnp.int32)
    layout = region.first, region.span, region.stride, region.page_size, region.page_lines
    chosen: Array = jax.ffi.ffi_call("maxtext_top_keys", result)(
        *(x.astype(jnp.float32) for x in queries),
        lines,
        region.tables(batch),
        sequences_of_tokens(batch),
        region.counts(batch),
        region=np.array(layout, np.int32),
    )
    return chosen


def sparse_attention(
    config: AttentionConfig, q: Array, lines: Lines, addresses: Array, sinks: Array | None
) -> Array:
    parts, kv_heads, dim = token_shape(config)
    rows = len(q), min(cdiv(addresses.shape[1], _SPLIT_KEYS), _MOST_SPLITS), q.shape[1]
    results = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((*rows, value_dim(config)), rows)]
    outputs, log_totals = jax.ffi.ffi_call("maxtext_sparse_attention", results)(
        q.astype(jnp.float32),
        lines,
        addresses,
        kv_heads=np.int64(kv_heads),
        value_start=np.int64((parts - 1) * kv_heads * dim),
        scale=np.float32(config.query_scale),
    )
    return joined_splits(outputs, log_totals, sinks).astype(q.dtype)
