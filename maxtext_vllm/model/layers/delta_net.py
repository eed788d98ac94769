"""The gated delta net. Its projections are grouped by key head, and so are sharded by that."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights
from maxtext_vllm.model.architecture import DeltaNetConfig, LayerConfig, Norm
from maxtext_vllm.model.layers.context import ForwardContext, local_heads
from maxtext_vllm.model.layers.linear import Dense, kernels_of, project
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare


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
    def __init__(self, size: int, epsilon: float) -> None:
        self.rms_norm = RMSNorm(size, Norm(epsilon))

    def __call__(self, x: Array, gate: Array) -> Array:
        return self.rms_norm(x.astype(jnp.float32)) * jax.nn.silu(gate.astype(jnp.float32))


class DeltaNet(nnx.Module):
    matrices = kernels_of("in_proj_qkvz", "in_proj_ba"), kernels_of("out_proj")

    def __init__(self, layer: LayerConfig, config: DeltaNetConfig) -> None:
        self.config = config
        embed = (layer.embed_dim,)
        values = config.value_heads * config.value_dim
        self.in_proj_qkvz = Dense(embed, (config.channels + values,), ("embed_attn", "heads"))
        self.in_proj_ba = Dense(embed, (2 * config.value_heads,), ("embed_attn", "heads"))
        self.conv1d = Convolution(config)
        self.A_log = declare((config.value_heads,), ("heads",), float32=True)
        self.dt_bias = declare((config.value_heads,), ("heads",), float32=True)
        self.norm = GatedNorm(config.value_dim, layer.norm.epsilon)
        self.out_proj = Dense((values,), embed, ("heads", "embed_attn"))

    def __call__(
        self, x: Float[Array, "*tokens embed"], cache: KVPages | None, context: ForwardContext
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        config = self.config
        qkvz, ba = project(x, (self.in_proj_qkvz, self.in_proj_ba), context.num_tokens)
        projections = DeltaProjections(qkvz.astype(x.dtype), ba)
        weights = DeltaWeights(
            taps=self.conv1d.local_taps(context),
            log_rates=self.A_log[...],
            step_bias=self.dt_bias[...],
        )
        output, cache = context.recur(config, projections, weights, cache)
        output = self.norm(output, projections.gates(config).reshape(output.shape))
        output = output.astype(x.dtype).reshape(*x.shape[:-1], -1)
        y = self.out_proj(output, context.num_tokens, all_reduce=context.all_reduce_heads)
        return y, cache
