"""Checks drafts on the device, so that a drafter can start before the host has a step's tokens.

Only the drafter goes by these verdicts. The host checks the drafts again for the request's output.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.runtime.batching import padded
from maxtext_vllm.runtime.forward import Program
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.paged_layer import Activations
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.runtime.token_slots import NO_SLOT, TokenSlots, Verdict, recall

_NO_DRAFT = -1


def judge(runner: ModelRunner, sequences: Sequence[tuple[int, Sequence[int]]]) -> list[Verdict]:
    """Writes a verdict on each sequence's drafts into the runner's `last_tokens`.

    A sequence is given as its first sampled row, and as its last token followed by its drafts.
    """
    slots = runner.limits.token_slots
    program = judging_program(runner.plan)
    runner.sampler.last_tokens = program(runner.sampler.last_tokens, pack(slots, sequences))
    return [slots.verdict(index) for index in range(len(sequences))]


def pack(slots: TokenSlots, sequences: Sequence[tuple[int, Sequence[int]]]) -> np.ndarray:
    packed = np.full((slots.sequences, 2 + slots.drafts), _NO_DRAFT, np.int32)
    for row, (first, tokens) in zip(packed, sequences, strict=False):
        row[: 1 + len(tokens)] = first, *tokens
    return packed


def select_accepted(
    runner: ModelRunner, output: PassOutput, rows: Sequence[int], rewinds: Sequence[int]
) -> PassOutput:
    """Does what `ModelRunner.select` does, but takes from each row the number in its slot."""
    size = runner.row_buckets.largest
    indices = padded(rows, size), padded(rewinds, size, NO_SLOT)
    selected = selecting_program(runner.plan)(output.hidden, runner.sampler.last_tokens, *indices)
    return output._replace(selected=selected, logits_indices=rows)


@functools.cache
def judging_program(plan: ShardingPlan) -> Program:
    def judge(last_tokens: Array, packed: Int[Array, "sequences columns"]) -> Array:
        given = packed[:, 1:]
        drafts = given[:, 1:]
        sampled = last_tokens[packed[:, :1] + jnp.arange(given.shape[1])]
        wrong = jnp.pad(sampled[:, :-1] != drafts, ((0, 0), (0, 1)), constant_values=True)
        accepted = wrong.argmax(axis=1)
        rejected = (drafts != _NO_DRAFT).sum(axis=1) - accepted
        rows = jnp.arange(len(packed))
        verdicts = jnp.stack([rejected, given[rows, accepted], sampled[rows, accepted]], axis=1)
        slots = TokenSlots(*drafts.shape)
        return last_tokens.at[slots.verdict(0).rejected : slots.first_draft].set(verdicts.ravel())

    return jax.jit(judge, out_shardings=plan.sharding())


@functools.cache
def selecting_program(plan: ShardingPlan) -> Program:
    def select_accepted(
        x: Activations, last_tokens: Array, rows: Int[Array, " rows"], rewinds: Int[Array, " rows"]
    ) -> Float[Array, "rows embed"]:
        return x[rows - recall(last_tokens, rewinds)]

    return jax.jit(select_accepted, out_shardings=plan.sharding())
