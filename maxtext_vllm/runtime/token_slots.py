"""Where each number lies in `Sampler.last_tokens`, through which a program feeds the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

NO_SLOT = -1


class Verdict(NamedTuple):
    """The slots that say how one sequence's drafts have fared."""

    rejected: int  # How many of them were rejected.
    last_accepted: int  # The last that was not, or else the token before them all.
    new_token: int  # The token that the target has sampled after that one.


class TokenSlots(NamedTuple):
    """The target's sampled rows come first. With `drafts`, verdicts follow, and then new drafts.

    The new drafts come last because a sampler also writes the padding after its rows.
    """

    sequences: int
    drafts: int = 0

    def verdict(self, index: int) -> Verdict:
        first = self.sequences * (1 + self.drafts) + len(Verdict._fields) * index
        return Verdict(first, first + 1, first + 2)

    @property
    def first_draft(self) -> int:
        return self.verdict(self.sequences).rejected

    @property
    def size(self) -> int:
        return self.first_draft + self.sequences * self.drafts if self.drafts else self.sequences


def recall(last_tokens: Array, slots: Int[Array, " count"]) -> Int[Array, " count"]:
    """Returns the number in each slot, or 0 for `NO_SLOT`."""
    return jnp.where(slots == NO_SLOT, 0, last_tokens[slots])
