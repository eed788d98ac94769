"""The `Past` of the paged step. A token goes by its position, and an entry by its number."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages, sequences_of_tokens
from maxtext_vllm.backends.sparse import Kind, SparsePages, read, real_positions
from maxtext_vllm.backends.xla.pooling import pooled
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.model.architecture import AttentionConfig, Indexer, Pooling
from maxtext_vllm.runtime.attention_groups import GroupView


class PagedPast:
    """`gathered` brings all tokens along the data axis, and `local` takes this device's again."""

    def __init__(
        self,
        config: AttentionConfig,
        layout: SparsePages,
        pool: KVPages,
        backend: Backend,
        view: GroupView,
        depths: Array,
        gathered: Callable[[Any], Any],
        local: Callable[[Array], Array],
    ) -> None:
        self._config = config
        self._regions = layout.regions(config)
        self._pool = pool
        self._lines = pool.keys.reshape(-1, layout.line)
        self._backend = backend
        self._view = view
        self._batch = view.batch
        self._sequences = sequences_of_tokens(view.batch)
        self._positions = real_positions(view.batch)
        self._gathered = gathered
        self._local = local
        self._never: Array | bool = False
        self.depths = depths

    @property
    def cache(self) -> KVPages:
        return self._pool._replace(keys=self._lines.reshape(self._pool.keys.shape))

    def _own(self, arrays: Any) -> Any:
        return self._view.own(self._gathered(arrays))

    def _write(self, kind: Kind, vectors: Array) -> None:
        vectors = jnp.where(self._never, 0, self._own(vectors))
        self._lines = self._regions[kind].written(self._lines, self._batch, vectors)

    def _read(self, result: Array) -> Array:
        """Makes the next write depend on a read. XLA would otherwise copy the pool between them."""
        self._never = result.min() > result.max()
        return self._view.whole(result)

    def pooled(self, kind: Kind, pooling: Pooling, inputs: Array) -> Array:
        self._write(kind, inputs)
        size, region = len(self._positions), self._regions[kind]
        closes = (self._positions >= 0) & ((self._positions + 1) % pooling.stride == 0)
        most = min(size, size // pooling.stride + len(self._batch.seq_lens))
        ranks = jnp.cumsum(closes) - 1
        closers = jnp.zeros(most, jnp.int32).at[jnp.where(closes, ranks, most)]
        tokens = closers.set(jnp.arange(size), mode="drop")
        members = self._positions[tokens, None] + jnp.arange(1 - pooling.reach, 1)
        addresses = region.addresses(self._batch, self._sequences[tokens], members)
        entries = pooled(
            pooling, read(self._lines, addresses, region.width, inputs.dtype), members >= 0
        )
        return self._local(self._read(entries.astype(inputs.dtype)[ranks]))

    def select(self, indexer: Indexer, queries: IndexQueries, keys: Array) -> Array:
        self._write("index keys", keys)
        arguments = self._own(queries), self._lines, self._regions["index keys"], self._batch
        return self._local(self._read(self._backend.top_keys(indexer.top_k, *arguments)))

    def attend(
        self,
        q: Array,
        tokens: Array,
        entries: Array | None,
        selection: Array | None,
        sinks: Array | None,
    ) -> Array:
        self._write("tokens", tokens)
        if entries is not None:
            self._write("entries", entries)
        parts = self._keys(self._own(selection)).items()
        addresses = [
            self._regions[kind].addresses(self._batch, self._sequences, x) for kind, x in parts
        ]
        config, q, sinks = self._view.queries(self._config, self._gathered(q), sinks)
        output = self._backend.sparse_attention(
            config, q, self._lines, jnp.hstack(addresses), sinks
        )
        return self._local(self._view.outputs(output))

    def _keys(self, selection: Array | None) -> dict[Kind, Int[Array, "tokens keys"]]:
        """Returns the indices of what each query attends to. Those that it lacks are negative."""
        config, positions = self._config, self._positions[:, None]
        longest = self._regions["tokens"].most(self._batch)
        if config.indexer and selection is not None:
            selection = selection[:, : max(longest // config.indexer.stride, 1)]
        if config.compressed:
            window = positions - jnp.arange(min(config.window or 0, longest))
            if not config.compressed.pooling:
                return {"tokens": window}
            if selection is None:
                region = self._regions["entries"]
                every, counts = jnp.arange(region.most(self._batch)), region.counts(self._batch)
                selection = jnp.where(every < counts[:, None], every, -1)
            return {"tokens": window, "entries": selection}
        assert config.indexer and selection is not None
        if (stride := config.indexer.stride) == 1:
            return {"tokens": selection}
        ages = jnp.arange(stride - 1)
        tail = jnp.where(ages < (positions + 1) % stride, positions - ages, -1)
        members = selection[..., None] * stride + jnp.arange(stride)
        return {"tokens": jnp.hstack([tail, members.reshape(len(tail), -1)])}
