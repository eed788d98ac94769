"""XLA's attention over a cache that someone else has shaped."""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.paged import Pages
from maxtext_vllm.backends.xla.attention import XlaAttention


@dataclasses.dataclass(frozen=True)
class FusedCacheAttention(XlaAttention):
    """A token's keys and then its values fill the start of its slot in one array."""

    def encode(self, k: Array, v: Array | None, pages: Pages) -> Pages:
        slot = pages[0].shape[2:]
        flat = (k if v is None else jnp.stack([k, v], axis=1)).reshape(len(k), -1)
        return (jnp.pad(flat, ((0, 0), (0, math.prod(slot) - flat.shape[1]))).reshape(-1, *slot),)

    def decode(self, config: AttentionConfig, stored: Pages, dtype: jnp.dtype) -> Pages:
        shapes = [page.shape[1:] for page in self.page(config, dtype)]
        flat = stored[0].reshape(*stored[0].shape[:2], -1)[
            ..., : len(shapes) * math.prod(shapes[0])
        ]
        return tuple(jnp.unstack(flat.reshape(*flat.shape[:2], len(shapes), *shapes[0]), axis=2))
