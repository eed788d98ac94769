"""Hyper-connections on a TPU. Reading and writing each pass over the streams once."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from maxtext_vllm.backends.xla import streams as plain
from maxtext_vllm.backends.xla.streams import Hidden, StreamWeights, Write
from maxtext_vllm.compat.tokamax import hyper_connections
from maxtext_vllm.model.architecture import Streams
from maxtext_vllm.utils.integers import cdiv

_LANES = 128
_SINKHORN_TOKENS = 512


def serves(hidden: Hidden, count: int) -> bool:
    return hidden.dtype == jnp.bfloat16 and hidden.shape[-1] % (count * _LANES) == 0


def read_streams(
    streams: Streams, norm_epsilon: float, hidden: Hidden, weights: StreamWeights
) -> tuple[Array, Array]:
    # The kernel counts the streams by its columns, which must include those for mixing.
    count, columns = streams.count, len(weights.bias)
    missing = count * (count + 2) - columns
    products, squares, read = hyper_connections.read(
        hidden,
        jnp.pad(weights.matrix.T, ((0, missing), (0, 0))),
        weights.scales[0],
        jnp.pad(weights.bias, (0, missing)),
        norm_epsilon,
        streams.epsilon,
    )
    products = products[:, :columns] * jax.lax.rsqrt(squares / hidden.shape[-1] + norm_epsilon)
    return read, products * weights.scales + weights.bias


def write_streams(hidden: Hidden, output: Array, write: Write) -> Hidden:
    assert write.mixing is not None
    return hyper_connections.write(hidden, output, write.weights, write.mixing)


def sinkhorn(streams: Streams, logits: Array) -> Array:
    """Takes all the rounds in one kernel, with the tokens along the lanes."""

    def kernel(given: Array, balanced: Array) -> None:
        balanced[...] = plain.sinkhorn(streams, given[...], rows=0, columns=1)

    across = jnp.moveaxis(logits, 0, -1)
    tokens = min(len(logits), _SINKHORN_TOKENS)
    block = pl.BlockSpec((*across.shape[:2], tokens), lambda index: (0, 0, index))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(across.shape, across.dtype),
        grid=(cdiv(len(logits), tokens),),
        in_specs=[block],
        out_specs=block,
        name="sinkhorn",
    )
    return jnp.moveaxis(call(across), -1, 0)
