"""What a layer is told about the tokens it is given."""

from typing import Protocol

from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import AttentionConfig


class Tokens(Protocol):
    """The one difference between the dense forward pass and the paged step."""

    @property
    def positions(self) -> Int[Array, "*tokens"]: ...

    @property
    def live(self) -> Int[Array, ""] | None:
        """How many leading tokens of a paged step are real, so that kernels can skip the rest.

        None in the dense pass.
        """

    def attend(
        self,
        config: AttentionConfig,
        q: Float[Array, "*tokens heads dim"],
        k: Float[Array, "*tokens kv_heads dim"],
        v: Float[Array, "*tokens kv_heads value_dim"] | None,
        sinks: Float[Array, " heads"] | None,
    ) -> Float[Array, "*tokens heads value_dim"]:
        """With no `v`, the values are the latent part of the keys."""

    def sum_heads(self, x: Array) -> Array:
        """The whole of attention's output, from the part that this device's heads gave."""

    def sum_mlp(self, x: Array) -> Array:
        """Likewise for its columns of the MLP, or its experts."""

    def own_experts(self, experts: int) -> tuple[Array | int, int]:
        """The first expert that this device holds, and how many."""
