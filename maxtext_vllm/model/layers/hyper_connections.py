"""How a layer's branches read several residual streams and write to them, and how the head does."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from maxtext_vllm.backends.xla.elementwise import normalized
from maxtext_vllm.backends.xla.streams import Hidden, StreamWeights, Write, apart, read_streams
from maxtext_vllm.model.architecture import Norm, Streams
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, kernels_of
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

_PARTS = "pre", "post", "res"


def _exact(*shape: int) -> nnx.Variable[Array]:
    return declare(shape, (None,) * len(shape), float32=True)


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

    def _parameters(self) -> tuple[Array, Array, Array]:
        """Returns the matrix, a scale for each kind of logit, and the bias."""
        return self.fn[...], self.scale[...], self.base[...]

    def __call__(self, hidden: Hidden, context: ForwardContext) -> tuple[Array, Write]:
        """Returns the branch's input, and how its output is to be written."""
        config, backend = self.config, context.streams_backend
        matrix, scales, bias = self._parameters()
        scales = scales.repeat(jnp.array(self.sizes), total_repeat_length=len(bias))
        weights = StreamWeights(matrix, scales, bias)
        read, logits = backend.read_streams(config, self.epsilon, hidden, weights)
        _, writes, *mixes = jax.lax.split(logits, self.sizes, hidden.ndim - 1)
        shares = config.magnitude * jax.nn.sigmoid(writes)
        if not mixes:
            return read, Write(shares + config.epsilon)
        return read, Write(shares, backend.sinkhorn(config, apart(mixes[0], config.count)))


class HyperConnectionInParts(HyperConnection):
    """The same, with weights of its own for each kind of logit, and a learned scale in the norm."""

    def _declare(self, width: int) -> None:
        count = self.config.count
        self.mhc_norm = RMSNorm(width, Norm(self.epsilon))
        for part, size in zip(_PARTS, self.sizes, strict=True):
            setattr(self, f"{part}_alpha", _exact(width, size))
            setattr(self, f"{part}_alpha_scale", _exact(1))
            setattr(self, f"{part}_beta", _exact(count, count) if part == "res" else _exact(count))

    def _parameters(self) -> tuple[Array, Array, Array]:
        def of(name: str) -> list[Array]:
            return [getattr(self, f"{part}_{name}")[...] for part in _PARTS]

        matrix = self.mhc_norm.gains[:, None] * jnp.hstack(of("alpha"))
        return matrix, jnp.hstack(of("alpha_scale")), jnp.hstack([x.ravel() for x in of("beta")])


class HyperHead(nnx.Module):
    """Reads the streams once more, for the final norm."""

    def __init__(self, embed_dim: int, config: Streams, norm: Norm) -> None:
        self.config = config
        self.epsilon = norm.epsilon
        self.hc_fn = _exact(config.count * embed_dim, config.count)
        self.hc_base = _exact(config.count)
        self.hc_scale = _exact(1)

    def __call__(self, hidden: Hidden) -> Array:
        weights = StreamWeights(self.hc_fn[...], self.hc_scale[...], self.hc_base[...])
        return read_streams(self.config, self.epsilon, hidden, weights)[0]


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
