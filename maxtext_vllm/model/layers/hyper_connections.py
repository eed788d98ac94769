"""How a branch of a layer reads several residual streams and writes to them, and how the head does.

The streams lie end to end in the last axis. Their weights are computed in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import normalized
from maxtext_vllm.backends.xla.matmul import matmul
from maxtext_vllm.model.architecture import Norm, Streams
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, kernels_of
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

type Hidden = Float[Array, "*tokens streams*embed"]

_PARTS = "pre", "post", "res"


def apart(hidden: Hidden, count: int) -> Float[Array, "*tokens streams embed"]:
    return hidden.reshape(*hidden.shape[:-1], count, -1)


class Write(NamedTuple):
    """Adds a branch's output to each stream by `weights`, after `mixing` [from, to] if given."""

    weights: Float[Array, "*tokens streams"]
    mixing: Float[Array, "*tokens streams streams"] | None = None

    def __call__(self, hidden: Hidden, output: Float[Array, "*tokens embed"]) -> Hidden:
        streams = apart(hidden, self.weights.shape[-1]).astype(jnp.float32)
        if self.mixing is not None:
            streams = (self.mixing[..., None] * streams[..., None, :]).sum(axis=-3)
        streams += self.weights[..., None] * output[..., None, :]
        return streams.reshape(hidden.shape).astype(hidden.dtype)


def _exact(*shape: int) -> nnx.Variable[Array]:
    return declare(shape, (None,) * len(shape), float32=True)


def _read(config: Streams, hidden: Hidden, logits: Float[Array, "*tokens streams"]) -> Array:
    weights = jax.nn.sigmoid(logits) + config.epsilon
    return (weights[..., None] * apart(hidden, config.count)).sum(axis=-2).astype(hidden.dtype)


class HyperConnection(nnx.Module):
    """One projection of the normed streams gives the logits for reading, writing and mixing."""

    def __init__(self, embed_dim: int, config: Streams, norm: Norm) -> None:
        self.config = config
        self.epsilon = norm.epsilon
        self.sizes = (config.count,) * 2 + (config.count**2,) * (config.kind == "sinkhorn")
        self._declare(config.count * embed_dim)

    def _declare(self, width: int) -> None:
        self.fn = _exact(width, sum(self.sizes))
        self.base = _exact(sum(self.sizes))
        self.scale = _exact(len(self.sizes))

    def _logits(self, hidden: Hidden) -> list[Array]:
        products = matmul(normalized(hidden, self.epsilon), self.fn[...])
        scales = self.scale[...].repeat(jnp.array(self.sizes), total_repeat_length=sum(self.sizes))
        return list(jax.lax.split(products * scales + self.base[...], self.sizes, hidden.ndim - 1))

    def __call__(self, hidden: Hidden, context: ForwardContext) -> tuple[Array, Write]:
        """Returns the branch's input, and how its output is to be written."""
        config = self.config
        reads, writes, *mixes = self._logits(hidden)
        weights = config.magnitude * jax.nn.sigmoid(writes)
        if not mixes:
            return _read(config, hidden, reads), Write(weights + config.epsilon)
        mixing = context.sinkhorn(config, apart(mixes[0], config.count))
        return _read(config, hidden, reads), Write(weights, mixing)


class HyperConnectionInParts(HyperConnection):
    """The same, with weights of its own for each kind of logit, and a learned scale in the norm."""

    def _declare(self, width: int) -> None:
        count = self.config.count
        self.mhc_norm = RMSNorm(width, Norm(self.epsilon))
        for part, size in zip(_PARTS, self.sizes, strict=True):
            setattr(self, f"{part}_alpha", _exact(width, size))
            setattr(self, f"{part}_alpha_scale", _exact(1))
            setattr(self, f"{part}_beta", _exact(count, count) if part == "res" else _exact(count))

    def _logits(self, hidden: Hidden) -> list[Array]:
        def of(name: str) -> list[Array]:
            return [getattr(self, f"{part}_{name}")[...] for part in _PARTS]

        products = matmul(self.mhc_norm(hidden.astype(jnp.float32)), jnp.hstack(of("alpha")))
        parts = jax.lax.split(products, self.sizes, hidden.ndim - 1)
        triples = zip(parts, of("alpha_scale"), of("beta"), strict=True)
        return [part * scale + base.ravel() for part, scale, base in triples]


class HyperHead(nnx.Module):
    """Reads the streams once more, for the final norm."""

    def __init__(self, embed_dim: int, config: Streams, norm: Norm) -> None:
        self.config = config
        self.epsilon = norm.epsilon
        self.hc_fn = _exact(config.count * embed_dim, config.count)
        self.hc_base = _exact(config.count)
        self.hc_scale = _exact(1)

    def __call__(self, hidden: Hidden) -> Array:
        products = matmul(normalized(hidden, self.epsilon), self.hc_fn[...])
        return _read(self.config, hidden, products * self.hc_scale[...] + self.hc_base[...])


class StreamNorm(RMSNorm):
    """Normalizes each stream alone."""

    def __init__(self, embed_dim: int, count: int, config: Norm) -> None:
        super().__init__(count * embed_dim, config)
        self.count = count

    def __call__(self, x: Hidden) -> Hidden:
        units = normalized(apart(x, self.count), self.config.epsilon).reshape(x.shape)
        return (units * self.gains).astype(x.dtype)


class GatedRead(nnx.Module):
    """The mean of the normed streams, with a gate on each number."""

    matrices = kernels_of("down"), kernels_of("up")

    def __init__(self, embed_dim: int, config: Streams) -> None:
        self.count = config.count
        width = (config.count * embed_dim,)
        self.down = Dense(width, (config.rank,), ("embed", None))
        self.up = Dense((config.rank,), width, (None, "embed"))

    def __call__(self, normed: Hidden, num_tokens: Array | None = None) -> Array:
        narrow = jax.nn.silu(self.down(normed, num_tokens) / self.count)
        gates = jax.nn.sigmoid(self.up(narrow, num_tokens).astype(jnp.float32))
        return apart(gates * normed, self.count).mean(axis=-2).astype(normed.dtype)


class GatedConnection(nnx.Module):
    def __init__(self, embed_dim: int, config: Streams, norm: Norm) -> None:
        self.config = config
        self.norm = StreamNorm(embed_dim, config.count, norm)
        self.read = GatedRead(embed_dim, config)
        self.write = Dense((config.count * embed_dim,), (config.count,), ("embed", None))

    def __call__(self, hidden: Hidden, context: ForwardContext) -> tuple[Array, Write]:
        normed = self.norm(hidden)
        logits = self.write(normed, in_float32=True) / self.config.count
        weights = self.config.magnitude * jax.nn.sigmoid(logits)
        return self.read(normed, context.num_tokens), Write(weights)


def connection(embed_dim: int, config: Streams, norm: Norm) -> nnx.Module:
    if config.kind == "gated":
        return GatedConnection(embed_dim, config, norm)
    kind = HyperConnectionInParts if config.stored_in_parts else HyperConnection
    return kind(embed_dim, config, norm)
