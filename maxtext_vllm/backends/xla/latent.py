"""The two forms of latent attention, which give the same result.

*Expanded*, each head has keys and values of its own. *Absorbed*, all heads attend to the compressed
vector that the cache holds, and its expansion moves to the queries and the output. That reads far
less, but has 3.4 times the arithmetic in DeepSeek's shapes.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.quant.base import Arrays, FloatLinearMethod

type UpKernel = Float[Array, "kv_rank heads nope_dim+value_dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UpByHead:
    """An `UpKernel` as the absorbed form multiplies by it: two matrices for each head."""

    to_latent: Arrays
    to_values: Arrays
    method: FloatLinearMethod = dataclasses.field(metadata={"static": True})
    value_dim: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, up: UpKernel, value_dim: int, method: FloatLinearMethod) -> "UpByHead":
        keys, values = jnp.split(up.swapaxes(0, 1), [-value_dim], axis=-1)
        return cls(method.prepare(keys.mT, 1), method.prepare(values, 1), method, value_dim)

    def product(self, x: Float[Array, "tokens heads depth"], arrays: Arrays, width: int) -> Array:
        tokens, heads, depth = x.shape
        rows = x.swapaxes(0, 1).reshape(-1, depth)
        (y,) = self.method.grouped_matmul(rows, arrays, [width], jnp.full(heads, tokens))
        return y.reshape(heads, tokens, width).swapaxes(0, 1)


class LatentHeads(NamedTuple):
    """A layer's queries, and its one key: the compressed vector, and then the part with RoPE."""

    q_nope: Float[Array, "*tokens heads nope_dim"]
    q_rope: Float[Array, "*tokens heads rope_dim"]
    key: Float[Array, "*tokens 1 kv_rank+rope_dim"]

    @property
    def _rank(self) -> int:
        return self.key.shape[-1] - self.q_rope.shape[-1]

    def expanded(self, expand: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        """Returns the queries, keys and values. `expand` multiplies by the `UpKernel`."""
        compressed, k_rope = jnp.split(self.key, [self._rank], axis=-1)
        k_nope, v = jnp.split(expand(compressed[..., 0, :]), [self.q_nope.shape[-1]], axis=-1)
        k = jnp.concatenate([k_nope, jnp.broadcast_to(k_rope, self.q_rope.shape)], axis=-1)
        return jnp.concatenate([self.q_nope, self.q_rope], axis=-1), k, v

    def absorbed_queries(
        self, up: UpKernel | UpByHead
    ) -> Float[Array, "*tokens heads kv_rank+rope_dim"]:
        if isinstance(up, UpByHead):
            absorbed = up.product(self.q_nope, up.to_latent, self._rank)
        else:
            absorbed = einsum("...hd,rhd->...hr", self.q_nope, up[..., : self.q_nope.shape[-1]])
        return jnp.concatenate([absorbed.astype(self.q_rope.dtype), self.q_rope], axis=-1)

    def expanded_output(self, up: UpKernel | UpByHead, absorbed: Array) -> Array:
        if isinstance(up, UpByHead):
            return up.product(absorbed, up.to_values, up.value_dim).astype(absorbed.dtype)
        # With the heads anywhere but first in the result, a CPU would transpose the kernel.
        output = einsum("...hr,rhd->h...d", absorbed, up[..., self.q_nope.shape[-1] :])
        return jnp.moveaxis(output, 0, -2).astype(absorbed.dtype)
