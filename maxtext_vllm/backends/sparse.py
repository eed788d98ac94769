"""How a layer with sparse attention lays out its pages, on every back end.

A page is a run of short *lines*. Each kind of vector that the layer keeps has a `Region` of them.
A vector's *address* is its first line, counted through all pages, and -1 stands for none. So a
kernel needs only the lines and a list of addresses for each query.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from maxtext_vllm.backends.paged import KVPages, sequences_of_tokens, stored_dtype, token_shape
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

type Lines = Shaped[Array, "lines line"]
type Kind = Literal["tokens", "entries", "entry inputs", "index keys", "index inputs"]

_LINES_IN_TILE = 16  # With whole tiles in a page, a TPU too can join the pages with no copy.


class Region(NamedTuple):
    """Has a vector for each `stride` tokens, in the page of the last of them."""

    first: int  # Its first line within a page.
    width: int
    span: int  # The lines that a vector takes.
    stride: int
    page_size: int
    table_page_size: (
        int  # The tables have a column for each page of this size, or of a smaller one.
    )
    page_lines: int = 0
    apart: bool = False  # It goes by the batch's `entry_tables`.

    @property
    def end(self) -> int:
        return self.first + cdiv(self.page_size, self.stride) * self.span

    def tables(self, batch: ForwardBatch) -> Int[Array, "sequences pages"]:
        return (
            batch.block_tables
            if batch.entry_tables is None or not self.apart
            else batch.entry_tables
        )

    def addresses(self, batch: ForwardBatch, sequences: Array, indices: Array) -> Array:
        """Returns where each sequence has its vectors of these indices. A negative one is none."""
        last = (jnp.maximum(indices, 0) + 1) * self.stride - 1
        pages = self.tables(batch).at[sequences[..., None], last // self.page_size].get(mode="clip")
        within = self.first + last % self.page_size // self.stride * self.span
        return jnp.where(indices < 0, -1, pages * self.page_lines + within)

    def most(self, batch: ForwardBatch) -> int:
        """Returns a bound on a sequence's vectors."""
        return max(batch.block_tables.shape[1] * self.table_page_size // self.stride, 1)

    def counts(self, batch: ForwardBatch) -> Int[Array, " tokens"]:
        """Returns how many vectors each token sees. Padding sees none."""
        return (real_positions(batch) + 1) // self.stride

    def written(
        self, lines: Lines, batch: ForwardBatch, vectors: Float[Array, "tokens width"]
    ) -> Lines:
        """Returns the lines with the vector of each token that ends a stride."""
        closes = (real_positions(batch) + 1) % self.stride == 0
        indices = jnp.where(closes, self.counts(batch) - 1, -1)
        addresses = self.addresses(batch, sequences_of_tokens(batch), indices[:, None])
        padded = jnp.pad(vectors, ((0, 0), (0, self.span * lines.shape[1] - self.width)))
        stored = jax.lax.bitcast_convert_type(padded, lines.dtype).reshape(
            len(padded), self.span, -1
        )
        return overwritten(lines, addresses[:, 0], stored)


def overwritten(array: Array, starts: Int[Array, " runs"], runs: Array) -> Array:
    """Returns the array with runs of rows put in place. A start of -1 drops its run."""
    if len(runs) == 1:  # XLA would update a slice, fuse that twice, and so copy the array.
        starts, runs = jnp.append(starts, -1), jnp.concatenate([runs, runs])
    axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, runs.ndim)), (), (0,))
    return jax.lax.scatter(array, starts[:, None], runs, axes, mode="drop")


def real_positions(batch: ForwardBatch) -> Int[Array, " tokens"]:
    """Returns the tokens' positions, with -1 for padding."""
    real = jnp.arange(len(batch.positions)) < batch.query_start_loc[-1]
    return jnp.where(real, batch.positions, -1)


def read(lines: Lines, addresses: Array, width: int, dtype: jnp.dtype) -> Float[Array, "... width"]:
    """Returns the vectors at these addresses, with zeros for none."""
    axes = jax.lax.GatherDimensionNumbers((addresses.ndim, addresses.ndim + 1), (), (0,))
    sizes = cdiv(width, lines.shape[1]), lines.shape[1]
    stored = jax.lax.gather(lines, addresses[..., None], axes, sizes, mode="clip")
    stored = stored.reshape(*addresses.shape, -1)[..., :width]
    if not jnp.issubdtype(stored.dtype, jnp.floating):
        stored = jax.lax.bitcast_convert_type(stored, dtype)
    return jnp.where(addresses[..., None] < 0, 0, stored)


def token_width(config: AttentionConfig) -> int:
    parts, kv_heads, dim = token_shape(config)
    return parts * kv_heads * dim


@dataclasses.dataclass(frozen=True)
class SparsePages:
    """With an `entry_page_size`, a page holds either recent tokens or compressed entries."""

    name: str
    page_size: int
    line: int
    entry_page_size: int | None = None
    writes_first = True

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        shape = self.regions(config)["tokens"].page_lines, self.line
        return KVPages(jax.ShapeDtypeStruct(shape, stored_dtype(dtype)))

    def regions(self, config: AttentionConfig) -> dict[Kind, Region]:
        regions = {}
        ends = {False: 0, True: 0}
        for kind, (width, stride) in _vectors(config).items():
            own = self.entry_page_size if kind in ("entries", "index keys") else None
            apart, span = bool(own), cdiv(width, self.line)
            regions[kind] = Region(
                ends[apart], width, span, stride, own or self.page_size, self.page_size, apart=apart
            )
            ends[apart] = regions[kind].end
        lines = cdiv(max(ends.values()), _LINES_IN_TILE) * _LINES_IN_TILE
        return {kind: region._replace(page_lines=lines) for kind, region in regions.items()}


def _vectors(config: AttentionConfig) -> dict[Kind, tuple[int, int]]:
    """Returns the width and the stride of each kind of vector that a layer keeps."""
    vectors: dict[Kind, tuple[int, int]] = {"tokens": (token_width(config), 1)}
    if config.compressed and (pooling := config.compressed.pooling):
        vectors["entries"] = config.head_dim, pooling.stride
        vectors["entry inputs"] = pooling.input_width(config.head_dim), 1
    if (indexer := config.indexer) and not indexer.borrowed:
        vectors["index keys"] = indexer.dim, indexer.stride
        if indexer.pooling:
            vectors["index inputs"] = indexer.pooling.input_width(indexer.dim), 1
    return vectors
