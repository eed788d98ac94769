"""The gated delta net, and Kimi's delta attention. Both are sharded by key head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights
from maxtext_vllm.model.architecture import DeltaNetConfig, LayerConfig, Norm
from maxtext_vllm.model.layers.context import ForwardContext, local_heads
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of, project
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

_TO_HEADS = "embed_attn", "heads"


class Convolution(nnx.Module):
    def __init__(self, config: DeltaNetConfig) -> None:
        self.config = config
        self.kernel = declare((config.conv_width, 1, config.channels), (None, None, None))

    def local_taps(self, context: ForwardContext) -> Float[Array, "width channels"]:
        """Returns the convolution's weights for this device's channels.

        The channels are not grouped by key head, so every device holds the whole kernel.
        """
        config = self.config
        if context.head_shard[1] == 1:
            return self.kernel[:, 0]
        heads = config.key_heads * context.head_shard[1]
        keys = heads * config.key_dim
        parts = jnp.split(self.kernel[...], [keys, 2 * keys], axis=-1)
        by_head = (part.reshape(config.conv_width, heads, -1) for part in parts)
        local = (local_heads(context, part, config.key_heads) for part in by_head)
        return jnp.concatenate([part.reshape(config.conv_width, -1) for part in local], axis=-1)


class GatedNorm(nnx.Module):
    def __init__(self, config: DeltaNetConfig, epsilon: float) -> None:
        self.gate = config.gate
        self.rms_norm = RMSNorm(config.value_dim, Norm(epsilon))

    def __call__(self, x: Array, gate: Array) -> Array:
        activate = jax.nn.silu if self.gate == "silu" else jax.nn.sigmoid
        return self.rms_norm(x.astype(jnp.float32)) * activate(gate.astype(jnp.float32))


class DeltaNet(nnx.Module):
    matrices: tuple[Matrices, ...] = (
        kernels_of("in_proj_qkvz", "in_proj_ba"),
        kernels_of("out_proj"),
    )

    def __init__(self, layer: LayerConfig, config: DeltaNetConfig) -> None:
        self.config = config
        embed = (layer.embed_dim,)
        values = config.value_heads * config.value_dim
        self._declare_inputs(embed)
        self.A_log = declare((config.value_heads,), ("heads",), float32=True)
        self.dt_bias = declare((config.value_heads * config.decays,), ("heads",), float32=True)
        self.norm = GatedNorm(config, layer.norm.epsilon)
        self.out_proj = Dense((values,), embed, ("heads", "embed_attn"))

    def _declare_inputs(self, embed: tuple[int]) -> None:
        config = self.config
        values = config.value_heads * config.value_dim
        self.in_proj_qkvz = Dense(embed, (config.channels + values,), _TO_HEADS)
        self.in_proj_ba = Dense(embed, (2 * config.value_heads,), _TO_HEADS)
        self.conv1d = Convolution(config)

    def _project(self, x: Array, context: ForwardContext) -> DeltaProjections:
        qkvz, ba = project(x, (self.in_proj_qkvz, self.in_proj_ba), context.num_tokens)
        return DeltaProjections(qkvz.astype(x.dtype), ba)

    def _taps(self, context: ForwardContext) -> Array:
        return self.conv1d.local_taps(context)

    def __call__(
        self, x: Float[Array, "*tokens embed"], cache: KVPages | None, context: ForwardContext
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        config = self.config
        projections = self._project(x, context)
        weights = DeltaWeights(self._taps(context), self.A_log[...], self.dt_bias[...])
        output, cache = context.recur(config, projections, weights, cache)
        output = self.norm(output, projections.gates(config).reshape(output.shape))
        output = output.astype(x.dtype).reshape(*x.shape[:-1], -1)
        y = self.out_proj(output, context.num_tokens, all_reduce=context.all_reduce_heads)
        return y, cache


class KimiDeltaAttention(DeltaNet):
    """The decays (`f`) and the output's gates (`g`) each pass through the width of one head."""

    matrices = (
        kernels_of("query", "key", "value", "b_proj"),
        kernels_of("f_a_proj", "g_a_proj"),
        *map(kernels_of, ("f_b_proj", "g_b_proj", "out_proj")),
    )

    def _declare_inputs(self, embed: tuple[int]) -> None:
        config = self.config
        assert config.group == 1 and config.key_dim == config.value_dim
        head, heads = (config.key_dim,), (config.key_heads * config.key_dim,)
        self.query, self.key, self.value = (Dense(embed, heads, _TO_HEADS) for _ in range(3))
        self.query_taps, self.key_taps, self.value_taps = (
            declare((config.conv_width, 1, *heads), (None, None, "heads")) for _ in range(3)
        )
        self.b_proj = Dense(embed, (config.key_heads,), _TO_HEADS)
        self.f_a_proj, self.g_a_proj = (Dense(embed, head, ("embed_attn", None)) for _ in range(2))
        self.f_b_proj, self.g_b_proj = (Dense(head, heads, (None, "heads")) for _ in range(2))

    def _project(self, x: Array, context: ForwardContext) -> DeltaProjections:
        def by_head(*parts: Array) -> Array:
            heads = [part.reshape(*x.shape[:-1], self.config.key_heads, -1) for part in parts]
            return jnp.concatenate(heads, axis=-1).reshape(*x.shape[:-1], -1)

        count = context.num_tokens
        *qkv, b = project(x, (self.query, self.key, self.value, self.b_proj), count)
        f, g = (y.astype(x.dtype) for y in project(x, (self.f_a_proj, self.g_a_proj), count))
        qkvz = by_head(*qkv, self.g_b_proj(g, count)).astype(x.dtype)
        return DeltaProjections(qkvz, by_head(b, self.f_b_proj(f, count)))

    def _taps(self, context: ForwardContext) -> Array:
        parts = self.query_taps, self.key_taps, self.value_taps
        return jnp.concatenate([part[:, 0] for part in parts], axis=1)
