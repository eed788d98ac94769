"""One layer over its KV cache, on each device of a mesh."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages, PagedAttention, quarantine
from maxtext_vllm.backends.recurrence import (
    DeltaProjections,
    DeltaWeights,
    PagedRecurrence,
    StatePages,
)
from maxtext_vllm.backends.sparse import SparsePages, overwritten
from maxtext_vllm.backends.xla.experts import ExpertShard, Routed, Routing, route
from maxtext_vllm.backends.xla.heads import Heads, positioned
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.backends.xla.recurrence import earlier_inputs
from maxtext_vllm.lora.method import LORA, stack_specs, with_adapters
from maxtext_vllm.mesh_axes import DATA, EXPERT
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    MoeConfig,
    Norm,
)
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.model.blocks import make_block
from maxtext_vllm.model.blocks.block import Carry
from maxtext_vllm.model.layers.linear import Dense
from maxtext_vllm.model.layers.parameters import fill
from maxtext_vllm.runtime.attention_groups import GroupView
from maxtext_vllm.runtime.kv_cache.cache_layout import view_for_layer, write_back
from maxtext_vllm.runtime.paged_past import PagedPast
from maxtext_vllm.runtime.sharding_plan import WIDE, ShardingPlan
from maxtext_vllm.runtime.weights.serving_weights import Weights
from maxtext_vllm.runtime.weights.weight_preparer import ServingWeight, serving_specs

type Activations = Float[Array, "tokens embed"]


@dataclasses.dataclass(frozen=True)
class PagedContext:
    """The `ForwardContext` of the paged step, on one device."""

    batch: ForwardBatch
    backend: Backend
    kernel: Any  # For attention or for the recurrence, as the layer needs.
    plan: ShardingPlan
    dtype: jnp.dtype
    routed: list[Array] = dataclasses.field(default_factory=list)

    @property
    def positions(self) -> Array:
        return self._local(self.batch.positions)

    @property
    def token_ids(self) -> Array:
        return self._local(self.batch.token_ids)

    @property
    def num_tokens(self) -> Array:
        return self.batch.query_start_loc[-1] - self._rank(DATA) * self._local_size

    @property
    def fuses_residual(self) -> bool:
        return self._local_size <= self.backend.fused_residual_tokens

    @property
    def lora_slots(self) -> Array | None:
        return None if self.batch.lora_slots is None else self._local(self.batch.lora_slots)

    @property
    def head_shard(self) -> tuple[Array | int, int]:
        axes = self.plan.head_axes
        shards = self.plan.size(*axes)
        return jax.lax.axis_index(axes) if shards > 1 else 0, shards

    def position(
        self, config: AttentionConfig, norm: Norm, heads: Heads, cache: KVPages | None
    ) -> tuple[Heads, KVPages]:
        assert cache is not None
        if self._has_all_pages:
            pages = view_for_layer(cache, self.kernel.page(config, self.dtype))
            arguments = config, norm, heads, self.kernel, pages, self.batch
            if written := self.backend.position_and_write(*arguments):
                return Heads(written[0], None, None), write_back(cache, written[1])
        by_pair = self.batch.rope_positions
        own = None if by_pair is None else self._local(by_pair)
        return positioned(config, norm, heads, self.positions, own), cache

    def attend(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array | None,
        v: Array | None,
        sinks: Array | None,
        cache: KVPages | None,
    ) -> tuple[Array, KVPages]:
        assert cache is not None
        if k is not None:
            k, v = quarantine(config, k, v)
        q, k, v = self._all_tokens((q, k, v))
        pages = view_for_layer(cache, self.kernel.page(config, self.dtype))
        batch = self.batch if config.two_way else self.batch._replace(last_visible=None)
        view = GroupView(self.plan, batch, len(pages.keys))
        config, q, sinks = view.queries(config, q, sinks)
        output, pages = self.kernel(config, q, *view.own((k, v)), sinks, pages, view.batch)
        return self._local(view.outputs(output)), write_back(cache, pages)

    def attend_latent(
        self, config: AttentionConfig, heads: LatentHeads, up: Dense, cache: KVPages | None
    ) -> tuple[Array, KVPages | None]:
        assert cache is not None
        kernel = up.kernel.get_value()
        if self._has_all_pages:
            pages = view_for_layer(cache, self.kernel.page(config, self.dtype))
            arguments = config, heads, kernel, self.kernel, pages, self.batch
            if expanded := self.backend.latent_prefill(*arguments):
                return expanded[0], write_back(cache, expanded[1])
        q = heads.absorbed_queries(kernel)
        output, cache = self.attend(config, q, heads.key, None, None, cache)
        return heads.expanded_output(kernel, output), cache

    def past(self, config: AttentionConfig, cache: KVPages | None) -> PagedPast:
        assert cache is not None
        view = GroupView(self.plan, self.batch, len(cache.keys))
        moves = self._all_tokens, self._local
        return PagedPast(config, self.kernel, cache, self.backend, view, self.positions, *moves)

    def earlier(
        self, name: str, x: Array, ages: Sequence[int], cache: KVPages | None
    ) -> tuple[list[Array], KVPages]:
        assert cache is not None
        kept, pages = cache.history[name], StatePages.of(self.batch, self.kernel.page_size)
        recent = jax.lax.bitcast_convert_type(kept[pages.source], x.dtype)
        recent = jnp.where(pages.continues[:, None, None], recent, 0)
        # Fused into a later operation, this read would have XLA copy the pool before the write.
        recent = jax.lax.optimization_barrier(recent)
        rows, last = earlier_inputs(self._all_tokens(x), recent, self.batch, ages)
        last = jax.lax.bitcast_convert_type(last, kept.dtype)
        kept = overwritten(kept, jnp.where(pages.used, pages.target, -1), last[:, None])
        return list(map(self._local, rows)), cache._replace(history=cache.history | {name: kept})

    def lookup(self, table: Array, ids: Array) -> Array:
        rank = jax.lax.axis_index(WIDE) if self.plan.size(*WIDE) > 1 else 0
        own = ids - rank * len(table)
        return jnp.where(((own >= 0) & (own < len(table)))[..., None], table[own], 0)

    @property
    def streams_backend(self) -> Backend:
        return self.backend

    def recur(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages | None,
    ) -> tuple[Array, KVPages]:
        assert cache is not None
        projections, states = self._all_tokens(projections), cache._replace(history=None)
        output, written = self.kernel(config, projections, weights, states, self.batch)
        return self._local(output), written._replace(history=cache.history)

    def route(
        self, config: MoeConfig, logits: Array, bias: Array | None, given: Array | None = None
    ) -> Routing:
        if given is None:
            routing = self.backend.route(config, logits, bias)
        else:
            routing = route(config, logits, bias, lambda _: given)
        self.routed.append(routing.experts)
        return routing

    def _all_tokens(self, arrays: Any) -> Any:
        """Gathers all tokens along the data axis, since any device on it may hold their pages."""
        return jax.lax.all_gather(arrays, DATA, tiled=True) if self.plan.size(DATA) > 1 else arrays

    def mean_over_head_shards(self, x: Array) -> Array:
        return jax.lax.pmean(x, self.plan.head_axes) if self.head_shard[1] > 1 else x

    def all_reduce_heads(self, x: Array) -> Array:
        return self._all_reduce(x, self.plan.head_axes)

    def all_reduce_mlp(self, x: Array) -> Array:
        return self._all_reduce(x, self.plan.mlp_axes)

    def split_experts[M](
        self, mix: Callable[[M, Routed, ExpertShard], Array], moe: M, routed: Routed, experts: int
    ) -> Array:
        count = experts // self.plan.size(EXPERT)
        return mix(moe, routed, ExpertShard(self._rank(EXPERT) * count, count))

    @property
    def _has_all_pages(self) -> bool:
        return self.plan.size(DATA) == 1 and not self.batch.grouped

    @property
    def _local_size(self) -> int:
        return len(self.batch.positions) // self.plan.size(DATA)

    def _local(self, x: Array) -> Array:
        size = self._local_size
        return jax.lax.dynamic_slice_in_dim(x, self._rank(DATA) * size, size)

    def _rank(self, axis: str) -> Array | int:
        return jax.lax.axis_index(axis) if self.plan.size(axis) > 1 else 0

    def _all_reduce(self, x: Array, axes: tuple[str, ...]) -> Array:
        return jax.lax.psum(x.astype(self.dtype), axes) if self.plan.size(*axes) > 1 else x


def with_weights[M: nnx.Module](module: M, weights: Mapping[str, ServingWeight]) -> M:
    """Fills a module with serving weights. Parameters that are fused all get the same weight."""
    return fill(module, {path: weights[spec.name] for path, spec in serving_specs(module).items()})


def _scratch_pages(context: PagedContext, layer: LayerConfig) -> KVPages:
    batch, kernel = context.batch, context.kernel
    count = len(batch.positions) // kernel.page_size + len(batch.seq_lens)
    page = kernel.page(layer.attention, context.dtype)
    return jax.tree.map(lambda x: context.backend.empty((count, *x.shape), x.dtype), page)


@functools.cache
def paged_layer(
    layer: LayerConfig,
    backend: Backend,
    kernel: PagedAttention | PagedRecurrence | SparsePages,
    plan: ShardingPlan,
    cache_spec: PartitionSpec,
    returns_experts: bool = False,
) -> jax.stages.Wrapped:
    """Returns one layer's jitted function. It is traced once, however many programs use it.

    Given no cache, as in a tower, it attends over pages of its own, and returns none.
    """
    local = plan.local(layer)

    def run_layer(
        weights: Weights, carry: Carry, cache: KVPages | None, batch: ForwardBatch
    ) -> tuple[Carry, KVPages | None, Array | None]:
        context = PagedContext(batch, backend, kernel, plan, carry.hidden.dtype)
        if (slots := context.lora_slots) is not None:
            weights = with_adapters(weights, slots, backend)
        pages = cache or _scratch_pages(context, local)
        carry, written = with_weights(make_block(local), weights)(local, carry, pages, context)
        experts = context.routed[0] if returns_experts and context.routed else None
        return carry, cache and written, experts

    if plan.mesh.size == 1:
        return jax.jit(run_layer)
    specs: dict[str, Any] = {}
    for spec in serving_specs(make_block(layer)).values():
        specs[spec.name] = plan.spec(spec.axes)
        specs[spec.name + LORA] = stack_specs(plan.spec(spec.axes))
    tokens = plan.spec(("tokens",))

    def run_sharded(weights: Weights, carry: Carry, cache: KVPages, batch: ForwardBatch) -> Any:
        return jax.shard_map(
            run_layer,
            mesh=plan.mesh,
            in_specs=({name: specs[name] for name in weights}, tokens, cache_spec, PartitionSpec()),
            out_specs=(tokens, cache_spec, tokens),
            check_vma=False,
        )(dict(weights), carry, cache, batch)

    return jax.jit(run_sharded)
