"""XLA's attention over a cache that someone else has shaped."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.paged import KVPages, stack_parts, token_shape
from maxtext_vllm.backends.xla.attention import XlaAttention
from maxtext_vllm.model.architecture import AttentionConfig


@dataclasses.dataclass(frozen=True)
class FusedCacheAttention(XlaAttention):
    """A token's keys and then its values fill the start of its slot in one array."""

    slot: tuple[int, ...] = dataclasses.field(kw_only=True)  # Its shape, on one device.

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        return KVPages(jax.ShapeDtypeStruct((self.page_size, *self.slot), dtype))

    def encode(self, k: Array, v: Array | None, cache: KVPages) -> KVPages:
        flat = stack_parts(k, v).reshape(len(k), -1)
        padding = math.prod(self.slot) - flat.shape[1]
        return KVPages(jnp.pad(flat, ((0, 0), (0, padding))).reshape(-1, *self.slot))

    def decode(self, config: AttentionConfig, stored: KVPages, dtype: jnp.dtype) -> KVPages:
        shape = token_shape(config)
        slots = stored.keys.shape[:2]
        flat = stored.keys.reshape(*slots, -1)[..., : math.prod(shape)]
        return KVPages(*jnp.unstack(flat.reshape(*slots, *shape), axis=2))
