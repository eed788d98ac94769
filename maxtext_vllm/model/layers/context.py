"""What a layer is told about the forward pass that it is part of."""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights
from maxtext_vllm.backends.sparse import Kind
from maxtext_vllm.backends.xla.experts import ExpertShard, Routed, Routing
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    DeltaNetConfig,
    Indexer,
    MoeConfig,
    Norm,
    Pooling,
)
from maxtext_vllm.model.layers.linear import Dense


class Past(Protocol):
    """What the queries of one call of a sparse layer can reach. Each method may write `cache`."""

    @property
    def cache(self) -> KVPages | None: ...

    @property
    def depths(self) -> Int[Array, "*tokens"]:
        """Returns how many tokens come before each in its sequence."""

    def pooled(
        self, kind: Kind, pooling: Pooling, inputs: Float[Array, "*tokens width"]
    ) -> Float[Array, "*tokens dim"]:
        """Returns, at each token that ends a stride, its entry. The other rows mean nothing."""

    def select(
        self, indexer: Indexer, queries: IndexQueries, keys: Float[Array, "*tokens dim"]
    ) -> Int[Array, "*tokens top_k"]:
        """Returns the indexer's selection, which means something only to `attend`."""

    def attend(
        self,
        q: Float[Array, "*tokens heads dim"],
        tokens: Float[Array, "*tokens width"],
        entries: Float[Array, "*tokens width"] | None,
        selection: Int[Array, "*tokens top_k"] | None,
        sinks: Float[Array, " heads"] | None,
    ) -> Float[Array, "*tokens heads value_dim"]:
        """Attends to the selected tokens, and to those after the last whole stride.

        A compressed layer attends to its window instead, and to the selected entries or to all.
        """


class ForwardContext(Protocol):
    """The one difference between the dense pass, which has no cache, and the paged step."""

    @property
    def backend(self) -> Backend: ...

    @property
    def streams_backend(self) -> Backend:
        """Returns the back end for hyper-connections. Only the plain one has their gradients."""

    @property
    def positions(self) -> Int[Array, "*tokens"]: ...

    @property
    def token_ids(self) -> Int[Array, "*tokens"]: ...

    @property
    def num_tokens(self) -> Int[Array, ""] | None:
        """Returns how many leading tokens are real, or None if all are. Kernels skip the rest."""

    @property
    def fuses_residual(self) -> bool:
        """Returns whether the back end's `add_and_norm` is to make the residual additions."""

    @property
    def head_shard(self) -> tuple[Array | int, int]:
        """Returns which shard of the heads this device has, and how many shards there are."""

    def position(
        self, config: AttentionConfig, norm: Norm, heads: Heads, cache: KVPages | None
    ) -> tuple[Heads, KVPages | None]:
        """Applies the norms and RoPE. The keys and values may go straight to the cache."""

    def attend(
        self,
        config: AttentionConfig,
        q: Float[Array, "*tokens heads dim"],
        k: Float[Array, "*tokens kv_heads dim"] | None,
        v: Float[Array, "*tokens kv_heads value_dim"] | None,
        sinks: Float[Array, " heads"] | None,
        cache: KVPages | None,
    ) -> tuple[Float[Array, "*tokens heads value_dim"], KVPages | None]:
        """Returns attention's output and the new cache.

        With no `v`, the values are the latent part of the keys.

        With no `k` either, both are in the cache already.
        """

    def attend_latent(
        self, config: AttentionConfig, heads: LatentHeads, up: Dense, cache: KVPages | None
    ) -> tuple[Float[Array, "*tokens heads value_dim"], KVPages | None]:
        """Attends in whichever form suits the pass. `up` expands the compressed vector."""

    def past(self, config: AttentionConfig, cache: KVPages | None) -> Past: ...

    def earlier(
        self,
        name: str,
        x: Float[Array, "*tokens width"],
        ages: Sequence[int],
        cache: KVPages | None,
    ) -> tuple[list[Array], KVPages | None]:
        """Returns, for each age, the row of `x` so many tokens before each, or zeros.

        The cache's `history` keeps the last rows under `name`.
        """

    def lookup(self, table: Float[Array, "rows width"], ids: Array) -> Float[Array, "... width"]:
        """Returns this device's part of the table's rows. `all_reduce_mlp` makes them whole."""

    def recur(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages | None,
    ) -> tuple[Float[Array, "*tokens value_heads value_dim"], KVPages | None]: ...

    def route(
        self,
        config: MoeConfig,
        logits: Float[Array, "tokens experts"],
        bias: Array | None,
        given: Int[Array, "tokens top_k"] | None = None,
    ) -> Routing:
        """Picks each token's experts, unless they are `given`, and weighs them.

        A sampler records the choice, and a trainer may replay a recorded one in its place.
        """

    def mean_over_head_shards(self, x: Array) -> Array: ...

    def all_reduce_heads(self, x: Array) -> Array:
        """Returns the whole of attention's output, from the part that this device's heads gave."""

    def all_reduce_mlp(self, x: Array) -> Array:
        """Returns the whole of the MLP's output, from this device's columns or experts."""

    def split_experts[M](
        self, mix: Callable[[M, Routed, ExpertShard], Array], moe: M, routed: Routed, experts: int
    ) -> Array:
        """Calls `mix` for each device's experts. `all_reduce_mlp` makes the result whole."""


def local_heads(
    context: ForwardContext, whole: Float[Array, "... heads dim"], count: int
) -> Float[Array, "... count dim"]:
    """Returns this device's `count` heads of a small weight that every device has whole."""
    rank, shards = context.head_shard
    first = rank * whole.shape[-2] // shards
    return jax.lax.dynamic_slice_in_dim(whole, first, count, axis=whole.ndim - 2)
