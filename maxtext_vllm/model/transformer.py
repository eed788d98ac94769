"""The transformer, with MaxText's unscanned parameter tree, and its dense forward pass."""

import dataclasses
import functools
import itertools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla.streams import apart
from maxtext_vllm.compat.jax import compiled_programs
from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.format_version import FORMAT_VERSION, check_marker
from maxtext_vllm.lora import targets
from maxtext_vllm.model import length_buckets
from maxtext_vllm.model.architecture import LayerConfig, ModelConfig
from maxtext_vllm.model.batch import DenseBatch
from maxtext_vllm.model.blocks import make_block
from maxtext_vllm.model.blocks.block import Block, Carry, apply_layers
from maxtext_vllm.model.layers.dense_context import DenseContext
from maxtext_vllm.model.layers.embedding import Embed, PerLayerEmbed
from maxtext_vllm.model.layers.hyper_connections import GatedRead, HyperHead, StreamNorm
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of
from maxtext_vllm.model.layers.moe import Router
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

EMBEDDING = "token_embedder/embedding"
FINAL_NORM = "decoder/decoder_norm/scale"
HEAD = "decoder/logits_dense/kernel"
HF_CONVENTION = "huggingface_convention"
MODEL_CONFIG = "model_config"


def default_dtype(device: jax.Device) -> jnp.dtype:
    """Returns the default activation dtype. A CPU's 16-bit arithmetic is slower and less exact."""
    return jnp.dtype(jnp.float32 if device.platform == "cpu" else jnp.bfloat16)


class Convention(nnx.Variable[jax.Array]):
    """Marks a state as holding transformers' form of the weights.

    Paths and shapes are MaxText's either way, so without this a checkpoint of the state would be
    read with MaxText's folded scales, and give wrong logits. Its value is the format version.
    """

    def update_from_state(self, variable_state: nnx.Variable[jax.Array]) -> None:
        """Checks the format version, since Tunix restores through this and none of our readers."""
        marker = variable_state.get_raw_value()
        if isinstance(marker, jax.Array | np.ndarray) and not isinstance(marker, jax.core.Tracer):
            check_marker(marker, "The restored state")
        super().update_from_state(variable_state)


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        pairs = zip(config.blocks, config.layers, strict=True)
        for name, members in itertools.groupby(pairs, key=lambda pair: pair[0]):
            setattr(self, name, make_block(*(layer for _, layer in members)))
        vocab = config.vocab
        self.streams = streams = vocab.streams
        if streams and streams.kind == "gated":
            self.decoder_norm: RMSNorm = StreamNorm(vocab.embed_dim, streams.count, vocab.norm)
            self.gated_read = GatedRead(vocab.embed_dim, streams)
        else:
            self.decoder_norm = RMSNorm(vocab.embed_dim, vocab.norm)
            if streams and not streams.averaged:
                self.hc_head = HyperHead(vocab.embed_dim, streams, vocab.norm)
        if vocab.layer_inputs:
            self.per_layer_embedder = PerLayerEmbed(vocab, *vocab.layer_inputs)
        embed = (vocab.embed_dim,)
        head = vocab.draft_head
        if head and head.vocab_size:
            self.logits_dense = Dense(embed, (head.vocab_size,), ("embed_vocab", None))
            self.predicted_ids = declare((head.vocab_size,), (None,), float32=True)
        elif not vocab.tied:
            self.logits_dense = Dense(embed, (vocab.size,), ("embed_vocab", "vocab"))
        if head and head.taps:
            width = len(head.taps) * head.tap_width
            self.tap_projection = Dense((width,), embed, (None, "embed"))
            if head.normed_taps:
                self.tap_norm = RMSNorm(width, vocab.norm)
            for index in range(len(head.taps) if head.normed_each_tap else 0):
                setattr(self, f"tap_norm_{index}", RMSNorm(head.tap_width, vocab.norm))

    def final_norm(self, hidden: Array) -> Float[Array, "*tokens embed"]:
        """Returns what the head reads of the last layer's output, whose streams become one."""
        if (streams := self.streams) is None:
            return self.decoder_norm(hidden)
        if streams.kind == "gated":
            return self.gated_read(self.decoder_norm(hidden))
        one = apart(hidden, streams.count).mean(-2) if streams.averaged else self.hc_head(hidden)
        return self.decoder_norm(one)

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        names = "logits_dense", "tap_projection"
        return tuple(kernels_of(name) for name in names if hasattr(self, name))


class Transformer(nnx.Module):
    """A decoder-only language model. `load_model` makes one and gives it weights."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.token_embedder = Embed(config.vocab)
        self.decoder = Decoder(config)
        self.end_tokens: tuple[int, ...] = ()
        self.backend = Backend()  # `load_model` puts in the one for the weights' devices.
        # So that any state taken from this model says what its weights mean.
        self.token_embedder.embedding.set_metadata(MODEL_CONFIG, config)
        if config.convention == "huggingface":
            setattr(
                self, HF_CONVENTION, Convention(cast(Array, np.full(1, FORMAT_VERSION, np.float32)))
            )

    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        hidden: bool = False,
        remat: bool = False,
        forced_experts: ArrayLike | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """Returns float32 logits for `[batch, length]` tokens.

        A token sees the tokens before it that have its segment id, so sequences can be packed or
        padded. Positions count from 0 along each row unless they are given.

        Args:
            mask: `[batch, length, length]`; hides a key from a query where it is false.
            hidden: Gives the last hidden states, normed, instead of logits.
            remat: Recomputes each layer in the backward pass, and keeps only its input.
            forced_experts: `[batch, length, layers, top_k]`; each token's experts, in place of
                the router's choice. A token with a -1 in a layer is routed freely there.
        """
        tokens = _checked_ids(tokens, self.config.vocab.size)
        length = tokens.shape[1]
        compiled_programs.budget.make_room(tokens.shape)
        given = length_buckets.DenseInputs(tokens, positions, segment_ids, mask, forced_experts)
        *inputs, forced_experts = length_buckets.padded(given)
        x, contexts, layer_inputs = self.embed(*inputs)
        if qwix_rules.is_being_adapted(self):
            targets.aim_rules(self, self.config, (Dense, Router))
            # QLoRA's scales and adapters take the dtype of this call, and must have the weights'.
            x = x.astype(self.token_embedder.embedding.dtype)
        if forced_experts is not None:
            by_layer = jnp.unstack(
                checked_experts(self.config, x.shape[:2], forced_experts), axis=2
            )
            contexts = [
                dataclasses.replace(context, forced_experts=experts)
                for context, experts in zip(contexts, by_layer, strict=True)
            ]
        x = self.decoder.final_norm(self.decode(x, contexts, layer_inputs, remat=remat))
        return (x if hidden else self.logits(x))[:, :length]

    def embed(
        self, tokens: Any, positions: Any = None, segment_ids: Any = None, mask: Any = None
    ) -> tuple[Float[Array, "batch length embed"], list[DenseContext], list[Array]]:
        """Returns the embeddings, a context for each layer, and the layers' own inputs."""
        tokens = jnp.asarray(_checked_ids(tokens, self.config.vocab.size))
        if self.config.longer_needs:
            known = positions is not None and not isinstance(positions, jax.core.Tracer)
            self.config.check_length(int(np.max(positions)) + 1 if known else tokens.shape[1])
        if positions is None:
            positions = jnp.arange(tokens.shape[1])[None]
        if segment_ids is not None:
            segment_ids = _like(tokens, "segment_ids", segment_ids)
        if mask is not None:
            mask = jnp.asarray(mask, bool)
            square = (1, tokens.shape[1], tokens.shape[1])
            mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, square))
        batch = DenseBatch(_like(tokens, "positions", positions), segment_ids, mask)
        if self.config.reads_token_ids:
            batch = batch._replace(token_ids=tokens)
        x = self.token_embedder(tokens, self.dtype)
        contexts = [DenseContext(batch, self.backend)] * len(self.config.layers)
        return x, contexts, self.layer_inputs(tokens, x)

    def layer_inputs(self, tokens: Array, x: Array, is_filler: Array | None = None) -> list[Any]:
        """Returns each layer's own embedding of the tokens, in a model that has those."""
        if not self.config.vocab.layer_inputs:
            return []
        return self.decoder.per_layer_embedder(tokens, x, is_filler)

    def decode(
        self,
        x: Float[Array, "batch length embed"],
        contexts: list[DenseContext],
        layer_inputs: list[Array],
        *,
        remat: bool = False,
        hidden_states: list[Array] | None = None,
    ) -> Float[Array, "batch length embed"]:
        layers = [functools.partial(_run_block, *pair, remat=remat) for pair in self.layers()]
        caches: list[KVPages | None] = [None] * len(layers)
        owners = self.config.cache_owners
        carry = Carry.first(self.config.vocab, x)
        carry, _ = apply_layers(
            layers, carry, caches, owners, contexts, layer_inputs, hidden_states
        )
        return carry.hidden

    def layers(self) -> list[tuple[Block, LayerConfig]]:
        pairs = zip(self.config.blocks, self.config.layers, strict=True)
        return [(getattr(self.decoder, name), layer) for name, layer in pairs]

    def logits(
        self,
        normed: Float[Array, "*tokens embed"],
        live: Array | None = None,
        first_id: Any = 0,
        update: Array | None = None,
    ) -> Float[Array, "*tokens vocab"]:
        """Returns float32 logits for hidden states that have passed the final norm.

        `live` is how many leading tokens are real. The rest are padding, and may be skipped.
        `first_id` is for a head that has been cut down to a run of the vocabulary.
        `update` is a LoRA's addition to the head's product.
        """
        vocab = self.config.vocab
        if vocab.tied:
            logits = self.token_embedder.attend(normed, live)
        else:
            logits = self.decoder.logits_dense(normed, live, in_float32=True)
        if update is not None:
            logits += update
        if vocab.logits_scale != 1:
            logits *= vocab.logits_scale
        if vocab.draft_head and vocab.draft_head.vocab_size:
            ids = self.decoder.predicted_ids[...].astype(jnp.int32)
            logits = jnp.full((*logits.shape[:-1], vocab.size), -jnp.inf).at[..., ids].set(logits)
        if vocab.soft_cap:
            logits = vocab.soft_cap * jnp.tanh(logits / vocab.soft_cap)
        if vocab.stored:
            logits = jnp.where(
                first_id + jnp.arange(logits.shape[-1]) < vocab.stored, logits, -jnp.inf
            )
        return logits


_compiled = jax.jit(Block.__call__, static_argnums=1)
_rematerialised = jax.jit(jax.checkpoint(Block.__call__, static_argnums=(1,)), static_argnums=1)


def _run_block(
    block: Block,
    layer: LayerConfig,
    carry: Carry,
    cache: KVPages | None,
    context: DenseContext,
    *,
    remat: bool,
) -> tuple[Carry, KVPages | None]:
    """Runs one layer. Equal layers share one trace and program, inside a caller's `jit` or not."""
    if not hasattr(block, "qwix_path"):
        return (_rematerialised if remat else _compiled)(block, layer, carry, cache, context)
    # Qwix adapts a layer by watching the calls that tracing makes, and its first adds parameters.
    if remat and getattr(block, "qwix_rngs", None) is None:
        return jax.checkpoint(lambda carry: block(layer, carry, cache, context))(carry)
    return block(layer, carry, cache, context)


def _checked_ids(tokens: Any, vocab_size: int) -> Int[Array | np.ndarray, "batch length"]:
    traced = isinstance(tokens, jax.core.Tracer)
    ids = tokens if traced or isinstance(tokens, jax.Array) else np.asarray(tokens)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [batch, length], not {ids.dtype} {ids.shape}.")
    if isinstance(ids, np.ndarray) and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ValueError(
            f"tokens run from {ids.min()} to {ids.max()}, outside the vocabulary of {vocab_size}."
        )
    return ids


def checked_experts(config: ModelConfig, tokens: tuple[int, ...], experts: Any) -> Any:
    """Checks `forced_experts`, and returns them as an array.

    While tracing, an id past the last expert cannot be refused. It gives NaN.
    """
    if config.moe is None:
        raise ValueError("This model has no experts to force. Leave forced_experts unset.")
    traced = isinstance(experts, jax.core.Tracer)
    ids = experts if traced else np.asarray(experts)
    shape = *tokens, len(config.layers), config.moe.top_k
    if ids.shape != shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"forced_experts must be integers [batch, length, layers, top_k], here {shape}, not "
            f"{ids.dtype} {ids.shape}."
        )
    if not traced and ids.max() >= config.moe.experts:
        raise ValueError(f"forced_experts holds {ids.max()}, of only {config.moe.experts} experts.")
    return ids


def _like(tokens: Array, name: str, values: Any) -> Array:
    values = jnp.asarray(values)
    if values.shape not in (tokens.shape, (1, tokens.shape[1])):
        raise ValueError(f"{name} has shape {values.shape}, but tokens has {tokens.shape}.")
    return jnp.broadcast_to(values, tokens.shape)
