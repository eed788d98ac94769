"""Sampling on the device, with vLLM's options in vLLM's order."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.runtime.batching import Buckets
from maxtext_vllm.runtime.sampling import sampling_ops as ops
from maxtext_vllm.runtime.sampling.sampling_ops import Logits, Scores
from maxtext_vllm.runtime.sampling.vocab_shards import WHOLE, WholeVocab
from maxtext_vllm.runtime.token_slots import NO_SLOT, recall
from maxtext_vllm.utils.integers import cdiv

_ADJUSTMENTS_A_CALL = 2048
_ADJUSTMENTS_A_ROW = 1024  # What an accelerator's one program has room for, on average.
_NAMED_TOKENS = 128  # The most that vLLM lets a request name.


class LogitAdjustments(NamedTuple):
    """Changes to distinct tokens' logits. `amounts` has the rows of `sampling_ops.adjust`."""

    tokens: np.ndarray
    amounts: np.ndarray


class SamplingParameters(NamedTuple):
    """How to choose one row's token. The same `seed` and `counter` give the same randomness.

    `rewind` is a slot of `last_tokens`, whose number the device takes from `counter`.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    counter: int = 0
    allowed: np.ndarray | None = None
    adjustments: LogitAdjustments | None = None
    rewind: int = NO_SLOT

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


@dataclasses.dataclass(frozen=True)
class LogprobOptions:
    """Scores are logits unless `normalize`, and the model's own unless `processed`.

    With `tempered`, the model's own are divided by the temperature, as a trainer scores them.
    """

    max_logprobs: int = 0
    normalize: bool = True
    processed: bool = False
    tempered: bool = False


class SamplerOutput(NamedTuple):
    """The sampled tokens and their scores.

    `scores` may have more columns than were asked for. `values` is for `Sampler.pick`.
    """

    tokens: Int[Array, " rows"]
    scores: Scores | None
    values: Logits | None


class _Stages(NamedTuple):
    """Which stages run. One set does another's work too if it is no less in any field."""

    mask: bool = False
    adjust: bool = False
    temperature: bool = False
    truncate: bool = False
    draw: bool = False
    top_k: bool = False  # Which cuts `truncate` makes, beside min_p's.
    top_p: bool = False
    num_logprobs: int = -1  # Not even the chosen token's.
    values: bool = False

    def covers(self, other: "_Stages") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


_EVERYTHING = _Stages(
    mask=True, adjust=True, temperature=True, truncate=True, draw=True, top_k=True, top_p=True
)


class _Arguments(NamedTuple):
    """Each stage's arrays, or None where it does not run."""

    allowed: Any = None
    adjustments: Any = None
    temperature: Any = None
    cuts: Any = None
    randomness: Any = None
    rewinds: Any = None
    offset: Any = None


def key_words(seed: Any) -> list[int]:
    """Returns the numbers in a seed: an integer, or a JAX key of any generator, typed or raw."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return [int(word) % 2**64 for word in np.asarray(seed).flat]


def mask_words(vocab_size: int) -> int:
    return cdiv(vocab_size, 32)


class Sampler:
    """Samples tokens from logits. On a CPU a batch runs only the stages that it needs.

    An accelerator runs one program: the first of a few that has all of those stages. Only with
    `rewinds` may a row have a `rewind`.
    """

    def __init__(
        self,
        backend: Backend,
        sharding: Sharding,
        num_slots: int,
        options: LogprobOptions,
        vocab: WholeVocab = WHOLE,
        rewinds: bool = False,
    ) -> None:
        self._fused = backend.fuses_step
        self._program = _fused(tuple(backend.sampler_options().items()))
        self._sharding = sharding
        self._vocab = vocab
        self._num_slots = num_slots
        self._rewinds = rewinds
        self.options = options
        most = options.max_logprobs
        self.widths = Buckets(tuple(sorted({min(most, n) for n in (0, 32, 256, 2048, most)})))
        self._variants = _variants(self.widths.sizes) if self._fused else []

    @functools.cached_property
    def last_tokens(self) -> Array:
        """Holds the last sampled tokens on the device, where they replace placeholders."""
        return jax.device_put(np.zeros(self._num_slots, np.int32), self._sharding)

    def sample(
        self,
        logits: Logits,
        parameters: Sequence[SamplingParameters],
        *,
        num_logprobs: int | None = None,
        keep_values: bool = False,
        offset: int | None = None,
    ) -> SamplerOutput:
        """Samples a token for each leading row, and keeps it in `last_tokens` from `offset` on."""
        cut = [row for row in parameters if row.truncates]
        stages = _Stages(
            mask=any(row.allowed is not None for row in parameters),
            adjust=any(row.adjustments is not None for row in parameters),
            temperature=any(row.temperature not in (0, 1) for row in parameters),
            truncate=bool(cut),
            # A CPU's one program for both finds them among the same few candidates.
            top_k=any(row.top_k > 0 or not self._fused for row in cut),
            top_p=any(row.top_p < 1 or not self._fused for row in cut),
            draw=any(row.temperature > 0 for row in parameters),
            num_logprobs=-1 if num_logprobs is None else self.widths.fit(num_logprobs),
            values=keep_values,
        )
        if not self._fused:
            return self._run(stages, logits, parameters, offset)
        variant = next(variant for variant in self._variants if variant.covers(stages))
        tokens, scores, values = self._run(variant, logits, parameters, offset)
        if num_logprobs is None:
            scores = None
        jax.copy_to_host_async((tokens, scores))
        return SamplerOutput(tokens, scores, values if keep_values else None)

    def score(self, logits: Logits, tokens: Array | np.ndarray, num_logprobs: int) -> Scores:
        """Returns the scores of given tokens, such as a prompt's, and of the likeliest ones."""
        values = ops.log_softmax(logits) if self.options.normalize else logits
        return ops.score(self._vocab, values, tokens, best=self.widths.fit(num_logprobs))

    def pick(self, values: Logits, named: Sequence[Sequence[int]]) -> Float[Array, "rows n"]:
        """Returns an array in which row i starts with the values of the tokens `named[i]`."""
        tokens = np.zeros((len(values), _NAMED_TOKENS), np.int32)
        for row, own in zip(tokens, named, strict=False):
            row[: len(own)] = own
        return ops.pick(self._vocab, values, tokens)

    def trace(self, logits: Any, last_tokens: Any) -> Iterator[jax.stages.Traced]:
        """Traces each program that an accelerator may run on logits of this shape."""
        for stages in self._variants:
            arguments, _ = self._arguments(stages, logits.shape, [], None)
            yield self._program.trace(
                stages, self.options, self._vocab, logits, logits, last_tokens, arguments
            )

    def warm_up(self, logits: Logits) -> None:
        """Compiles all of sampling and scoring for logits of this shape."""
        greedy = [_Stages(num_logprobs=width) for width in self.widths.sizes]
        for stages in self._variants or [_EVERYTHING, *greedy]:
            jax.block_until_ready(self._run(stages, logits, [], self._num_slots))
        if self._fused:
            (nothing,) = _adjustment_calls({}, len(logits), self._capacity(len(logits)))
            ops.adjust(self._vocab, logits, *nothing)
        self.pick(logits, [])
        for width in self.widths.sizes:
            jax.block_until_ready(self.score(logits, np.zeros(len(logits), np.int32), width))

    def _run(
        self,
        stages: _Stages,
        logits: Logits,
        parameters: Sequence[SamplingParameters],
        offset: int | None,
    ) -> SamplerOutput:
        arguments, overflow = self._arguments(stages, logits.shape, parameters, offset)
        adjusted = logits
        for places, amounts in overflow:
            adjusted = ops.adjust(self._vocab, adjusted, places, amounts)
        run = self._program if self._fused else _sample
        output, self.last_tokens = run(
            stages, self.options, self._vocab, logits, adjusted, self.last_tokens, arguments
        )
        return output

    def _capacity(self, rows: int) -> int:
        return rows * _ADJUSTMENTS_A_ROW if self._fused else _ADJUSTMENTS_A_CALL

    def _arguments(
        self,
        stages: _Stages,
        shape: tuple[int, ...],
        parameters: Sequence[SamplingParameters],
        offset: int | None,
    ) -> tuple[_Arguments, list[tuple[np.ndarray, np.ndarray]]]:
        """Returns the stages' arguments, and the adjustments that those have no room for."""
        num_rows, columns = shape
        vocab = self._vocab.size(columns)
        rows = [*parameters, *[SamplingParameters()] * (num_rows - len(parameters))]
        arrays: dict[str, Any] = {}
        overflow: list[tuple[np.ndarray, np.ndarray]] = []
        if stages.mask:
            everything = np.full(mask_words(vocab), 0xFFFFFFFF, np.uint32)
            masks = [everything if row.allowed is None else row.allowed for row in rows]
            arrays["allowed"] = np.stack(masks)
        if stages.adjust:
            given = {i: row.adjustments for i, row in enumerate(rows) if row.adjustments}
            calls = _adjustment_calls(given, num_rows, self._capacity(num_rows))
            arrays["adjustments"], *overflow = calls
        if stages.temperature:
            arrays["temperature"] = np.array([row.temperature or 1 for row in rows], np.float32)
        if stages.truncate:
            min_p, top_k, top_p = np.array([_cuts(row, vocab) for row in rows], np.float32).T
            arrays["cuts"] = min_p, top_k if stages.top_k else None, top_p if stages.top_p else None
        if stages.draw:
            keys = [(r.seed >> 32 & 0xFFFFFFFF, r.seed & 0xFFFFFFFF, r.counter) for r in rows]
            random = np.array([row.temperature > 0 for row in rows])
            arrays["randomness"] = np.array(keys, np.uint32), random
            if self._rewinds:
                arrays["rewinds"] = np.array([row.rewind for row in rows], np.int32)
        if offset is not None or self._fused:
            arrays["offset"] = np.int32(self._num_slots if offset is None else offset)
        return _Arguments(**arrays), overflow


def _variants(widths: Sequence[int]) -> list[_Stages]:
    """Returns the sets of stages that an accelerator compiles, cheapest first.

    All give the chosen token's log-probability, which costs an accelerator next to nothing.
    """
    greedy = _Stages(num_logprobs=0)
    draw = greedy._replace(temperature=True, draw=True)
    top_k = draw._replace(truncate=True, top_k=True)
    top_p = draw._replace(truncate=True, top_p=True)
    truncate = top_k._replace(top_p=True)
    everything = _EVERYTHING._replace(num_logprobs=0)
    scored = [
        stages._replace(num_logprobs=width, values=True)
        for width in widths[1:] or widths
        for stages in (greedy, truncate, everything)
    ]
    return [greedy, draw, top_k, top_p, truncate, everything, *scored]


def _cuts(row: SamplingParameters, vocab: int) -> tuple[float, int, float]:
    if not row.truncates:
        return 0, 0, 1
    return row.min_p, row.top_k if row.top_k < vocab else 0, row.top_p


def _adjustment_calls(
    adjustments: dict[int, LogitAdjustments], num_rows: int, capacity: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns arguments for one or more calls of `ops.adjust`, which drops their padding.

    The padding's places are out of range.
    """
    total = sum(len(each.tokens) for each in adjustments.values())
    size = max(cdiv(total, capacity), 1) * capacity
    places = np.full((2, size), num_rows, np.int32)
    amounts = np.zeros((3, size), np.float32)
    end = 0
    for row, each in adjustments.items():
        part = slice(end, end + len(each.tokens))
        places[0, part] = row
        places[1, part] = each.tokens
        amounts[:, part] = each.amounts
        end = part.stop
    starts = range(0, size, capacity)
    return [(places[:, i : i + capacity], amounts[:, i : i + capacity]) for i in starts]


def _sample(
    stages: _Stages,
    options: LogprobOptions,
    vocab: WholeVocab,
    raw: Logits,
    logits: Logits,
    last_tokens: Array,
    arguments: _Arguments,
    fixed_passes: bool = False,
) -> tuple[SamplerOutput, Array]:
    if stages.mask:
        logits = ops.mask(vocab, logits, arguments.allowed)
    if stages.adjust:
        logits = ops.adjust(vocab, logits, *arguments.adjustments)
    if stages.temperature:
        logits = ops.apply_temperature(logits, arguments.temperature)
    if stages.truncate:
        logits = ops.truncate(vocab, logits, *arguments.cuts, fixed_passes=fixed_passes)
    if stages.draw:
        keys, random = arguments.randomness
        if arguments.rewinds is not None:
            back = recall(last_tokens, arguments.rewinds).astype(np.uint32)
            keys = keys - back[:, None] * np.array([0, 0, 1], np.uint32)
        tokens = ops.draw(vocab, logits, keys, random)
    else:
        tokens = ops.greedy(vocab, logits)
    if arguments.offset is not None:
        last_tokens = ops.remember(last_tokens, tokens, arguments.offset)
    if stages.num_logprobs < 0:
        return SamplerOutput(tokens, None, None), last_tokens
    values = logits if options.processed else raw
    if options.tempered and stages.temperature:
        values = ops.apply_temperature(raw, arguments.temperature)
    if options.normalize:
        values = ops.log_softmax(values)
    scores = ops.score(vocab, values, tokens, best=stages.num_logprobs)
    return SamplerOutput(tokens, scores, values if stages.values else None), last_tokens


@functools.cache
def _fused(options: tuple[tuple[str, Any], ...]) -> Any:
    program = functools.partial(_sample, fixed_passes=True)
    return jax.jit(program, static_argnums=(0, 1, 2), compiler_options=dict(options))
