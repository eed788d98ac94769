"""The gated delta rule, and what every kernel for it is given and must do.

Queries, keys and values pass through a short causal convolution. Then, for each token, a value
head's state S decays, moves its answer to the key k a share beta of the way to the value v, and
answers the query q:

    S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  output = q @ S

There is one decay for the whole of S, or in Kimi's form one for each of its rows.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch

UNIT_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    qkv: Float[Array, "*tokens channels"]
    beta_logits: Float[Array, "*tokens value_heads"]
    step_logits: Float[Array, "*tokens value_heads*decays"]


class DeltaProjections(NamedTuple):
    """A layer's two projections. Each key head's columns lie together, so that devices share them.

    Those of `qkvz` are its query, its key, its values and their gates. Those of `ba` are its value
    heads' `beta_logits`, and then their `step_logits`.
    """

    qkvz: Float[Array, "*tokens columns"]
    ba: Float[Array, "*tokens logits"]

    def inputs(self, config: DeltaNetConfig) -> DeltaInputs:
        *qkv, _ = self._parts(config)
        sizes = config.group, config.group * config.decays
        b, a = _ungrouped(config, self.ba.astype(jnp.float32), *sizes)
        return DeltaInputs(jnp.concatenate(qkv, axis=-1), b, a)

    def gates(self, config: DeltaNetConfig) -> Float[Array, "*tokens values"]:
        return self._parts(config)[-1]

    def _parts(self, config: DeltaNetConfig) -> list[Array]:
        values = config.group * config.value_dim
        return _ungrouped(config, self.qkvz, config.key_dim, config.key_dim, values, values)


def _ungrouped(config: DeltaNetConfig, x: Array, *sizes: int) -> list[Array]:
    tokens = x.shape[:-1]
    parts = jax.lax.split(x.reshape(*tokens, config.key_heads, -1), sizes, len(tokens) + 1)
    return [part.reshape(*tokens, -1) for part in parts]


class DeltaWeights(NamedTuple):
    """The rule's learned weights. The last of the convolution's `taps` is the current token's."""

    taps: Float[Array, "width channels"]
    log_rates: Float[Array, " value_heads"]
    step_bias: Float[Array, " value_heads*decays"]


class DeltaTokens(NamedTuple):
    """The rule's operands, in float32. A token with `beta` and `log_decay` 0 changes nothing."""

    q: Float[Array, "*tokens key_heads key_dim"]
    k: Float[Array, "*tokens key_heads key_dim"]
    v: Float[Array, "*tokens value_heads value_dim"]
    beta: Float[Array, "*tokens value_heads"]
    log_decay: Float[Array, "*tokens value_heads decays"]


class PagedRecurrence(Hashable, Protocol):
    """A page holds the state after the last token that was computed in it.

    So a chunk starts from the page of the token before it, and leaves its state in the page of its
    own last token. One that starts at position 0 reads nothing.
    """

    @property
    def name(self) -> str: ...

    @property
    def page_size(self) -> int: ...

    @property
    def borrows_pages(self) -> bool:
        """Returns whether a state can lie in an attention layer's page, if it `fits`."""

    def page(self, config: DeltaNetConfig, dtype: jnp.dtype) -> KVPages:
        """Returns the shape and dtype of one state, in a page of its own."""

    def fits(self, config: DeltaNetConfig, page: KVPages) -> bool: ...

    def __call__(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Float[Array, "tokens value_heads value_dim"], KVPages]:
        """Runs the rule over the new tokens, and returns the outputs and the written cache.

        Padding may hold anything, NaN included, and so may its results.
        """


class StatePages(NamedTuple):
    source: Int[Array, " sequences"]
    target: Int[Array, " sequences"]
    continues: Bool[Array, " sequences"]  # Otherwise the source is not to be read.
    used: Bool[Array, " sequences"]

    @classmethod
    def of(cls, batch: ForwardBatch, page_size: int) -> "StatePages":
        def page_of_last(lengths: Array) -> Array:
            columns = jnp.maximum(lengths - 1, 0) // page_size
            return batch.block_tables[jnp.arange(len(lengths)), columns]

        query_lens = jnp.diff(batch.query_start_loc)
        before = batch.seq_lens - query_lens
        return cls(page_of_last(before), page_of_last(batch.seq_lens), before > 0, query_lens > 0)


def gates(
    config: DeltaNetConfig, inputs: DeltaInputs, weights: DeltaWeights
) -> tuple[Array, Array]:
    """Returns each token's `beta` and `log_decay`."""
    beta = jax.nn.sigmoid(inputs.beta_logits)
    logits = (inputs.step_logits + weights.step_bias).reshape(*beta.shape, config.decays)
    rates = jnp.exp(weights.log_rates)[:, None]
    if config.decay_floor is None:
        return beta, -rates * jax.nn.softplus(logits)
    return beta, config.decay_floor * jax.nn.sigmoid(rates * logits)


def delta_tokens(
    config: DeltaNetConfig, history: list[Array], inputs: DeltaInputs, weights: DeltaWeights
) -> DeltaTokens:
    """Applies the convolution and the gates, and returns the rule's operands.

    `history` has, for each token, the earlier `qkv` that the convolution reaches, in order.
    """

    def unit(x: Array) -> Array:
        x = x.reshape(*x.shape[:-1], config.key_heads, -1)
        return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + UNIT_EPSILON)

    window = zip([*history, inputs.qkv], weights.taps, strict=True)
    mixed = jax.nn.silu(sum(x.astype(jnp.float32) * tap for x, tap in window))
    keys = config.key_heads * config.key_dim
    q, k, v = jnp.split(mixed, [keys, 2 * keys], axis=-1)
    v = v.reshape(*v.shape[:-1], config.value_heads, -1)
    return DeltaTokens(unit(q) * config.key_dim**-0.5, unit(k), v, *gates(config, inputs, weights))


def one_token(state: Array, token: DeltaTokens) -> tuple[Array, Array]:
    """Applies the rule to one token of one head. Returns the new state, and the output."""
    state *= jnp.exp(token.log_decay)[:, None]
    error = token.v - (token.k[:, None] * state).sum(axis=0)
    state += token.k[:, None] * (token.beta * error)[None, :]
    return state, (token.q[:, None] * state).sum(axis=0)


def exact_dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    return jnp.tensordot(a, b, ([axes[0]], [axes[1]]), precision="highest")


def unit_lower_inverse(overlaps: Float[Array, "chunk chunk"]) -> Array:
    """Returns the inverse of 1 + `overlaps`, which is strictly lower triangular.

    It is inverted in blocks that double in size, which is stable where a series in its powers is
    not. The size is a power of 2.
    """
    rows = jax.lax.broadcasted_iota(jnp.int32, overlaps.shape, 0)
    columns = jax.lax.broadcasted_iota(jnp.int32, overlaps.shape, 1)
    inverse = jnp.where(rows == columns, 1, jnp.where(rows >> 1 == columns >> 1, -overlaps, 0))
    for level in range(1, len(overlaps).bit_length() - 1):
        corner = jnp.where((rows >> level) ^ (columns >> level) == 1, overlaps, 0)
        inverse -= exact_dot(exact_dot(inverse, corner, (1, 0)), inverse, (1, 0))
    return inverse


def decayed_products(a: Array, k: Array, decays: Float[Array, "chunk chunk decays"]) -> Array:
    """Returns each row of `a` times each key, as far as that key has decayed by then."""
    if decays.shape[2] == 1:
        return decays[..., 0] * exact_dot(a, k, (1, 1))
    return (a[:, None] * k * decays).sum(axis=2)


def one_chunk(state: Array, tokens: DeltaTokens) -> tuple[Array, Array]:
    """Applies the rule to a run of one head's tokens, as matrix products.

    It returns the new state, and the outputs. The number of tokens is a power of 2.
    """
    q, k, v, beta, log_decay = tokens
    earlier = jnp.tri(len(beta), k=-1, dtype=bool)
    # Summed between each pair: a difference of running sums would lose small decays beside large.
    between = jnp.cumsum(jnp.where(earlier[..., None], log_decay[:, None], 0), axis=0)
    decays = jnp.where(earlier.T[..., None], 0, jnp.exp(between))
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=0))

    # Each token's write depends on those before it, which makes a triangular system.
    overlaps = jnp.where(earlier, beta[:, None] * decayed_products(k, k, decays), 0)
    errors = v - exact_dot(from_start * k, state, (1, 0))
    writes = exact_dot(unit_lower_inverse(overlaps), beta[:, None] * errors, (1, 0))

    output = exact_dot(from_start * q, state, (1, 0))
    output += exact_dot(decayed_products(q, k, decays), writes, (1, 0))
    return from_start[-1][:, None] * state + exact_dot(decays[-1] * k, writes, (0, 0)), output
