"""Pools runs of tokens into entries: from a list of each run's tokens, or along whole sequences."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.backends.xla.dense_attention import MASKED
from maxtext_vllm.model.architecture import Pooling


def _values_and_gates(pooling: Pooling, inputs: Array) -> tuple[Array, Array]:
    """Splits the inputs: all the values, and then their gates if there are any."""
    inputs = inputs.astype(jnp.float32)
    values, gates = jnp.split(inputs, 2, -1) if pooling.gated else (inputs, jnp.zeros_like(inputs))
    return values, gates


def pooled(
    pooling: Pooling,
    inputs: Float[Array, "entries reach width"],
    present: Bool[Array, "entries reach"],
) -> Float[Array, "entries dim"]:
    """Returns each entry, from the inputs of the tokens in its reach, oldest first."""

    def own_halves(x: Array) -> Array:
        before, own = (jnp.split(each, 2, axis=2) for each in jnp.split(x, 2, axis=1))
        return jnp.concatenate([before[0], own[1]], axis=1)

    values, gates = _values_and_gates(pooling, inputs)
    if pooling.overlap:
        values, gates = own_halves(values), own_halves(gates)
    return (jax.nn.softmax(jnp.where(present[..., None], gates, MASKED), axis=1) * values).sum(1)


class _Partial(NamedTuple):
    """The mean of some tokens by a softmax, and the logarithm of that softmax's denominator."""

    mean: Array
    log_total: Array

    def joined(self, other: "_Partial", tokens: Int[Array, " length"]) -> "_Partial":
        """Returns each row joined with the `other`'s row at `tokens`, unless that is -1."""
        mean = jnp.where(tokens[:, None] < 0, 0, other.mean[tokens])
        log_total = jnp.where(tokens[:, None] < 0, MASKED, other.log_total[tokens])
        share = jax.nn.sigmoid(log_total - self.log_total)
        return _Partial(
            self.mean + share * (mean - self.mean), jnp.logaddexp(self.log_total, log_total)
        )


def pooled_along(
    pooling: Pooling,
    inputs: Float[Array, "length width"],
    depths: Int[Array, " length"],
    ancestors: Int[Array, "length ages"],
) -> Float[Array, "length dim"]:
    """Returns, at each token that ends a stride, its entry. The other rows mean nothing.

    `ancestors` has the token itself and at least `stride` before it, or -1. Each round doubles the
    run that a token has pooled, so branches of a prefix tree need no list of their own.
    """
    partial = _Partial(*_values_and_gates(pooling, inputs))
    for level in range((pooling.stride - 1).bit_length()):
        in_run = depths % pooling.stride >= 2**level
        partial = partial.joined(partial, jnp.where(in_run, ancestors[:, 2**level], -1))
    if not pooling.overlap:
        return partial.mean
    for_next, own = map(_Partial, *(jnp.split(x, 2, axis=1) for x in partial))
    return own.joined(for_next, ancestors[:, pooling.stride]).mean
