"""Where the columns of logits lie, and how the devices that share them combine what they find.

A stage of sampling is written once, for one device's columns. On one device every method here does
nothing, or what the stage would have done itself.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from maxtext_vllm.runtime.sharding_plan import WIDE, ShardingPlan
from maxtext_vllm.utils.integers import cdiv

BUCKET = 256
"""Token t is in bucket t // BUCKET on any number of devices, since a seed's meaning rests on it."""

type Buckets = Float[Array, "rows buckets size"]


@dataclasses.dataclass(frozen=True)
class WholeVocab:
    """Each device has every column."""

    def size(self, columns: int) -> int:
        """Returns how many of the logits' columns are tokens."""
        return columns

    def on_each_device(self, stage: Callable[..., Any], gives_logits: bool) -> Callable[..., Any]:
        """Wraps `stage` to run on each device.

        `stage` takes a device's logits, and then arrays that every device has whole.
        """
        return stage

    def sum(self, x: Array) -> Array:
        return x

    def sum_each(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def max(self, x: Array) -> Array:
        return x

    def count(self, where: Array) -> Int[Array, " rows"]:
        """Counts the tokens of each row for which `where` is true."""
        return where.sum(axis=-1, dtype=jnp.int32)

    def own_bits(self, words: Array, width: int) -> Array:
        """Unpacks the bits of this device's tokens."""
        return _bits(words)[:, :width]

    def own_columns(self, tokens: Array, width: int) -> Array:
        """Returns the tokens' columns on this device. Another device's token is out of range."""
        return tokens

    def take(self, values: Array, tokens: Int[Array, "rows n"]) -> Float[Array, "rows n"]:
        return jnp.take_along_axis(values, tokens, axis=-1)

    def merge_best(self, values: Array, columns: Array, k: int) -> tuple[Array, Array]:
        """Gives the best k values and their tokens, from each device's own best."""
        return values, columns

    def buckets(self, logits: Array) -> Buckets:
        """Gives the buckets that this device has tokens of, with -inf for the tokens it lacks."""
        padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % BUCKET)), constant_values=-jnp.inf)
        return padded.reshape(len(logits), -1, BUCKET)

    def bucket_maxima(self, own: Array) -> Float[Array, "rows buckets"]:
        """Gives a value for every bucket, from each device's values for its `buckets`."""
        return own

    def bucket_sums(self, own: Array) -> Float[Array, "rows buckets"]:
        return own

    def take_bucket(self, buckets: Buckets, index: Array) -> Float[Array, "rows size"]:
        return buckets[jnp.arange(len(buckets)), index]


WHOLE = WholeVocab()


@dataclasses.dataclass(frozen=True)
class ShardedVocab(WholeVocab):
    """Each device has `width` columns, and may share a bucket. Past `tokens` they hold -inf."""

    mesh: Mesh
    tokens: int
    width: int

    def size(self, columns: int) -> int:
        return self.tokens

    @property
    def _start(self) -> Array:
        return jax.lax.axis_index(WIDE) * self.width

    def on_each_device(self, stage: Callable[..., Any], gives_logits: bool) -> Callable[..., Any]:
        columns = PartitionSpec(None, WIDE)
        whole = PartitionSpec()
        sharded = jax.shard_map(
            lambda logits, arrays: stage(logits, *arrays),
            mesh=self.mesh,
            in_specs=(columns, whole),
            out_specs=columns if gives_logits else whole,
            check_vma=False,
        )
        return lambda logits, *arrays: sharded(logits, arrays)

    def sum(self, x: Array) -> Array:
        return cast(Array, jax.lax.psum(x, WIDE))

    def sum_each(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return jnp.unstack(self.sum(jnp.stack(arrays)))

    def max(self, x: Array) -> Array:
        return cast(Array, jax.lax.pmax(x, WIDE))

    def count(self, where: Array) -> Array:
        is_token = self._start + jnp.arange(self.width) < self.tokens
        return self.sum(super().count(where & is_token))

    def own_bits(self, words: Array, width: int) -> Array:
        spanned = cdiv(width, 32) + 1
        padded = jnp.pad(words, ((0, 0), (0, spanned)))
        own = jax.lax.dynamic_slice_in_dim(padded, self._start // 32, spanned, axis=1)
        return jax.lax.dynamic_slice_in_dim(_bits(own), self._start % 32, width, axis=1)

    def own_columns(self, tokens: Array, width: int) -> Array:
        return jnp.where(tokens < self._start, width, tokens - self._start)

    def take(self, values: Array, tokens: Array) -> Array:
        columns = self.own_columns(tokens, self.width)
        own = jnp.take_along_axis(values, columns, axis=-1, mode="fill", fill_value=0)
        return self.sum(own)

    def merge_best(self, values: Array, columns: Array, k: int) -> tuple[Array, Array]:
        own = values, self._start + columns
        values, tokens = jax.lax.all_gather(own, WIDE, axis=1, tiled=True)
        best, places = jax.lax.top_k(values, min(k, self.tokens))
        return best, jnp.take_along_axis(tokens, places, axis=1)

    def buckets(self, logits: Array) -> Buckets:
        room = jnp.full((len(logits), (cdiv(self.width, BUCKET) + 1) * BUCKET), -jnp.inf)
        aligned = jax.lax.dynamic_update_slice_in_dim(room, logits, self._start % BUCKET, axis=1)
        return aligned.reshape(len(logits), -1, BUCKET)

    def bucket_maxima(self, own: Array) -> Array:
        return self.max(self._among_all_buckets(own, -jnp.inf))

    def bucket_sums(self, own: Array) -> Array:
        return self.sum(self._among_all_buckets(own, 0.0))

    def _among_all_buckets(self, own: Array, elsewhere: float) -> Array:
        count = cdiv(self.tokens, BUCKET)
        room = jnp.full((len(own), count + own.shape[1]), elsewhere, own.dtype)
        placed = jax.lax.dynamic_update_slice_in_dim(room, own, self._start // BUCKET, axis=1)
        return placed[:, :count]

    def take_bucket(self, buckets: Buckets, index: Array) -> Array:
        own = index - self._start // BUCKET
        held = (own >= 0) & (own < buckets.shape[1])
        return self.max(jnp.where(held[:, None], super().take_bucket(buckets, own), -jnp.inf))


def vocab_shards(plan: ShardingPlan, size: int) -> WholeVocab:
    """Describes the logits that the head gives under this plan."""
    count = plan.size(*WIDE)
    return WHOLE if count == 1 else ShardedVocab(plan.mesh, size, cdiv(size, count))


def _bits(words: Array) -> Array:
    return (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(words), -1)
