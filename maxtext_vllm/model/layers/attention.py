"""Grouped-query attention, and DeepSeek's latent attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.backends.xla.rope import rotate
from maxtext_vllm.model.architecture import AttentionConfig, Latent, LayerConfig
from maxtext_vllm.model.layers.context import ForwardContext, local_heads
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of, project
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

_QUERY_AXES = ("embed_attn", "q_heads", "kv")
_KV_AXES = ("embed_attn", "kv_heads", "kv_head_dim")
_OUT_AXES = ("heads", "kv", "embed_attn")
_OUT = kernels_of("out", input_axes=2)


class Attention(nnx.Module):
    def __init__(self, layer: LayerConfig, config: AttentionConfig) -> None:
        self.config = config
        self.norm_config = layer.norm
        embed = (layer.embed_dim,)
        joined = layer.draft_head and layer.draft_head.kind == "eagle3"
        inputs = (2 * layer.embed_dim,) if joined else embed
        dim = config.head_dim
        query_dim = 2 * dim if config.output_gate else dim
        self.query = Dense(inputs, (config.heads, query_dim), _QUERY_AXES, bias=config.qkv_bias)
        for name in self._projections[1:]:
            kv = Dense(inputs, (config.kv_heads, dim), _KV_AXES, bias=config.qkv_bias)
            setattr(self, name, kv)
        outputs = (layer.narrow_width or layer.embed_dim,)
        if layer.names.nests_attention:
            flat = (config.heads * dim,)
            self.out = Dense(flat, outputs, ("heads", "embed_attn"), bias=config.out_bias)
        else:
            self.out = Dense((config.heads, dim), outputs, _OUT_AXES, bias=config.out_bias)
        if config.qk_norm:
            spans = config.norm_spans_heads
            self.query_norm = RMSNorm(config.heads * dim if spans else dim, layer.norm)
            if config.shared_kv != "borrows":
                self.key_norm = RMSNorm(config.kv_heads * dim if spans else dim, layer.norm)
        if config.sinks:
            self.sinks = declare((config.heads,), ("q_heads",))

    @property
    def _projections(self) -> tuple[str, ...]:
        if self.config.shared_kv == "borrows":
            return ("query",)
        return ("query", "key") if self.config.values_from_keys else ("query", "key", "value")

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        return kernels_of(*self._projections), kernels_of("out", input_axes=len(self.out.inputs))

    def __call__(
        self, x: Float[Array, "*tokens embed"], cache: KVPages | None, context: ForwardContext
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        config = self.config
        q, *kv = self._project(x, context)
        heads = self._heads(q, kv, context)
        sinks = self.sinks[...] if config.sinks else None
        heads, cache = context.position(config, self.norm_config, heads, cache)
        output, cache = context.attend(config, heads.q, heads.k, heads.v, sinks, cache)
        return self._output(output, q, context), cache

    def _project(self, x: Array, context: ForwardContext) -> list[Array]:
        layers = [getattr(self, name) for name in self._projections]
        return [y.astype(x.dtype) for y in project(x, layers, context.num_tokens)]

    def _output(self, attended: Array, q: Array, context: ForwardContext) -> Array:
        if self.config.output_gate:
            attended = sigmoid_gated(attended, q[..., self.config.head_dim :])
        attended = attended.reshape(*q.shape[:-2], *self.out.inputs)
        return self.out(attended, context.num_tokens, all_reduce=context.all_reduce_heads)

    def _heads(self, q: Array, kv: list[Array], context: ForwardContext) -> Heads:
        """Applies a norm that spans heads, and so devices. Any other is left for the context."""
        config = self.config
        k, v = (kv[0], kv[-1]) if kv else (None, None)
        if config.norm_spans_heads:
            q = _norm_over_heads(q[..., : config.head_dim], self.query_norm, context)
            return Heads(q, k if k is None else _norm_over_heads(k, self.key_norm, context), v)
        if not config.qk_norm:
            return Heads(q, k, v)
        return Heads(q, k, v, self.query_norm.scale[...], self.key_norm.scale[...] if kv else None)


def sigmoid_gated(x: Array, gate: Array) -> Array:
    return (x * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(gate.dtype)


def _norm_over_heads(
    x: Float[Array, "*tokens heads dim"], norm: RMSNorm, context: ForwardContext
) -> Float[Array, "*tokens heads dim"]:
    wide = x.astype(jnp.float32)
    squares = context.mean_over_head_shards(jnp.mean(wide * wide, axis=(-2, -1), keepdims=True))
    gains = local_heads(context, norm.gains.reshape(-1, x.shape[-1]), x.shape[-2])
    return (wide * jax.lax.rsqrt(squares + norm.config.epsilon) * gains).astype(x.dtype)


class LatentAttention(nnx.Module):
    def __init__(self, layer: LayerConfig, config: AttentionConfig, latent: Latent) -> None:
        self.config = config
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
        """Returns the matrices to serve, in the groups that are fused.

        `wkv_b` is left out, since it is used in two halves. `query` and `wkv_a` stay apart, since
        they are not sharded alike.
        """
        if self.latent.q_rank is None:
            return kernels_of("query"), kernels_of("wkv_a"), _OUT
        return kernels_of("wq_a", "wkv_a"), kernels_of("wq_b"), _OUT

    def __call__(
        self, x: Float[Array, "*tokens embed"], cache: KVPages | None, context: ForwardContext
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        heads, _ = self._heads(x, context)
        output, cache = context.attend_latent(self.config, heads, self.wkv_b, cache)
        return self.out(output, context.num_tokens, all_reduce=context.all_reduce_heads), cache

    def _heads(self, x: Array, context: ForwardContext) -> tuple[LatentHeads, Array]:
        """Also returns what the queries were projected from."""
        config = self.config
        source, q, kv = self._project(x, context.num_tokens)
        q_nope, q_rope = jnp.split(q, [self.nope_dim], axis=-1)
        compressed, k_rope = jnp.split(kv, [self.latent.kv_rank], axis=-1)
        compressed = self.kv_norm(compressed)
        q_rope = rotate(q_rope, context.positions, config.rope)
        k_rope = rotate(k_rope[..., None, :], context.positions, config.rope)
        key = jnp.concatenate([compressed[..., None, :], k_rope], axis=-1)
        return LatentHeads(q_nope, q_rope, key), source

    def _project(self, x: Array, num_tokens: Array | None) -> tuple[Array, Array, Array]:
        if self.latent.q_rank is None:
            return x, self.query(x, num_tokens), self.wkv_a(x, num_tokens)
        q, kv = (y.astype(x.dtype) for y in project(x, (self.wq_a, self.wkv_a), num_tokens))
        source = self.q_norm(q)
        return source, self.wq_b(source, num_tokens), kv
