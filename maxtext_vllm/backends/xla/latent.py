"""The two forms of latent attention, which give the same result.

*Expanded*, each head has keys and values of its own. *Absorbed*, all heads attend to the compressed
vector that the cache holds, and its expansion moves to the queries and the output. That reads far
less, but has 3.4 times the arithmetic in DeepSeek's shapes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.matmul import einsum

type UpKernel = Float[Array, "kv_rank heads nope_dim+value_dim"]


class LatentHeads(NamedTuple):
    """A layer's queries, and its one key: the compressed vector, and then the part with RoPE."""

    q_nope: Float[Array, "*tokens heads nope_dim"]
    q_rope: Float[Array, "*tokens heads rope_dim"]
    key: Float[Array, "*tokens 1 kv_rank+rope_dim"]

    def expanded(self, expand: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        """Returns the queries, keys and values. `expand` multiplies by the `UpKernel`."""
        rank = self.key.shape[-1] - self.q_rope.shape[-1]
        compressed, k_rope = jnp.split(self.key, [rank], axis=-1)
        k_nope, v = jnp.split(expand(compressed[..., 0, :]), [self.q_nope.shape[-1]], axis=-1)
        k = jnp.concatenate([k_nope, jnp.broadcast_to(k_rope, self.q_rope.shape)], axis=-1)
        return jnp.concatenate([self.q_nope, self.q_rope], axis=-1), k, v

    def absorbed_queries(self, up: UpKernel) -> Float[Array, "*tokens heads kv_rank+rope_dim"]:
        absorbed = einsum("...hd,rhd->...hr", self.q_nope, up[..., : self.q_nope.shape[-1]])
        return jnp.concatenate([absorbed.astype(self.q_rope.dtype), self.q_rope], axis=-1)

    def expanded_output(self, up: UpKernel, absorbed: Array) -> Array:
        # With the heads anywhere but first in the result, a CPU would transpose the kernel.
        output = einsum("...hr,rhd->h...d", absorbed, up[..., self.q_nope.shape[-1] :])
        return jnp.moveaxis(output, 0, -2).astype(absorbed.dtype)
