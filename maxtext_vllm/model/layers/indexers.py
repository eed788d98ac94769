"""The indexers, which choose each query's keys. Every device has all of their heads.

Only the order of a query's scores matters, so the constant factors of the papers are left out.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.sparse import Kind
from maxtext_vllm.backends.xla.rope import rotate
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.model.architecture import Indexer, Norm, Pooling, Rope
from maxtext_vllm.model.layers.context import ForwardContext, Past
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of, project
from maxtext_vllm.model.layers.norm import LayerNorm, RMSNorm
from maxtext_vllm.model.layers.parameters import declare

type Selection = Int[Array, "*tokens top_k"]

FROM_EMBED = ("embed_attn", None)


def _gated_entries(
    past: Past, kind: Kind, pooling: Pooling, values: Array, gates: Array, position_bias: Array
) -> Array:
    gates = gates + position_bias[past.depths % pooling.stride]
    return past.pooled(kind, pooling, jnp.concatenate([values, gates.astype(values.dtype)], -1))


def _turned_key(key: Float[Array, "*tokens dim"], last: Array, stride: int, rope: Rope) -> Array:
    """Applies RoPE to a token or an entry, which has the position of its first token."""
    return rotate(key[..., None, :], last - (stride - 1), rope)[..., 0, :]


class LightningIndexer(nnx.Module):
    """DeepSeek V3.2's. GLM 5.3 pools its keys."""

    def __init__(self, embed_dim: int, q_rank: int, config: Indexer) -> None:
        self.config = config
        self.wq_b = Dense((q_rank,), (config.heads, config.dim), ("q_lora", None, None))
        self.wk = Dense((embed_dim,), (config.dim,), FROM_EMBED)
        self.k_norm = LayerNorm(config.dim, config.norm)
        self.weights_proj = Dense((embed_dim,), (config.heads,), FROM_EMBED)
        if config.pooling:
            self.gate_proj = Dense((embed_dim,), (config.dim,), FROM_EMBED)
            self.position_bias = declare((config.stride, config.dim), (None, None), float32=True)

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        names = "wq_b", "wk", "gate_proj"
        return tuple(kernels_of(name) for name in names if hasattr(self, name))

    def __call__(
        self, x: Array, low_rank_q: Array, past: Past, context: ForwardContext
    ) -> Selection:
        config, count = self.config, context.num_tokens
        q = rotate(self.wq_b(low_rank_q, count), context.positions, config.rope)
        keys = self.k_norm(self.wk(x, count))
        if config.pooling:
            gates, bias = self.gate_proj(x, count), self.position_bias[...]
            keys = _gated_entries(past, "index inputs", config.pooling, keys, gates, bias)
        keys = _turned_key(keys, context.positions, config.stride, config.rope)
        return past.select(config, IndexQueries(q, self.weights_proj(x, in_float32=True)), keys)


class BlockIndexer(nnx.Module):
    """Qwen 3.8 Flash's, whose keys are means of runs of tokens, and whose heads all weigh alike."""

    matrices = (kernels_of("qk_proj"),)

    def __init__(self, embed_dim: int, config: Indexer) -> None:
        self.config = config
        self.qk_proj = Dense((embed_dim,), (config.heads + 1, config.dim), (*FROM_EMBED, None))
        self.q_norm = RMSNorm(config.dim, config.norm)
        self.k_norm = RMSNorm(config.dim, config.norm)

    def __call__(self, x: Array, past: Past, context: ForwardContext) -> Selection:
        config = self.config
        assert config.pooling
        both = self.qk_proj(x, context.num_tokens)
        q = rotate(self.q_norm(both[..., :-1, :]), context.positions, config.rope)
        keys = self.k_norm(past.pooled("index inputs", config.pooling, both[..., -1, :]))
        keys = _turned_key(keys, context.positions, config.stride, config.rope)
        return past.select(config, IndexQueries(q, jnp.ones(q.shape[:-1], jnp.float32)), keys)


class Compressor(nnx.Module):
    """Makes DeepSeek V4's entries. Where they overlap, an indexer chooses among them."""

    matrices: tuple[Matrices, ...] = (kernels_of("kv_proj", "gate_proj"),)
    indexer: "CompressedIndexer"

    def __init__(self, embed_dim: int, dim: int, pooling: Pooling, norm: Norm, rope: Rope) -> None:
        self.pooling = pooling
        self.rope = rope
        width = pooling.input_width(dim) // 2
        self.kv_proj = Dense((embed_dim,), (width,), FROM_EMBED)
        self.gate_proj = Dense((embed_dim,), (width,), FROM_EMBED)
        self.position_bias = declare((pooling.stride, width), (None, None), float32=True)
        self.kv_norm = RMSNorm(dim, norm)

    def entries(self, kind: Kind, x: Array, past: Past, context: ForwardContext) -> Array:
        values, gates = project(x, (self.kv_proj, self.gate_proj), context.num_tokens)
        bias = self.position_bias[...]
        entries = _gated_entries(past, kind, self.pooling, values.astype(x.dtype), gates, bias)
        return _turned_key(self.kv_norm(entries), context.positions, self.pooling.stride, self.rope)


class CompressedIndexer(Compressor):
    """DeepSeek V4's, which compresses keys of its own."""

    matrices = *Compressor.matrices, kernels_of("q_proj")

    def __init__(self, embed_dim: int, q_rank: int, config: Indexer) -> None:
        assert config.pooling
        super().__init__(embed_dim, config.dim, config.pooling, config.norm, config.rope)
        self.config = config
        self.q_proj = Dense((q_rank,), (config.heads * config.dim,), ("q_lora", None))
        self.weights_proj = Dense((embed_dim,), (config.heads,), FROM_EMBED)

    def __call__(
        self, x: Array, low_rank_q: Array, past: Past, context: ForwardContext
    ) -> Selection:
        config = self.config
        q = self.q_proj(low_rank_q, context.num_tokens).reshape(*x.shape[:-1], config.heads, -1)
        q = rotate(q, context.positions, config.rope)
        queries = IndexQueries(q, self.weights_proj(x, in_float32=True))
        return past.select(config, queries, self.entries("index inputs", x, past, context))
