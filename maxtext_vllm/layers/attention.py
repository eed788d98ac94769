"""Grouped-query attention, and DeepSeek's latent attention."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import Latent, LayerConfig
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.layers.context import ForwardContext
from maxtext_vllm.layers.linear import Dense, Matrices, kernels_of, project
from maxtext_vllm.layers.norm import RMSNorm
from maxtext_vllm.layers.parameters import declare
from maxtext_vllm.layers.rope import rotate

_QUERY_AXES = ("embed_attn", "q_heads", "kv")
_KV_AXES = ("embed_attn", "kv_heads", "kv_head_dim")
_OUT_AXES = ("heads", "kv", "embed_attn")
_OUT = kernels_of("out", input_axes=2)


class Attention(nnx.Module):
    matrices = kernels_of("query", "key", "value"), _OUT

    def __init__(self, layer: LayerConfig) -> None:
        self.config = config = layer.attention
        embed = (layer.embed_dim,)
        dim = config.head_dim
        self.query = Dense(embed, (config.heads, dim), _QUERY_AXES, bias=config.qkv_bias)
        self.key = Dense(embed, (config.kv_heads, dim), _KV_AXES, bias=config.qkv_bias)
        self.value = Dense(embed, (config.kv_heads, dim), _KV_AXES, bias=config.qkv_bias)
        self.out = Dense((config.heads, dim), embed, _OUT_AXES, bias=config.out_bias)
        if config.qk_norm:
            self.query_norm = RMSNorm(dim, layer.norm)
            self.key_norm = RMSNorm(dim, layer.norm)
        if config.sinks:
            self.sinks = declare((config.heads,), ("q_heads",))

    def __call__(
        self, x: Float[Array, "*tokens embed"], cache: KVPages | None, context: ForwardContext
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        config = self.config
        projected = project(x, (self.query, self.key, self.value), context.num_tokens)
        q, k, v = (y.astype(x.dtype) for y in projected)
        if config.qk_norm:
            q = self.query_norm(q)
            k = self.key_norm(k)
        q = rotate(q, context.positions, config.rope)
        k = rotate(k, context.positions, config.rope)
        sinks = self.sinks[...] if config.sinks else None
        output, cache = context.attend(config, q, k, v, sinks, cache)
        return self.out(output, context.num_tokens, all_reduce=context.all_reduce_heads), cache


class LatentAttention(nnx.Module):
    def __init__(self, layer: LayerConfig, latent: Latent) -> None:
        self.config = layer.attention
        self.latent = latent
        embed = (layer.embed_dim,)
        heads = self.config.heads
        dim = self.config.head_dim
        self.nope_dim = dim - latent.rope_dim
        if latent.q_rank is None:
            self.query = Dense(embed, (heads, dim), _QUERY_AXES)
        else:
            self.wq_a = Dense(embed, (latent.q_rank,), ("embed_attn", "q_lora_up_proj"))
            self.q_norm = RMSNorm(latent.q_rank, latent.norm)
            self.wq_b = Dense((latent.q_rank,), (heads, dim), ("q_lora", "q_heads", "kv"))
        cached = (latent.kv_rank + latent.rope_dim,)
        self.wkv_a = Dense(embed, cached, ("embed_attn", "kv_lora_up_proj"))
        self.kv_norm = RMSNorm(latent.kv_rank, latent.norm)
        expanded = (heads, self.nope_dim + latent.value_dim)
        self.wkv_b = Dense((latent.kv_rank,), expanded, ("kv_lora", "kv_heads", "kv_head_dim"))
        self.out = Dense((heads, latent.value_dim), embed, _OUT_AXES)

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        """`wkv_b` is used in two halves. `query` and `wkv_a` are not sharded alike."""
        if self.latent.q_rank is None:
            return kernels_of("query"), kernels_of("wkv_a"), _OUT
        return kernels_of("wq_a", "wkv_a"), kernels_of("wq_b"), _OUT

    def __call__(
        self, x: Float[Array, "*tokens embed"], cache: KVPages | None, context: ForwardContext
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        config = self.config
        q, kv = self._project(x, context.num_tokens)
        q_nope, q_rope = jnp.split(q, [self.nope_dim], axis=-1)
        compressed, k_rope = jnp.split(kv, [self.latent.kv_rank], axis=-1)
        compressed = self.kv_norm(compressed)
        q_rope = rotate(q_rope, context.positions, config.rope)
        k_rope = rotate(k_rope[..., None, :], context.positions, config.rope)

        if cache is None:
            k_nope, v = jnp.split(self.wkv_b(compressed), [self.nope_dim], axis=-1)
            q = jnp.concatenate([q_nope, q_rope], axis=-1)
            k = jnp.concatenate([k_nope, jnp.broadcast_to(k_rope, q_rope.shape)], axis=-1)
            output, cache = context.attend(config, q, k, v, None, cache)
        else:  # The cache holds only the compressed vector, so its expansion moves to the queries.
            to_key, to_value = jnp.split(self.wkv_b.kernel[...], [self.nope_dim], axis=-1)
            absorbed = einsum("thd,rhd->thr", q_nope, to_key).astype(x.dtype)
            q = jnp.concatenate([absorbed, q_rope], axis=-1)
            k = jnp.concatenate([compressed[:, None], k_rope], axis=-1)
            output, cache = context.attend(config, q, k, None, None, cache)
            output = einsum("thr,rhd->thd", output, to_value).astype(x.dtype)
        return self.out(output, context.num_tokens, all_reduce=context.all_reduce_heads), cache

    def _project(self, x: Array, num_tokens: Array | None) -> tuple[Array, Array]:
        if self.latent.q_rank is None:
            return self.query(x, num_tokens), self.wkv_a(x, num_tokens)
        q, kv = (y.astype(x.dtype) for y in project(x, (self.wq_a, self.wkv_a), num_tokens))
        return self.wq_b(self.q_norm(q), num_tokens), kv
