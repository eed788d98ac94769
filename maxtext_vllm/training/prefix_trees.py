"""Lays out the samples of a prompt as a tree, in which the tokens that they share stand once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from maxtext_vllm.training.samples import Sample

_MOST_GROWTH = 1.1  # What a smaller pack is worth. Recomputing its layers would add a third.


class Forest(NamedTuple):
    """Samples in the order of `PrefixTrees`. `paths` has the places of each sample's inputs."""

    samples: Sequence[Sample]
    paths: list[Int[np.ndarray, " length"]]
    levels: Int[np.ndarray, " size"]

    @property
    def size(self) -> int:
        return len(self.levels)


def forests(
    samples: Sequence[Sample], most_tokens: int, levels: int | None, preferred: int | None = None
) -> Iterator[Forest]:
    """Yields a forest for each group, or several if it has more than `most_tokens`.

    A group is cut down to `preferred` tokens if little then stands twice, as with a short prompt.
    """
    ordered = sorted(samples, key=lambda sample: (sample.prompt, sample.inputs.tobytes()))
    for _, members in itertools.groupby(ordered, lambda sample: sample.prompt):
        for forest in _within(list(members), most_tokens, levels):
            pieces = [forest]
            if preferred and forest.size > preferred:
                pieces = list(_within(list(forest.samples), preferred, levels))
            cheap = sum(piece.size for piece in pieces) <= _MOST_GROWTH * forest.size
            yield from pieces if cheap else [forest]


def _within(samples: list[Sample], most_tokens: int, levels: int | None) -> Iterator[Forest]:
    whole = _forest(samples, levels)
    if whole.size <= most_tokens or len(samples) == 1:
        yield whole
        return
    sizes = np.maximum.accumulate([path[-1] + 1 for path in _forest(samples, None).paths])
    fitting = int(np.clip(np.searchsorted(sizes, most_tokens, "right"), 1, len(samples) - 1))
    yield from _within(samples[:fitting], most_tokens, levels)
    yield from _within(samples[fitting:], most_tokens, levels)


def _forest(samples: list[Sample], levels: int | None) -> Forest:
    """Builds the trie of sorted samples. A node on the last of `levels` has no branch.

    With `levels`, the child that has the most samples goes last, and so takes no further level.
    """
    shared = [_common_length(a.inputs, b.inputs) for a, b in itertools.pairwise(samples)]
    paths = [np.empty(len(sample.inputs), np.int32) for sample in samples]
    token_levels: list[int] = []
    pending = [(range(len(samples)), 0, 0)]  # Some samples, their tokens so far, and their level.
    while pending:
        members, start, level = pending.pop()
        between = shared[members.start : members.stop - 1]
        stop = min(between, default=len(paths[members.start]))
        cuts = [members.start + 1 + index for index, length in enumerate(between) if length == stop]
        if between and level + 1 == levels:
            pending += [(range(member, member + 1), start, level) for member in members]
            continue
        for member in members:
            paths[member][start:stop] = len(token_levels) + np.arange(stop - start)
        token_levels += [level] * (stop - start)
        if between:
            edges = itertools.pairwise([members.start, *cuts, members.stop])
            children = [range(*edge) for edge in edges][::-1]
            if levels:
                children.sort(key=len, reverse=True)
            pending += [(child, stop, level + (n > 0)) for n, child in enumerate(children)]
    return Forest(samples, paths, np.array(token_levels, np.int32))


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = (a[:length] != b[:length]).any(axis=1)
    common = int(differs.argmax()) if differs.any() else length
    # Samples may differ only in their experts. An image's tokens have one id, and stay together.
    while 0 < common < length and a[common - 1, 0] == a[common, 0] == b[common, 0]:
        common -= 1
    return common
