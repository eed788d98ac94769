"""One of MaxText's decoder layers, and the loop over them."""

from collections.abc import Callable, Sequence

from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import LayerConfig, MlpConfig
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.layers.attention import Attention, LatentAttention
from maxtext_vllm.layers.context import ForwardContext
from maxtext_vllm.layers.mlp import Mlp
from maxtext_vllm.layers.moe import Moe, MoeWithShared
from maxtext_vllm.layers.norm import RMSNorm


class Block(nnx.Module):
    """Holds the parts of one layer, or of two for Gemma 2, under MaxText's names."""

    def __init__(self, *layers: LayerConfig) -> None:
        for layer in layers:
            names = layer.names
            setattr(self, names.attention, _attention(layer))
            setattr(self, names.mlp, _feed_forward(layer))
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
        def norm(name: str | None, y: Array) -> Array:
            return getattr(self, name)(y) if name else y

        names = layer.names
        y, cache = getattr(self, names.attention)(norm(names.attention_norm, x), cache, context)
        x += norm(names.attention_output_norm, y)
        y = getattr(self, names.mlp)(norm(names.mlp_norm, x), context)
        return x + norm(names.mlp_output_norm, y), cache


def apply_layers[Cache, Batch](
    layers: Sequence[Callable[[Array, Cache, Batch], tuple[Array, Cache]]],
    x: Array,
    caches: Sequence[Cache],
    batch: Batch,
    hidden_states: list[Array] | None = None,
) -> tuple[Array, list[Cache]]:
    """The one loop over layers, for training and serving. `hidden_states` gets each's output."""
    written = []
    for layer, cache in zip(layers, caches, strict=True):
        x, cache = layer(x, cache, batch)
        written.append(cache)
        if hidden_states is not None:
            hidden_states.append(x)
    return x, written


def _attention(layer: LayerConfig) -> nnx.Module:
    latent = layer.attention.latent
    return LatentAttention(layer, latent) if latent else Attention(layer)


def _feed_forward(layer: LayerConfig) -> nnx.Module:
    if isinstance(layer.mlp, MlpConfig):
        return Mlp(layer.embed_dim, layer.mlp)
    if layer.mlp.shared:
        return MoeWithShared(layer.embed_dim, layer.mlp, layer.mlp.shared)
    return Moe(layer.embed_dim, layer.mlp)
