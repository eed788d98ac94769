"""The arithmetic of hyper-connections, in float32. The streams lie end to end in the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import normalized
from maxtext_vllm.backends.xla.matmul import matmul
from maxtext_vllm.model.architecture import Streams

type Hidden = Float[Array, "*tokens streams*embed"]


def apart(hidden: Hidden, count: int) -> Float[Array, "*tokens streams embed"]:
    return hidden.reshape(*hidden.shape[:-1], count, -1)


class StreamWeights(NamedTuple):
    """Give logits from the normed streams. The first one for each stream weighs its reading."""

    matrix: Float[Array, "streams*embed logits"]
    scales: Float[Array, " logits"]
    bias: Float[Array, " logits"]


class Write(NamedTuple):
    """A branch's output joins each stream by `weights`, after `mixing` [from, to] if given."""

    weights: Float[Array, "*tokens streams"]
    mixing: Float[Array, "*tokens streams streams"] | None = None


def read_streams(
    streams: Streams, norm_epsilon: float, hidden: Hidden, weights: StreamWeights
) -> tuple[Float[Array, "*tokens embed"], Float[Array, "*tokens logits"]]:
    """Returns the weighted sum of the streams, and all the logits."""
    products = matmul(normalized(hidden, norm_epsilon), weights.matrix)
    logits = products * weights.scales + weights.bias
    shares = jax.nn.sigmoid(logits[..., : streams.count, None]) + streams.epsilon
    return (shares * apart(hidden, streams.count)).sum(axis=-2).astype(hidden.dtype), logits


def write_streams(hidden: Hidden, output: Float[Array, "*tokens embed"], write: Write) -> Hidden:
    streams = apart(hidden, write.weights.shape[-1]).astype(jnp.float32)
    if write.mixing is not None:
        streams = (write.mixing[..., None] * streams[..., None, :]).sum(axis=-3)
    streams += write.weights[..., None] * output[..., None, :]
    return streams.reshape(hidden.shape).astype(hidden.dtype)


def sinkhorn(streams: Streams, logits: Array, rows: int = -2, columns: int = -1) -> Array:
    """Returns positive matrices whose rows and columns, in those axes, sum to about 1."""

    def shares(x: Array, axis: int) -> Array:
        return x / (x.sum(axis, keepdims=True) + streams.epsilon)

    first = shares(jax.nn.softmax(logits, columns) + streams.epsilon, rows)
    balanced: Array = jax.lax.fori_loop(
        1, streams.iterations, lambda _, x: shares(shares(x, columns), rows), first
    )
    return balanced
