"""One of MaxText's decoder layers, and the loop over them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import DeltaNetConfig, LayerConfig, MlpConfig, MoeConfig
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.layers.attention import Attention, LatentAttention
from maxtext_vllm.layers.context import ForwardContext
from maxtext_vllm.layers.delta_net import DeltaNet
from maxtext_vllm.layers.linear import Dense, Matrices, kernels_of
from maxtext_vllm.layers.mlp import Mlp, gated
from maxtext_vllm.layers.moe import Moe
from maxtext_vllm.layers.norm import RMSNorm
from maxtext_vllm.layers.parameters import declare
from maxtext_vllm.layers.shared_experts import MoeWithGatedShared, MoeWithShared, NormedMoe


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
            if names.output_scale:
                setattr(self, names.output_scale, declare((1,), (None,)))
            if layer.input_width:
                embed = (layer.embed_dim,)
                width = (layer.input_width,)
                self.per_layer_input_gate = Dense(embed, width, ("embed", None))
                self.per_layer_projection = Dense(width, embed, (None, "embed"))
                self.post_per_layer_input_norm = RMSNorm(layer.embed_dim, layer.norm)
            if layer.draft_head:
                self.features_norm = RMSNorm(layer.embed_dim, layer.norm)
            if layer.draft_head and layer.draft_head.kind == "mtp":
                self.embedding_norm = RMSNorm(layer.embed_dim, layer.norm)
                self.merge = Dense((2 * layer.embed_dim,), (layer.embed_dim,), (None, "embed"))

    @property
    def matrices(self) -> list[Matrices]:
        names = "per_layer_input_gate", "per_layer_projection", "merge"
        return [kernels_of(name) for name in names if hasattr(self, name)]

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
        if layer.draft_head:
            x, y = self._with_features(layer, x, context)
        else:
            y = norm(names.attention_norm, x)
        y, cache = getattr(self, names.attention)(y, cache, context)
        x += norm(names.attention_output_norm, y)
        mlp = getattr(self, names.mlp)
        residual = [x] if isinstance(mlp, NormedMoe) else []
        x += norm(names.mlp_output_norm, mlp(norm(names.mlp_norm, x), context, *residual))
        if layer.input_width:
            x += self._from_layer_input(layer, x, context)
        if names.output_scale:
            x = (x * getattr(self, names.output_scale)[...].astype(jnp.float32)).astype(x.dtype)
        return x, cache

    def _with_features(
        self, layer: LayerConfig, embeddings: Array, context: ForwardContext
    ) -> tuple[Array, Array]:
        """A draft head's residual stream, and its attention's input."""
        head = layer.draft_head
        features = context.layer_input
        assert head and layer.names.attention_norm and features is not None
        attention_norm = getattr(self, layer.names.attention_norm)
        normed = self.features_norm(features)
        if head.kind == "eagle3":
            joined = jnp.concatenate([attention_norm(embeddings), normed], axis=-1)
            return normed if head.normed_residual else features, joined
        joined = jnp.concatenate([self.embedding_norm(embeddings), normed], axis=-1)
        x = self.merge(joined, context.num_tokens)
        return x, attention_norm(x)

    def _from_layer_input(self, layer: LayerConfig, x: Array, context: ForwardContext) -> Array:
        assert context.layer_input is not None
        mlp = layer.mlp.expert if isinstance(layer.mlp, MoeConfig) else layer.mlp
        gate = self.per_layer_input_gate(x, context.num_tokens)
        hidden = gated(mlp.activation, gate, context.layer_input).astype(x.dtype)
        return self.post_per_layer_input_norm(self.per_layer_projection(hidden, context.num_tokens))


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


def _attention(layer: LayerConfig) -> nnx.Module:
    config = layer.attention
    if isinstance(config, DeltaNetConfig):
        return DeltaNet(layer, config)
    if config.latent:
        return LatentAttention(layer, config, config.latent)
    attention = Attention(layer, config)
    return Nested(attention) if layer.names.nests_attention else attention


def _feed_forward(layer: LayerConfig) -> nnx.Module:
    mlp = layer.mlp
    if isinstance(mlp, MlpConfig):
        return Mlp(layer.embed_dim, mlp)
    if not mlp.shared:
        return Moe(layer.embed_dim, mlp)
    if mlp.sharing == "normed":
        return NormedMoe(layer.embed_dim, mlp, mlp.shared, layer.norm)
    kind = MoeWithGatedShared if mlp.sharing == "gated" else MoeWithShared
    return kind(layer.embed_dim, mlp, mlp.shared)
