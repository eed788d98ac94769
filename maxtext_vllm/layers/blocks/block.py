"""One of MaxText's decoder layers, and the loop over them."""

from collections.abc import Callable, Sequence

from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import DeltaNetConfig, LayerConfig, MlpConfig
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.layers.attention import Attention, LatentAttention
from maxtext_vllm.layers.context import ForwardContext
from maxtext_vllm.layers.delta_net import DeltaNet
from maxtext_vllm.layers.mlp import Mlp
from maxtext_vllm.layers.moe import Moe
from maxtext_vllm.layers.norm import RMSNorm
from maxtext_vllm.layers.shared_experts import MoeWithGatedShared, MoeWithShared, NormedMoe


class Block(nnx.Module):
    """Holds the parts of one layer, or of two for Gemma 2, under MaxText's names."""

    def __init__(self, *layers: LayerConfig) -> None:
        for layer in layers:
            names = layer.names
            setattr(self, names.attention, _mixer(layer))
            setattr(self, names.mlp, _mlp(layer))
            inputs = names.attention_norm, names.mlp_norm
            for name in filter(None, (*inputs, names.attention_output_norm, names.mlp_output_norm)):
                setattr(self, name, RMSNorm(layer.embed_dim, layer.norm))

    def __call__(
        self,
        layer: LayerConfig,
        x: Float[Array, "*tokens embed"],
        cache: KVPages | None,
        context: ForwardContext,
    ) -> tuple[Float[Array, "*tokens embed"], KVPages | None]:
        names = layer.names
        x, mixer_input = self._enter(layer, x, context)
        mixed, cache = getattr(self, names.attention)(mixer_input, cache, context)
        x += self._norm(names.attention_output_norm, mixed)
        x += self._norm(names.mlp_output_norm, self._feed_forward(layer, x, context))
        return self._leave(layer, x, context), cache

    def _norm(self, name: str | None, x: Array) -> Array:
        return getattr(self, name)(x) if name else x

    def _enter(self, layer: LayerConfig, x: Array, context: ForwardContext) -> tuple[Array, Array]:
        """Returns the residual stream, and the mixer's input."""
        return x, self._norm(layer.names.attention_norm, x)

    def _feed_forward(self, layer: LayerConfig, x: Array, context: ForwardContext) -> Array:
        return getattr(self, layer.names.mlp)(self._norm(layer.names.mlp_norm, x), context)

    def _leave(self, layer: LayerConfig, x: Array, context: ForwardContext) -> Array:
        """Returns the layer's output, given the residual stream."""
        return x


class Nested(nnx.Module):
    def __init__(self, attention: Attention) -> None:
        self.attention = attention

    def __call__(
        self, x: Array, cache: KVPages | None, context: ForwardContext
    ) -> tuple[Array, KVPages | None]:
        return self.attention(x, cache, context)


def apply_layers[Cache, Batch](
    layers: Sequence[Callable[[Array, Cache, Batch], tuple[Array, Cache]]],
    x: Array,
    caches: Sequence[Cache],
    places: Sequence[int],
    batches: Sequence[Batch],
    hidden_states: list[Array] | None = None,
) -> tuple[Array, list[Cache]]:
    """The one loop over layers, for training and serving. `hidden_states` gets each's output.

    Layer i has `batches[i]`, and `caches[places[i]]`, which other layers may have too.
    """
    written = list(caches)
    for layer, place, batch in zip(layers, places, batches, strict=True):
        x, written[place] = layer(x, written[place], batch)
        if hidden_states is not None:
            hidden_states.append(x)
    return x, written


def _mixer(layer: LayerConfig) -> nnx.Module:
    config = layer.attention
    if isinstance(config, DeltaNetConfig):
        return DeltaNet(layer, config)
    if config.latent:
        return LatentAttention(layer, config, config.latent)
    attention = Attention(layer, config)
    return Nested(attention) if layer.names.nests_attention else attention


def _mlp(layer: LayerConfig) -> nnx.Module:
    mlp = layer.mlp
    if isinstance(mlp, MlpConfig):
        return Mlp(layer.embed_dim, mlp)
    if not mlp.shared:
        return Moe(layer.embed_dim, mlp)
    if mlp.sharing == "normed":
        return NormedMoe(layer.embed_dim, mlp, mlp.shared, layer.norm)
    kind = MoeWithGatedShared if mlp.sharing == "gated" else MoeWithShared
    return kind(layer.embed_dim, mlp, mlp.shared)
