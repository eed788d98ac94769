"""The `Past` of the dense pass. A token or an entry goes by its index in the row."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from maxtext_vllm.backends.residuals import saved
from maxtext_vllm.backends.sparse import Kind
from maxtext_vllm.backends.xla.ancestors import ancestors, parents_and_depths, rows_at
from maxtext_vllm.backends.xla.blockwise_attention import visible_to
from maxtext_vllm.backends.xla.pooling import pooled_along
from maxtext_vllm.backends.xla.sparse_attention import (
    IndexQueries,
    in_tiles,
    index_scores,
    sparse_attention,
)
from maxtext_vllm.model.architecture import AttentionConfig, Indexer, Pooling
from maxtext_vllm.model.batch import DenseBatch
from maxtext_vllm.utils.integers import cdiv


class DensePast:
    cache = None

    def __init__(self, config: AttentionConfig, batch: DenseBatch) -> None:
        self._config = config
        self._batch = batch
        self._parents, self.depths = parents_and_depths(batch)

    def _ancestors(self, count: int) -> Int[Array, "batch length count"]:
        return jax.vmap(functools.partial(ancestors, count=count))(self._parents)

    def pooled(self, kind: Kind, pooling: Pooling, inputs: Array) -> Array:
        pool = jax.vmap(functools.partial(pooled_along, pooling))
        return pool(inputs, self.depths, self._ancestors(pooling.stride + 1)).astype(inputs.dtype)

    def select(self, indexer: Indexer, queries: IndexQueries, keys: Array) -> Array:
        queries, keys = jax.lax.stop_gradient((queries, keys))

        def scores(index: Array, visible: Array) -> Array:
            own = jax.tree.map(lambda x: x[:, index, None], queries)
            return index_scores(own, keys, visible[:, None])[:, 0]

        # Made again for the backward pass, a near-tie might fall the other way.
        return saved(self._best(scores, indexer.stride, indexer.top_k, indexer.heads))

    def _best(
        self,
        scores: Callable[[Array, Bool[Array, "batch length"]], Array],
        stride: int,
        count: int,
        heads: int = 1,
    ) -> Int[Array, "batch length count"]:
        """Returns the tokens that end each query's best strides, and then -1s."""
        closes = (self.depths + 1) % stride == 0
        length = closes.shape[1]

        def one_query(index: Array) -> Array:
            visible = visible_to(self._batch, None, index[None])[:, 0] & closes
            best, indices = jax.lax.top_k(scores(index, visible), min(count, length))
            return jnp.where(best > -jnp.inf, indices, -1)

        chosen = in_tiles(one_query, jnp.arange(length), closes.size * heads).swapaxes(0, 1)
        return jnp.pad(chosen, ((0, 0), (0, 0), (0, count - chosen.shape[2])), constant_values=-1)

    def attend(
        self,
        q: Array,
        tokens: Array,
        entries: Array | None,
        selection: Array | None,
        sinks: Array | None,
    ) -> Array:
        vectors = tokens if entries is None else jnp.concatenate([tokens, entries], axis=1)
        attend = jax.vmap(functools.partial(sparse_attention, self._config), (0, 0, 0, None))
        # The gradient of a vector is summed over its queries in the type that it has here.
        return saved(attend(q, vectors.astype(jnp.float32), self._addresses(selection), sinks))

    def _addresses(self, selection: Array | None) -> Int[Array, "batch length keys"]:
        config = self._config
        length = self.depths.shape[1]
        if config.indexer and selection is not None:
            selection = selection[..., : cdiv(length, config.indexer.stride)]
        if config.compressed:
            window = self._ancestors(min(config.window or length, length))
            if (pooling := config.compressed.pooling) is None:
                return window
            if selection is None:
                most = cdiv(length, pooling.stride)
                selection = self._best(_all_alike, pooling.stride, most)
            return jnp.concatenate([window, jnp.where(selection < 0, -1, length + selection)], 2)
        assert config.indexer and selection is not None
        if (stride := config.indexer.stride) == 1:
            return selection
        runs = self._ancestors(stride)
        members = jax.vmap(functools.partial(rows_at, absent=-1))(runs, selection)
        tail = jnp.where(jnp.arange(stride) < (self.depths[..., None] + 1) % stride, runs, -1)
        return jnp.concatenate([tail[..., :-1], members.reshape(*selection.shape[:2], -1)], 2)


def _all_alike(index: Array, visible: Array) -> Array:
    return jnp.where(visible, 0.0, -jnp.inf)
