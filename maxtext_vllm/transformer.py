"""The transformer, with MaxText's unscanned parameter tree, and its dense forward pass."""

import dataclasses
import itertools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.architecture import AttentionConfig, LayerConfig, ModelConfig
from maxtext_vllm.backends.xla.dense_attention import dense_attention
from maxtext_vllm.batch import DenseBatch
from maxtext_vllm.format_version import FORMAT_VERSION, check_marker
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.linear import Dense, Embed
from maxtext_vllm.layers.norm import RMSNorm

EMBEDDING = "token_embedder/embedding"
FINAL_NORM = "decoder/decoder_norm/scale"
HEAD = "decoder/logits_dense/kernel"
HF_CONVENTION = "huggingface_convention"
MODEL_CONFIG = "model_config"


class Convention(nnx.Variable[jax.Array]):
    """Marks a state as holding transformers' form of the weights.

    Paths and shapes are MaxText's either way, so without this a checkpoint of the state would be
    read with MaxText's folded scales, and give wrong logits. Its value is the format version.
    """

    def update_from_state(self, variable_state: nnx.Variable[jax.Array]) -> None:
        """Tunix restores a checkpoint through this, and through none of our readers."""
        marker = variable_state.get_raw_value()
        if isinstance(marker, jax.Array | np.ndarray) and not isinstance(marker, jax.core.Tracer):
            check_marker(marker, "The restored state")
        super().update_from_state(variable_state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeSequences:
    """The `Tokens` of the dense pass. The compiler shards that, so each part is the whole."""

    positions: Int[Array, "batch length"]
    visible: Bool[Array, "#batch length length"]
    live: None = None

    def attend(
        self, config: AttentionConfig, q: Array, k: Array, v: Array | None, sinks: Array | None
    ) -> Array:
        assert v is not None
        return dense_attention(
            config, q, k, v, sinks, DenseBatch(self.positions, mask=self.visible)
        )

    def sum_heads(self, x: Array) -> Array:
        return x

    sum_mlp = sum_heads

    def own_experts(self, experts: int) -> tuple[int, int]:
        return 0, experts


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        pairs = zip(config.blocks, config.layers, strict=True)
        for name, members in itertools.groupby(pairs, key=lambda pair: pair[0]):
            setattr(self, name, Block(*(layer for _, layer in members)))
        vocab = config.vocab
        self.decoder_norm = RMSNorm(vocab.embed_dim, vocab.norm)
        if not vocab.tied:
            self.logits_dense = Dense((vocab.embed_dim,), (vocab.size,), ("embed_vocab", "vocab"))


class Transformer(nnx.Module):
    """A decoder-only language model. `load_model` makes one and gives it weights."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.token_embedder = Embed(config.vocab)
        self.decoder = Decoder(config)
        self.end_tokens: tuple[int, ...] = ()
        # So that any state taken from this model says what its weights mean.
        self.token_embedder.embedding.set_metadata(MODEL_CONFIG, config)
        if config.convention == "huggingface":
            setattr(self, HF_CONVENTION, Convention(cast(Array, np.float32([FORMAT_VERSION]))))

    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        hidden: bool = False,
        remat: bool = False,
    ) -> Float[Array, "batch length vocab"]:
        """Float32 logits for `[batch, length]` tokens.

        A token sees the tokens before it that have its segment id, so sequences can be packed or
        padded. Positions count from 0 along each row unless they are given.

        Args:
            mask: `[batch, length, length]`; hides a key from a query where it is false.
            hidden: Gives the last hidden states, normed, instead of logits.
            remat: Recomputes each layer in the backward pass, and keeps only its input.
        """
        x, sequences = self.embed(tokens, positions, segment_ids)
        if mask is not None:
            visible = sequences.visible & jnp.asarray(mask, bool)
            sequences = dataclasses.replace(sequences, visible=visible)
        for block, layer in self.layers():
            x = run_block(block, layer, x, sequences, remat=remat)
        x = self.decoder.decoder_norm(x)
        return x if hidden else self.logits(x)

    def embed(
        self, tokens: Any, positions: Any = None, segment_ids: Any = None
    ) -> tuple[Float[Array, "batch length embed"], WholeSequences]:
        tokens = _checked_ids(tokens, self.config.vocab.size)
        order = jnp.arange(tokens.shape[1])
        visible = (order[:, None] >= order)[None]
        if segment_ids is not None:
            segments = _like(tokens, "segment_ids", segment_ids)
            visible &= segments[:, :, None] == segments[:, None, :]
        positions = _like(tokens, "positions", order[None] if positions is None else positions)
        return self.token_embedder(tokens, self.dtype), WholeSequences(positions, visible)

    def layers(self) -> list[tuple[Block, LayerConfig]]:
        pairs = zip(self.config.blocks, self.config.layers, strict=True)
        return [(getattr(self.decoder, name), layer) for name, layer in pairs]

    def logits(
        self, normed: Float[Array, "*tokens embed"], live: Array | None = None
    ) -> Float[Array, "*tokens vocab"]:
        vocab = self.config.vocab
        if vocab.tied:
            logits = self.token_embedder.attend(normed, live) * vocab.logits_scale
        else:
            logits = self.decoder.logits_dense(normed, live, in_float32=True)
        if vocab.soft_cap:
            logits = vocab.soft_cap * jnp.tanh(logits / vocab.soft_cap)
        if vocab.stored:
            logits = jnp.where(jnp.arange(vocab.size) < vocab.stored, logits, -jnp.inf)
        return logits


_compiled = jax.jit(Block.__call__, static_argnums=1)
_rematerialised = jax.jit(jax.checkpoint(Block.__call__, static_argnums=(1,)), static_argnums=1)


def run_block(
    block: Block, layer: LayerConfig, x: Array, sequences: WholeSequences, *, remat: bool = False
) -> Array:
    """Equal layers share one trace and one program, inside a caller's `jit` or not."""
    if not hasattr(block, "qwix_path"):
        return (_rematerialised if remat else _compiled)(block, layer, x, sequences)
    # Qwix adapts a layer by watching the calls that tracing makes, and its first adds parameters.
    if remat and getattr(block, "qwix_rngs", None) is None:
        return jax.checkpoint(lambda x: block(layer, x, sequences))(x)
    return block(layer, x, sequences)


def _checked_ids(tokens: Any, vocab_size: int) -> Int[Array, "batch length"]:
    traced = isinstance(tokens, jax.core.Tracer)
    ids = tokens if traced or isinstance(tokens, jax.Array) else np.asarray(tokens)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [batch, length], not {ids.dtype} {ids.shape}.")
    if isinstance(ids, np.ndarray) and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ValueError(
            f"tokens run from {ids.min()} to {ids.max()}, outside the vocabulary of {vocab_size}."
        )
    return jnp.asarray(ids)


def _like(tokens: Array, name: str, values: Any) -> Array:
    values = jnp.asarray(values)
    if values.shape not in (tokens.shape, (1, tokens.shape[1])):
        raise ValueError(f"{name} has shape {values.shape}, but tokens has {tokens.shape}.")
    return jnp.broadcast_to(values, tokens.shape)
