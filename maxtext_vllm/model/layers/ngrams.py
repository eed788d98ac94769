"""Qwen 3.8 Flash's n-gram embeddings, which a layer adds to its residual streams."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, UInt32

from maxtext_vllm.backends.paged import KVPages, stored_dtype
from maxtext_vllm.backends.xla.streams import Hidden, apart
from maxtext_vllm.model.architecture import LayerConfig, Ngrams, Streams
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.hyper_connections import StreamNorm
from maxtext_vllm.model.layers.linear import Dense, kernels_of, project
from maxtext_vllm.model.layers.parameters import declare

# The hashes have 64 bits, and JAX's integers 32. With digits of 4 bits no step overflows.
_DIGIT_BITS = 4
_DIGITS = 16


def _product_digits(ids: UInt32[Array, "*tokens"], multiplier: int) -> list[Array]:
    """Returns the digits of each id times the multiplier, lowest first."""
    digits, carry = [], jnp.zeros_like(ids)
    for place in range(_DIGITS):
        carry += ids * (multiplier >> _DIGIT_BITS * place & 15)
        digits.append(carry & 15)
        carry >>= _DIGIT_BITS
    return digits


def table_rows(config: Ngrams, ids: list[Int[Array, "*tokens"]]) -> Int[Array, "*tokens heads"]:
    """Returns each head's row, given the id of each token and then of those before it."""
    pairs = zip(ids, config.multipliers, strict=True)
    products = [jnp.stack(_product_digits(x.astype(jnp.uint32), m)) for x, m in pairs]
    _, *hashes = itertools.accumulate(products, jnp.bitwise_xor)
    sizes = np.array(config.table_sizes, np.uint32)
    by_head = jnp.stack(hashes, axis=-1).repeat(len(sizes) // len(hashes), axis=-1)
    within = functools.reduce(
        lambda high, digit: ((high << _DIGIT_BITS) + digit) % sizes, by_head[::-1]
    )
    return jnp.asarray(within + (np.cumsum(sizes, dtype=np.uint32) - sizes), jnp.int32)


def _ages(config: Ngrams) -> tuple[range, range]:
    """Returns how far back the n-grams reach, and the taps of the dilated convolution."""
    longest = len(config.multipliers)
    return range(1, longest), range((config.conv_width - 1) * longest, 0, -longest)


def history(layer: LayerConfig, dtype: jnp.dtype) -> dict[str, jax.ShapeDtypeStruct] | None:
    """Returns what a page keeps for the layer's n-gram embeddings, if it has any."""
    if not layer.ngrams:
        return None
    ids, taps = map(max, _ages(layer.ngrams))
    return {
        "ids": jax.ShapeDtypeStruct((ids, 1), jnp.int32),
        "values": jax.ShapeDtypeStruct((taps, layer.hidden_width), stored_dtype(dtype)),
    }


class NgramEmbedding(nnx.Module):
    matrices = (kernels_of("key_proj", "value_proj"),)

    def __init__(self, layer: LayerConfig, config: Ngrams, streams: Streams) -> None:
        self.config = config
        self.count = streams.count
        head_width = config.width // len(config.table_sizes)
        self.embedding = declare((config.rows, head_width), ("vocab", "embed_vocab"))
        self.key_proj = Dense((config.width,), (layer.hidden_width,), (None, "embed"))
        self.value_proj = Dense((config.width,), (layer.embed_dim,), (None, "embed"))
        self.key_norm, self.query_norm, self.conv_norm = (
            StreamNorm(layer.embed_dim, streams.count, layer.norm) for _ in range(3)
        )
        self.taps = declare((config.conv_width, 1, layer.hidden_width), (None, None, None))

    def __call__(
        self, hidden: Hidden, cache: KVPages | None, context: ForwardContext
    ) -> tuple[Hidden, KVPages | None]:
        rows, cache = self._rows(cache, context)
        found = context.all_reduce_mlp(context.lookup(self.embedding[...], rows))
        found = found.reshape(*hidden.shape[:-1], -1).astype(hidden.dtype)
        keys, value = project(found, (self.key_proj, self.value_proj), context.num_tokens)
        both = self.key_norm(keys.astype(jnp.float32)) * self.query_norm(hidden)
        match = apart(both, self.count).sum(axis=-1, keepdims=True) * value.shape[-1] ** -0.5
        gates = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        values = (gates * value[..., None, :]).reshape(hidden.shape)
        normed = self.conv_norm(values).astype(hidden.dtype)
        before, cache = context.earlier("values", normed, _ages(self.config)[1], cache)
        window = zip([*before, normed], self.taps[:, 0], strict=True)
        mixed = sum(x.astype(jnp.float32) * tap for x, tap in window)
        return (hidden + values + jax.nn.silu(mixed)).astype(hidden.dtype), cache

    def _rows(self, cache: KVPages | None, context: ForwardContext) -> tuple[Array, KVPages | None]:
        end, own = self.config.end_token, context.token_ids
        # So that the zeros before a sequence's start stand for its end token.
        before, cache = context.earlier("ids", own[..., None] - end, _ages(self.config)[0], cache)
        kept = itertools.accumulate(before, lambda nearer, x: jnp.where(nearer == 0, 0, x))
        return table_rows(self.config, [own, *(x[..., 0] + end for x in kept)]), cache
