"""What every paged-attention kernel is given, and must do."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.eight_bit import EightBit, Quantized


class KVPages(NamedTuple):
    """One layer's KV cache. Each array's first axis counts pages; the rest is the kernel's choice.

    With no `values`, `keys` holds both. Only an 8-bit cache has `scales`. No kernel sees `history`,
    where a layer with n-gram embeddings keeps a sequence's last inputs beside its state.
    """

    keys: Any
    values: Any = None
    scales: Any = None
    history: Any = None


class PagedAttention(Hashable, Protocol):
    """A paged attention kernel. It must be hashable: it is part of a compiled program's key."""

    @property
    def name(self) -> str: ...

    @property
    def page_size(self) -> int: ...

    @property
    def writes_first(self) -> bool:
        """Returns whether a sequence may read a page that another fills in the same call."""

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        """Returns the shape and dtype of one page of each array."""

    def __call__(
        self,
        config: AttentionConfig,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"] | None,
        v: Float[Array, "tokens kv_heads dim"] | None,
        sinks: Float[Array, " heads"] | None,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Float[Array, "tokens heads value_dim"], KVPages]:
        """Writes the new keys and values, and attends. With no `v`, values lead the keys.

        With no `k`, another layer has written them. Slots past a sequence's length, or that none of
        its new tokens sees, may hold anything, NaN included. So may padding's results.
        A query sees keys up to its own position, or up to `batch.last_visible` if that is given.
        A key that holds NaN must give NaN to the queries that see it, and reach no others.
        """


def quarantine(config: AttentionConfig, k: Array, v: Array | None) -> tuple[Array, Array | None]:
    """Keeps a token that is not finite from the positions before it, and fails those after it.

    A hidden value is multiplied by 0, which does not cancel NaN, but a hidden score is replaced. So
    such a token's value becomes 0, and its key NaN.
    """
    if v is None:
        finite = jnp.isfinite(k).all(axis=-1, keepdims=True)
        is_value = jnp.arange(k.shape[-1]) < value_dim(config)
        return jnp.where(finite, k, jnp.where(is_value, 0, jnp.nan).astype(k.dtype)), None
    finite = jnp.isfinite(k) & jnp.isfinite(v)
    return jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)


def stored_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """Returns the dtype that the cache is stored in.

    16-bit floats are kept as bits: XLA on a CPU would widen the whole cache to update it.
    """
    return jnp.dtype(jnp.uint16 if dtype.itemsize == 2 else dtype)


def token_shape(config: AttentionConfig) -> tuple[int, int, int]:
    """Returns a cached token's shape: (2 for key and value or 1 for both, heads, head size)."""
    if latent := config.latent:
        return 1, 1, latent.kv_rank + latent.rope_dim
    return 1 if config.compressed else 2, config.kv_heads, config.head_dim


def tokens_by_head(config: AttentionConfig, page_size: int, *arrays: Any) -> list[np.ndarray]:
    """Reorders each flat `[tokens, parts, heads, ...]` as `[heads, parts, tokens]`."""
    shape = page_size, *token_shape(config)[:2], -1
    return [array.reshape(shape).swapaxes(0, 2) for array in arrays if array is not None]


def stack_parts(k: Array, v: Array | None) -> Array:
    """Stacks keys and values, so that each token has its `token_shape`."""
    return k[:, None] if v is None else jnp.stack([k, v], axis=1)


def quantize_tokens(tokens: Array, kind: EightBit) -> KVPages:
    """Quantizes `stack_parts` to 8 bits. A key and a value each have a scale for each KV head."""
    quantized = Quantized.of(tokens, (3,), kind)
    return KVPages(quantized.values, scales=quantized.scales[..., 0])


def is_local(config: AttentionConfig) -> bool:
    return bool(config.window or config.chunk)


def first_visible(config: AttentionConfig, positions: Array) -> Array:
    """Returns the oldest key that a query at each position sees."""
    if config.chunk:
        return positions - jax.lax.rem(positions, jnp.asarray(config.chunk, positions.dtype))
    if config.window:
        return jnp.maximum(positions - config.window + 1, 0)
    return jnp.zeros_like(positions)


def value_dim(config: AttentionConfig) -> int:
    return config.latent.kv_rank if config.latent else config.head_dim


def sequences_of_tokens(batch: ForwardBatch) -> Array:
    index = jnp.arange(len(batch.positions))
    return (index[:, None] >= batch.query_start_loc[1:-1]).sum(axis=1)


def slots_of_tokens(batch: ForwardBatch, page_size: int) -> Array:
    """Returns each new token's slot, counted through all pages. Padding's is -1."""
    pages = batch.block_tables[sequences_of_tokens(batch), batch.positions // page_size]
    real = jnp.arange(len(pages)) < batch.query_start_loc[-1]
    return jnp.where(real, pages * page_size + batch.positions % page_size, -1)


def write_tokens(cache: KVPages, tokens: KVPages, batch: ForwardBatch, page_size: int) -> KVPages:
    """Writes new tokens to a cache whose arrays are `[pages, slots, ...]`. Padding is dropped."""
    pages, slots = jnp.divmod(slots_of_tokens(batch, page_size), page_size)
    pages = jnp.where(pages < 0, len(cache.keys), pages)
    return jax.tree.map(
        lambda array, rows: array.at[pages, slots].set(rows, mode="drop"), cache, tokens
    )
