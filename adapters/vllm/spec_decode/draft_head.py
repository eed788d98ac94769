"""Drafts by an MTP layer or an EAGLE-3 head, whose KV cache goes by the target's page numbers.

The head repeats each of the target's passes, with every token replaced by the next. So what it
caches at a position depends on the token after it, and vLLM leaves a prefix hit's last page out.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from maxtext_vllm.adapters.vllm.spec_decode.drafter import Proposal, VerifiedStep
from maxtext_vllm.runtime.batching import SequenceChunk, placeholder
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.drafts import acceptance, head_features
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput


class HeadDrafter:
    def __init__(self, head: ModelRunner, target: ModelRunner) -> None:
        self._head = head
        self._target = target
        self._group = target.kv_cache.layout.full_group
        self._borrowed = set(head.weights.names) - head.weights.by_name().keys()

    @contextlib.contextmanager
    def _with_the_targets_weights(self) -> Iterator[None]:
        """Lends the head the target's weights for one step, so a sync or a sleep frees them."""
        self._head.weights.update({n: self._target.weights.outer[n] for n in self._borrowed})
        try:
            yield
        finally:
            self._head.weights.free(self._borrowed)

    def propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> Proposal:
        proposal = Proposal()
        # The head may sleep on after a sync, and a trainer may have freed the target's weights.
        if not (step.outputs and self._head.weights.outer and self._target.weights.complete):
            return proposal
        tokens, last_accepted = _shifted(step)
        offset = 0
        with self._with_the_targets_weights():
            for verified in step.outputs:
                end = offset + verified.num_tokens
                rows = {
                    id_: index - offset
                    for id_, index in last_accepted.items()
                    if id_ in counts and offset <= index < end
                }
                blocks = list(itertools.batched(rows, self._head.row_buckets.largest))
                first_rows = [rows[id_] for id_ in blocks[0]] if blocks else []
                output = self._repeat(verified, tokens[offset:end], first_rows)
                for ids in blocks:
                    selected = self._select(step, output, {id_: rows[id_] for id_ in ids})
                    self._draft(step, counts, list(ids), selected, proposal)
                offset = end
        return proposal

    def _select(self, step: VerifiedStep, output: PassOutput, rows: dict[str, int]) -> PassOutput:
        """Returns the pass with the row of each request's last accepted token selected."""
        if step.verdicts.keys().isdisjoint(rows):
            return self._head.select(output, list(rows.values()))
        rewinds = [step.rewind(id_) for id_ in rows]
        return acceptance.select_accepted(self._head, output, list(rows.values()), rewinds)

    def _repeat(self, verified: PassOutput, tokens: list[int], rows: Sequence[int]) -> PassOutput:
        following = iter(tokens)
        chunks = [
            SequenceChunk(
                list(itertools.islice(following, len(chunk.token_ids))),
                chunk.start,
                chunk.tables[self._group],
            )
            for chunk in verified.chunks
        ]
        features = head_features.from_target(self._head, self._target, verified)
        return self._head.forward_pass(chunks, list(rows), features)

    def _draft(
        self,
        step: VerifiedStep,
        counts: Mapping[str, int],
        ids: list[str],
        output: PassOutput,
        proposal: Proposal,
    ) -> None:
        """Adds the drafts for `ids` to the proposal, a position at a time.

        `output` has selected a row for each of `ids`.
        """
        head = self._head
        for ahead in itertools.count():
            logits = head.logits_at(output, output.logits_indices)
            proposal.sample(head, logits, ids, [step.draft_parameters(id_, ahead) for id_ in ids])
            rows = [row for row, id_ in enumerate(ids) if counts[id_] > ahead + 1]
            if not rows:
                return
            ids = [ids[row] for row in rows]
            chunks = [
                SequenceChunk(
                    proposal.drafts[id_][-1:],
                    len(step.requests[id_].tokens) - 1 + ahead,
                    step.chunks[id_].tables[self._group],
                    rewind=step.rewind(id_),
                )
                for id_ in ids
            ]
            features = head_features.from_head(head, output, rows, head.pass_size(chunks))
            output = head.forward_pass(chunks, list(range(len(rows))), features)

    def forget(self, id_: str) -> None:
        """Does nothing: only the pages are kept between steps."""

    def warm_up(self) -> None:
        head = self._head
        target = self._target
        width = target.config.vocab.embed_dim
        with self._with_the_targets_weights():
            aot.warm_up(head)
            output = head.forward_pass([], [], aot.no_features(head, head.token_buckets.fit(0)))
            for size in head.token_buckets.sizes:
                zeros = np.zeros((size, width), target.dtype)
                x = jax.device_put(zeros, target.plan.sharding("tokens"))
                verified = output._replace(hidden=x, taps=[x] * len(target.limits.taps))
                head_features.from_target(head, target, verified)
                head_features.from_head(head, output, [], size)
                if head.limits.rewinds:
                    acceptance.select_accepted(head, verified, [], [])


def _shifted(step: VerifiedStep) -> tuple[list[int], dict[str, int]]:
    """Returns the token after each of the step's, and each request's last accepted index.

    For a request with a verdict, that index has yet to be rewound.
    """
    tokens: list[int] = []
    last_accepted = {}
    for id_, chunk in step.chunks.items():
        request = step.requests[id_]
        following = request.tokens[chunk.start + 1 : chunk.start + 1 + len(chunk.token_ids)]
        unsure = len(step.drafts[id_]) if id_ in step.verdicts else 0
        if unsure:  # What the target has sampled in a draft's place is right even if that is not.
            last_row = placeholder(following[-1])
            following[-1 - unsure : -1] = map(placeholder, range(last_row - unsure, last_row))
        last_accepted[id_] = len(tokens) + len(following) - 1
        tokens += following + [0] * (len(chunk.token_ids) - len(following))
    return tokens, last_accepted
