"""Grouped-query attention, and DeepSeek's latent attention."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import Latent, LayerConfig
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.layers.linear import Dense, project
from maxtext_vllm.layers.norm import RMSNorm
from maxtext_vllm.layers.parameters import declare
from maxtext_vllm.layers.rope import rotate
from maxtext_vllm.layers.tokens import Tokens

_QUERY_AXES = ("embed_attn", "q_heads", "kv")
_KV_AXES = ("embed_attn", "kv_heads", "kv_head_dim")
_OUT_AXES = ("heads", "kv", "embed_attn")


class Attention(nnx.Module):
    def __init__(self, layer: LayerConfig) -> None:
        self.config = config = layer.attention
        embed, dim = (layer.embed_dim,), config.head_dim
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
        self, x: Float[Array, "*tokens embed"], tokens: Tokens
    ) -> Float[Array, "*tokens embed"]:
        config = self.config
        q, k, v = project(x, (self.query, self.key, self.value), tokens.live)
        if config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k = rotate(q, tokens.positions, config.rope), rotate(k, tokens.positions, config.rope)
        mixed = tokens.attend(config, q, k, v, self.sinks[...] if config.sinks else None)
        return self.out(mixed, tokens.live)


class LatentAttention(nnx.Module):
    def __init__(self, layer: LayerConfig, latent: Latent) -> None:
        self.config, self.latent = layer.attention, latent
        embed, heads, dim = (layer.embed_dim,), self.config.heads, self.config.head_dim
        self.plain_dim = dim - latent.rope_dim
        if latent.q_rank is None:
            self.query = Dense(embed, (heads, dim), _QUERY_AXES)
        else:
            self.wq_a = Dense(embed, (latent.q_rank,), ("embed_attn", "q_lora_up_proj"))
            self.q_norm = RMSNorm(latent.q_rank, latent.norm)
            self.wq_b = Dense((latent.q_rank,), (heads, dim), ("q_lora", "q_heads", "kv"))
        cached = (latent.kv_rank + latent.rope_dim,)
        self.wkv_a = Dense(embed, cached, ("embed_attn", "kv_lora_up_proj"))
        self.kv_norm = RMSNorm(latent.kv_rank, latent.norm)
        expanded = (heads, self.plain_dim + latent.value_dim)
        self.wkv_b = Dense((latent.kv_rank,), expanded, ("kv_lora", "kv_heads", "kv_head_dim"))
        self.out = Dense((heads, latent.value_dim), embed, _OUT_AXES)

    def __call__(
        self, x: Float[Array, "*tokens embed"], tokens: Tokens
    ) -> Float[Array, "*tokens embed"]:
        config, live = self.config, tokens.live
        if self.latent.q_rank is None:
            q = self.query(x, live)
        else:
            q = self.wq_b(self.q_norm(self.wq_a(x, live)), live)
        q_plain, q_rope = jnp.split(q, [self.plain_dim], axis=-1)
        compressed, k_rope = jnp.split(self.wkv_a(x, live), [self.latent.kv_rank], axis=-1)
        compressed = self.kv_norm(compressed)
        q_rope = rotate(q_rope, tokens.positions, config.rope)
        k_rope = rotate(k_rope[..., None, :], tokens.positions, config.rope)

        if live is None:
            k_plain, v = jnp.split(self.wkv_b(compressed), [self.plain_dim], axis=-1)
            k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rope, q_rope.shape)], axis=-1)
            return self.out(
                tokens.attend(config, jnp.concatenate([q_plain, q_rope], -1), k, v, None)
            )

        # The cache holds only the compressed vector, so the expansion moves to the query's side.
        to_key, to_value = jnp.split(self.wkv_b.kernel[...], [self.plain_dim], axis=-1)
        q = jnp.concatenate([einsum("thd,rhd->thr", q_plain, to_key).astype(x.dtype), q_rope], -1)
        k = jnp.concatenate([compressed[:, None], k_rope], axis=-1)
        mixed = tokens.attend(config, q, k, None, None)
        return self.out(einsum("thr,rhd->thd", mixed, to_value).astype(x.dtype), live)
