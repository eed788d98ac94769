"""What every paged-attention back end is given, and must do."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import AttentionConfig

type Pages = tuple[Array, ...]
"""One layer's cache. Each array's first axis counts pages; the rest is the back end's choice."""


class RaggedBatch(NamedTuple):
    """Runs of new tokens from several sequences, end to end and then padded.

    Sequence s owns tokens `starts[s]:starts[s + 1]`, the last of its `lengths[s]` so far. Prefill,
    chunks, prefix hits and decode differ only in those numbers. Unused sequences are empty.
    """

    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    starts: Int[Array, " sequences_and_end"]
    lengths: Int[Array, " sequences"]
    page_table: Int[Array, "sequences pages"]


class PagedAttention(Hashable, Protocol):
    """Implementations are hashable: they are part of a compiled program's key."""

    @property
    def name(self) -> str: ...

    @property
    def writes_first(self) -> bool:
        """Whether a sequence may read a page that another fills in the same call."""

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
        """One page of each of a layer's arrays."""

    def __call__(
        self,
        config: AttentionConfig,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"] | None,
        sinks: Float[Array, " heads"] | None,
        pages: Pages,
        batch: RaggedBatch,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pages]:
        """Writes the new keys and values, and attends.

        Slots past a sequence's length may hold anything, NaN included.
        """


def stored_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """16-bit floats are kept as bits: XLA on a CPU would widen the whole pool to update it."""
    return jnp.dtype(jnp.uint16 if dtype.itemsize == 2 else dtype)
