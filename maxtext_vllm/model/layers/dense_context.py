"""The `ForwardContext` of the dense pass, which trains."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.flash import attend_with
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights
from maxtext_vllm.backends.residuals import saved
from maxtext_vllm.backends.xla.ancestors import ancestors, parents_and_depths, rows_at
from maxtext_vllm.backends.xla.dense_recurrence import dense_recurrence
from maxtext_vllm.backends.xla.experts import Routing, route
from maxtext_vllm.backends.xla.heads import Heads, positioned
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.model.architecture import AttentionConfig, DeltaNetConfig, MoeConfig, Norm
from maxtext_vllm.model.batch import DenseBatch
from maxtext_vllm.model.layers import expert_parallel
from maxtext_vllm.model.layers.dense_past import DensePast
from maxtext_vllm.model.layers.linear import Dense


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseContext:
    """The dense pass's context. The compiler shards this pass, so a layer sees whole arrays.

    Its only caches are the keys and values that one layer lends to others.
    """

    batch: DenseBatch
    backend: Backend = dataclasses.field(metadata={"static": True})
    forced_experts: Array | None = None
    num_tokens = None
    fuses_residual = False
    head_shard = 0, 1
    streams_backend = Backend()
    split_experts = staticmethod(expert_parallel.split_experts)

    @property
    def positions(self) -> Array:
        return self.batch.positions

    @property
    def token_ids(self) -> Array:
        assert self.batch.token_ids is not None
        return self.batch.token_ids

    def position(
        self, config: AttentionConfig, norm: Norm, heads: Heads, cache: KVPages | None
    ) -> tuple[Heads, KVPages | None]:
        return positioned(config, norm, heads, self.positions, self.batch.rope_positions), cache

    def attend(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array | None,
        v: Array | None,
        sinks: Array | None,
        cache: KVPages | None,
    ) -> tuple[Array, KVPages | None]:
        kv = cache or KVPages(k, v)
        batch = _within_chunks(self.batch, config.chunk) if config.chunk else self.batch
        attend = self.backend.dense_attention
        if config.two_way and batch.last_visible is not None:  # Every flash kernel is causal.
            attend = functools.partial(attend_with, None)
        else:
            batch = batch._replace(last_visible=None)
        output = attend(config, q, kv.keys, kv.values, sinks, batch._replace(rope_positions=None))
        return output, kv if config.shared_kv else None

    def attend_latent(
        self, config: AttentionConfig, heads: LatentHeads, up: Dense, cache: KVPages | None
    ) -> tuple[Array, KVPages | None]:
        return self.attend(config, *heads.expanded(up), None, cache)

    def past(self, config: AttentionConfig, cache: KVPages | None) -> DensePast:
        return DensePast(config, self.batch)

    def earlier(
        self, name: str, x: Array, ages: Sequence[int], cache: KVPages | None
    ) -> tuple[list[Array], None]:
        def one_row(x: Array, parents: Array) -> list[Array]:
            table = ancestors(parents, max(ages) + 1)
            return [rows_at(x, table[:, age]) for age in ages]

        return jax.vmap(one_row)(x, parents_and_depths(self.batch)[0]), None

    def lookup(self, table: Array, ids: Array) -> Array:
        return table[ids]

    def recur(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages | None,
    ) -> tuple[Array, None]:
        inputs = projections.inputs(config)
        return saved(dense_recurrence(config, inputs, weights, self.batch)), None

    def route(
        self, config: MoeConfig, logits: Array, bias: Array | None, given: Array | None = None
    ) -> Routing:
        return route(
            config, logits, bias, lambda best: self._choose(best if given is None else given)
        )

    def _choose(self, experts: Array) -> Array:
        if self.forced_experts is not None:
            forced = self.forced_experts.reshape(experts.shape).astype(experts.dtype)
            experts = jnp.where((forced >= 0).all(axis=-1, keepdims=True), forced, experts)
        if self.batch.trees is not None:  # Padding would all go to the same few experts.
            experts = jnp.where(self.batch.trees.levels.reshape(-1, 1) < 0, -1, experts)
        return saved(experts)  # Chosen again, a near-tie might fall the other way.

    def mean_over_head_shards(self, x: Array) -> Array:
        return x

    def all_reduce_heads(self, x: Array) -> Array:
        return x

    def all_reduce_mlp(self, x: Array) -> Array:
        return x


def _within_chunks(batch: DenseBatch, chunk: int) -> DenseBatch:
    """Makes each chunk of each segment a segment, which every kernel knows how to keep apart."""
    chunks = jnp.maximum(batch.positions, 0) // chunk
    if batch.segment_ids is not None:
        chunks += batch.segment_ids * (chunks.max() + 1)
    return batch._replace(segment_ids=chunks)
