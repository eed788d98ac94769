"""A batch of prompts and completions, without its padding."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int


class Sample(NamedTuple):
    """One row of a batch. Its last token is only predicted, and so is not among `inputs`.

    The inputs at `sources` each predict a target, whose place in the batch is `columns`.
    """

    row: int
    prompt: bytes  # Samples with the same one form a group.
    inputs: Int[np.ndarray, "length values"]  # A token's id, then any experts that it must use.
    sources: Int[np.ndarray, " scored"]
    targets: Int[np.ndarray, " scored"]
    columns: Int[np.ndarray, " scored"]


class Scores(NamedTuple):
    """For each completion token of a batch, or else the cotangents of that. Padding has 0."""

    logprobs: Float[Any, "batch completion"]
    entropies: Float[Any, "batch completion"]

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "Scores":
        return cls(np.zeros(shape, np.float32), np.zeros(shape, np.float32))


class Batch(NamedTuple):
    """Padded rows of a prompt and a completion. `real` is false for padding.

    By default every completion token is `scored`, and rows with the same prompt form a group.
    """

    prompts: Int[np.ndarray, "batch prompt"]
    completions: Int[np.ndarray, "batch completion"]
    real: Bool[np.ndarray, "batch length"]
    experts: Int[np.ndarray, "batch length layers top_k"] | None = None
    scored: Bool[np.ndarray, "batch completion"] | None = None
    groups: Int[np.ndarray, " batch"] | None = None

    @property
    def num_groups(self) -> int:
        return len(np.unique(self.prompts if self.groups is None else self.groups, axis=0))

    def samples(self) -> list[Sample]:
        """Returns the rows that have a token to score. A row's first token has no score."""
        width = self.prompts.shape[1]
        samples = []
        for row, tokens in enumerate(np.concatenate([self.prompts, self.completions], axis=1)):
            (places,) = np.nonzero(self.real[row])
            (sources,) = np.nonzero(places[1:] >= width)
            if self.scored is not None:
                sources = sources[self.scored[row, places[sources + 1] - width]]
            if not len(sources):
                continue
            read, scored = places[: sources[-1] + 1], places[sources + 1]
            inputs = tokens[read, None].astype(np.int32)
            if self.experts is not None:
                experts = self.experts[row, read].reshape(len(inputs), -1)
                inputs = np.concatenate([inputs, experts], axis=1, dtype=np.int32)
            group = tokens[places[places < width]] if self.groups is None else self.groups[row]
            targets = tokens[scored], scored - width
            samples.append(Sample(row, group.tobytes(), inputs, sources, *targets))
        return samples
