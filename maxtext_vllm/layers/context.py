"""What a layer is told about the forward pass that it is part of."""

from typing import Protocol

from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages


class ForwardContext(Protocol):
    """The one difference between the dense pass, which has no cache, and the paged step."""

    @property
    def backend(self) -> Backend: ...

    @property
    def positions(self) -> Int[Array, "*tokens"]: ...

    @property
    def num_tokens(self) -> Int[Array, ""] | None:
        """How many leading tokens are real, so that kernels can skip the rest. None for all."""

    def attend(
        self,
        config: AttentionConfig,
        q: Float[Array, "*tokens heads dim"],
        k: Float[Array, "*tokens kv_heads dim"],
        v: Float[Array, "*tokens kv_heads value_dim"] | None,
        sinks: Float[Array, " heads"] | None,
        cache: KVPages | None,
    ) -> tuple[Float[Array, "*tokens heads value_dim"], KVPages | None]:
        """With no `v`, the values are the latent part of the keys."""

    def all_reduce_heads(self, x: Array) -> Array:
        """The whole of attention's output, from the part that this device's heads gave."""

    def all_reduce_mlp(self, x: Array) -> Array:
        """Likewise for its columns of the MLP, or its experts."""

    def local_experts(self, experts: int) -> tuple[Array | int, int]:
        """The first expert that this device holds, and how many."""
