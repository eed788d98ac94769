"""One of MaxText's decoder layers, and the loop over them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla.elementwise import sum_of_terms
from maxtext_vllm.model.architecture import DeltaNetConfig, LayerConfig, MlpConfig, VocabConfig
from maxtext_vllm.model.layers.attention import Attention, LatentAttention
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.delta_net import DeltaNet, KimiDeltaAttention
from maxtext_vllm.model.layers.mlp import Mlp, PlainMlp
from maxtext_vllm.model.layers.moe import Moe
from maxtext_vllm.model.layers.norm import LayerNorm, RMSNorm
from maxtext_vllm.model.layers.shared_experts import MoeWithGatedShared, MoeWithShared, NormedMoe
from maxtext_vllm.model.layers.sparse_attention import sparse_mixer


class Carry(NamedTuple):
    """What a block takes and returns: the arrays that have a row for each token."""

    hidden: Float[Array, "*tokens embed"]
    layer_input: Float[Array, "*tokens width"] | None = None
    """For this block alone: its own embedding of each token, or features of a draft or an image."""
    update: Array | None = None
    """What is still to be added to `hidden`, so that the next block's norm can do it.

    It may be in terms, as `Backend.terms_of` gives them.
    """
    selection: Float[Array, "*tokens top_k"] | None = None
    """The last indexer's, in a model whose layers borrow it. As floats, it can have a cotangent."""

    @classmethod
    def first(cls, config: VocabConfig, x: Float[Array, "*tokens embed"]) -> "Carry":
        """Returns the first layer's input. Every stream starts as the embeddings."""
        width = config.selection_width
        selection = jnp.zeros((*x.shape[:-1], width), jnp.float32) if width else None
        return cls(jnp.tile(x, config.streams.count) if config.streams else x, selection=selection)

    def total(self) -> Array:
        if self.update is None:
            return self.hidden
        in_terms = self.update.ndim > self.hidden.ndim
        return self.hidden + (
            sum_of_terms(self.update, self.hidden.dtype) if in_terms else self.update
        )


class Block(nnx.Module):
    """Holds the parts of one layer, or of two for Gemma 2, under MaxText's names."""

    def __init__(self, *layers: LayerConfig) -> None:
        for layer in layers:
            names = layer.names
            setattr(self, names.attention, _mixer(layer))
            setattr(self, names.mlp, _mlp(layer, layer.narrow_width or layer.embed_dim))
            inputs = names.attention_norm, names.mlp_norm
            norm = LayerNorm if layer.norm.centered else RMSNorm
            for name in filter(None, (*inputs, names.attention_output_norm, names.mlp_output_norm)):
                setattr(self, name, norm(layer.embed_dim, layer.norm))

    def __call__(
        self, layer: LayerConfig, carry: Carry, cache: KVPages | None, context: ForwardContext
    ) -> tuple[Carry, KVPages | None]:
        """Runs the layer. Compiled programs call this very function, so it is not overridden."""
        return self._run(layer, carry, cache, context)

    def _run(
        self, layer: LayerConfig, carry: Carry, cache: KVPages | None, context: ForwardContext
    ) -> tuple[Carry, KVPages | None]:
        names = layer.names
        x, mixer_input = self._enter(layer, carry, context)
        mixed, cache, selection = self._mix(layer, mixer_input, cache, carry.selection, context)
        x, normed = self._after_mixer(layer, x, mixed, context)
        update = self._feed_forward(layer, x, normed, context)
        update = self._end_branch(layer, names.mlp_output_norm, update)
        carry = self._leave(layer, Carry(x, carry.layer_input, update), context)
        return carry._replace(selection=selection), cache

    def _mix(
        self,
        layer: LayerConfig,
        x: Array,
        cache: KVPages | None,
        selection: Array | None,
        context: ForwardContext,
    ) -> tuple[Array, KVPages | None, Array | None]:
        """Returns the mixer's output, the cache, and the carry's selection."""
        mixer = getattr(self, layer.names.attention)
        if (sparse := layer.sparse_attention) is None:
            mixed, cache = mixer(x, cache, context)
            return mixed, cache, selection
        past = context.past(sparse, cache)
        if selection is None:
            return mixer.attend(x, past, None, context)[0], past.cache, None
        mixed, chosen = mixer.attend(x, past, selection.astype(jnp.int32), context)
        return mixed, past.cache, chosen.astype(jnp.float32)

    def _norm(self, name: str | None, x: Array) -> Array:
        return getattr(self, name)(x) if name else x

    def _end_branch(self, layer: LayerConfig, norm: str | None, output: Array) -> Array:
        """Returns what the residual stream gets of the mixer's or the MLP's output."""
        return self._norm(norm, output)

    def _add_and_norm(
        self, name: str | None, carry: Carry, context: ForwardContext
    ) -> tuple[Array, Array]:
        norm = getattr(self, name) if name else None
        if isinstance(norm, RMSNorm) and carry.update is not None and context.fuses_residual:
            update = context.backend.terms_of(carry.update)
            return context.backend.add_and_norm(norm.config, carry.hidden, update, norm.scale[...])
        x = carry.total()
        return x, self._norm(name, x)

    def _enter(
        self, layer: LayerConfig, carry: Carry, context: ForwardContext
    ) -> tuple[Array, Array]:
        """Returns the residual stream, and the mixer's input."""
        return self._add_and_norm(layer.names.attention_norm, carry, context)

    def _after_mixer(
        self, layer: LayerConfig, residual: Array, mixed: Array, context: ForwardContext
    ) -> tuple[Array, Array]:
        """Returns the residual stream, and the MLP's input."""
        mixed = self._end_branch(layer, layer.names.attention_output_norm, mixed)
        return self._add_and_norm(layer.names.mlp_norm, Carry(residual, update=mixed), context)

    def _feed_forward(
        self, layer: LayerConfig, residual: Array, x: Array, context: ForwardContext
    ) -> Array:
        return getattr(self, layer.names.mlp)(x, context)

    def _leave(self, layer: LayerConfig, carry: Carry, context: ForwardContext) -> Carry:
        """Returns the layer's output, given the residual stream.

        Its own input is Qwen3-VL's deepstack: features from within the tower, which are added.
        """
        if carry.layer_input is not None and not layer.draft_head:
            return Carry(carry.total() + carry.layer_input)
        if carry.update is None or not context.fuses_residual:
            return Carry(carry.total())
        return Carry(carry.hidden, update=context.backend.terms_of(carry.update))


class Nested(nnx.Module):
    def __init__(self, attention: Attention) -> None:
        self.attention = attention

    def __call__(
        self, x: Array, cache: KVPages | None, context: ForwardContext
    ) -> tuple[Array, KVPages | None]:
        return self.attention(x, cache, context)


def apply_layers[Cache, Batch](
    layers: Sequence[Callable[[Carry, Cache, Batch], tuple[Carry, Cache]]],
    carry: Carry,
    caches: Sequence[Cache],
    places: Sequence[int],
    batches: Sequence[Batch],
    layer_inputs: Sequence[Array | None] = (),
    hidden_states: list[Array] | None = None,
) -> tuple[Carry, list[Cache]]:
    """Runs the layers in order, for training and serving. `hidden_states` gets each one's output.

    Layer i has `batches[i]`, `layer_inputs[i]` if the model has those, and `caches[places[i]]`,
    which other layers may have too.
    """
    written = list(caches)
    for index, (layer, place, batch) in enumerate(zip(layers, places, batches, strict=True)):
        if layer_inputs:
            carry = carry._replace(layer_input=layer_inputs[index])
        carry, written[place] = layer(carry, written[place], batch)
        if hidden_states is not None:
            hidden_states.append(carry.total())
    return Carry(carry.total(), selection=carry.selection), written


def _mixer(layer: LayerConfig) -> nnx.Module:
    config = layer.attention
    if isinstance(config, DeltaNetConfig):
        return (KimiDeltaAttention if config.decays_by_row else DeltaNet)(layer, config)
    if config.is_sparse:
        return sparse_mixer(layer, config)
    if config.latent:
        return LatentAttention(layer, config, config.latent)
    attention = Attention(layer, config)
    return Nested(attention) if layer.names.nests_attention else attention


def _mlp(layer: LayerConfig, width: int) -> nnx.Module:
    mlp = layer.mlp
    if isinstance(mlp, MlpConfig):
        return (Mlp if mlp.gated else PlainMlp)(width, mlp)
    if not mlp.shared:
        return Moe(width, mlp)
    if mlp.sharing == "normed":
        return NormedMoe(width, mlp, mlp.shared, layer.norm)
    kind = MoeWithGatedShared if mlp.sharing == "gated" else MoeWithShared
    return kind(width, mlp, mlp.shared)
