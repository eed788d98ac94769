"""The rows that a pass takes in place of its tokens' embeddings, and how it is told of them."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.vision.architecture import MediaConfig, TowerConfig
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.runtime.batching import GivenRows, SequenceChunk, StepInputs, padded
from maxtext_vllm.runtime.sharding_plan import ShardingPlan


@dataclasses.dataclass(frozen=True)
class MediaLimits:
    """With no `tower`, embeddings come only from the host. The sizes count the decoder's tokens."""

    config: MediaConfig
    tower: TowerConfig | None = None
    cached_rows: int = 0
    longest_frame: int = 0
    images: ImageTable | None = None  # A trainer's, whose ids a prompt may hold.


class EncoderCache:
    """One array of rows on every device, so that a tower's output never visits the host.

    Its first `scratch` rows hold, for one pass, those that the host gives.
    """

    def __init__(
        self, limits: MediaLimits, scratch: int, plan: ShardingPlan, dtype: jnp.dtype
    ) -> None:
        self.config = limits.config
        self._scratch = scratch
        self._plan = plan
        shape = scratch + limits.cached_rows, limits.config.width
        self.shape = jax.ShapeDtypeStruct(shape, dtype, sharding=plan.sharding())
        self.free()

    @property
    def nbytes(self) -> int:
        return self.shape.size * self.shape.dtype.itemsize

    def free(self) -> None:
        self.table: Any = None
        self.clear()

    def ensure_allocated(self) -> None:
        if self.table is None:
            self.table = jnp.zeros_like(self.shape, device=self.shape.sharding)

    def clear(self) -> None:
        self._rows: dict[Hashable, np.ndarray] = {}  # The oldest first.
        self._unused = np.arange(self._scratch, self.shape.shape[0], dtype=np.int32)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._rows

    def drop(self, key: Hashable) -> None:
        if key in self._rows:
            self._unused = np.append(self._unused, self._rows.pop(key))

    def reserve(self, key: Hashable, count: int, keep: Collection[Hashable]) -> np.ndarray:
        """Returns rows for a new entry. It drops the oldest outside `keep` if there are too few."""
        while len(self._unused) < count:
            self.drop(next(old for old in self._rows if old not in keep))
        self._rows[key], self._unused = np.split(self._unused, [count])
        return self._rows[key]

    def with_media(self, inputs: StepInputs, chunks: Sequence[SequenceChunk]) -> StepInputs:
        """Returns a pass's inputs with its chunks' embeddings. Text alone is left as it is."""
        size = len(inputs.batch.positions)
        rows, from_host = self._rows_of(chunks, size)
        moves_rope = self.config.rope_axes and any(chunk.spans for chunk in chunks)
        if rows.max() < 0 and not moves_rope:
            return inputs
        self.ensure_allocated()
        if from_host is not None:
            self.write_scratch(from_host)
        return self._completed(inputs, chunks, rows)

    def with_empty_media(self, inputs: StepInputs) -> StepInputs:
        """Returns inputs of the form that `with_media` gives, for compiling."""
        return self._completed(inputs, (), padded([], len(inputs.batch.positions), -1))

    def write_scratch(self, values: np.ndarray) -> None:
        self.table = _scratch_writer(self._plan)(self.table, values)

    def _rows_of(
        self, chunks: Sequence[SequenceChunk], size: int
    ) -> tuple[Int[np.ndarray, " tokens"], np.ndarray | None]:
        rows = padded([], size, -1)
        from_host = None
        offset = 0
        for chunk in chunks:
            stop = chunk.start + len(chunk.token_ids)
            for span in chunk.spans.within(chunk.start, stop) if chunk.spans else ():
                places = np.arange(span.start, span.stop) - chunk.start + offset
                own = slice(span.first_row, span.first_row + len(places))
                if isinstance(span.source, np.ndarray):
                    if from_host is None:
                        from_host = np.zeros((size, self.config.width), self.shape.dtype)
                    from_host[places, : span.source.shape[1]] = span.source[own]
                    rows[places] = places
                else:
                    rows[places] = self._rows[span.source][own]
            offset += len(chunk.token_ids)
        return rows, from_host

    def _completed(
        self, inputs: StepInputs, chunks: Sequence[SequenceChunk], rows: np.ndarray
    ) -> StepInputs:
        batch: Any = inputs.batch
        rope = np.repeat(batch.positions[:, None], 3, axis=1) if self.config.rope_axes else None
        last = batch.positions.copy() if self.config.two_way else None
        for chunk, offset in zip(chunks, batch.query_start_loc, strict=False):
            own = slice(offset, offset + len(chunk.token_ids))
            extent = chunk.start, chunk.start + len(chunk.token_ids)
            if chunk.spans and rope is not None:
                rope[own] = chunk.spans.rope_positions(*extent)
            if chunk.spans and last is not None:
                last[own] = chunk.spans.last_visible(*extent)
        token_ids = np.where(rows < 0, batch.token_ids, np.int32(self.config.filler))
        batch = batch._replace(token_ids=token_ids, rope_positions=rope, last_visible=last)
        table = self.shape if self.table is None else self.table
        return inputs._replace(batch=batch, given=GivenRows(rows, table, self.config))


@functools.cache
def _scratch_writer(plan: ShardingPlan) -> jax.stages.Wrapped:
    def write(table: Array, values: Float[Array, "tokens width"]) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(table, values, 0, axis=0)

    return jax.jit(write, donate_argnums=0, out_shardings=plan.sharding())
