"""What `MaxEngine`'s calls do. They run on its queue's thread, and say how to be taken back."""

import dataclasses
import functools
import itertools
import logging
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from maxtext_vllm.adapters.jetstream.choosing import Chooser
from maxtext_vllm.adapters.jetstream.engine_api import ExistingPrefix, ResultTokens
from maxtext_vllm.adapters.jetstream.page_state import PageState
from maxtext_vllm.adapters.jetstream.pages import Cached
from maxtext_vllm.adapters.jetstream.served import Params, ServedModel
from maxtext_vllm.adapters.jetstream.state import DecodeState, Slots, slots_of
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.batching import padded
from maxtext_vllm.runtime.compilation import aot, tuning
from maxtext_vllm.runtime.model_runner import PassOutput
from maxtext_vllm.runtime.sampling.sampling_ops import FAILED
from maxtext_vllm.utils.call_queue import Call

logger = logging.getLogger(__name__)

type Prefix = dict[str, Any]


class Operations:
    def __init__(self, config: Config, model: ServedModel, num_slots: int) -> None:
        self._model = model
        self._runner = model.runner
        self._num_slots = num_slots
        self._max_length = model.runner.limits.max_length
        self._max_prefill_length = config.prefill_limit or self._max_length
        self._chunk_size = config.prefill_chunk_size if config.use_chunked_prefill else 0
        self.chooser = Chooser(config)
        self._latest: Callable[[], Slots | None] = lambda: None

    def use(self, params: Params, rng: Any) -> Params:
        self._model.use(params)
        if rng is not None:
            self.chooser.reseed(rng)
        return params

    def init_decode_state(self, call: Call) -> DecodeState:
        count = self._num_slots
        slots = Slots(count, self)
        slots.logits = self._no_logits()
        self._make_latest(call, slots)
        return slots.next_state(
            {name: np.zeros((count, 1), np.int32) for name in ("tokens", "generated_tokens")},
            token_logp=np.zeros((count, 1), np.float32),
        )

    def _no_logits(self) -> jax.Array:
        plan = self._runner.plan
        shape = self._num_slots, 1, self._runner.config.vocab.size
        axes = None, None, "vocab"
        sharding = plan.sharding(*axes) if plan.shape(axes, shape) == shape else plan.sharding()
        return jax.device_put(np.zeros(shape, np.float32), sharding)

    def _make_latest(self, call: Call, slots: Slots) -> None:
        call.on_undo(setattr, self, "_latest", self._latest)
        self._latest = weakref.ref(slots)

    def prefill(
        self,
        call: Call,
        params: Params,
        padded_tokens: Any,
        true_length: int,
        existing_prefix: ExistingPrefix | None = None,
        rng: Any = None,
        num_samples: int = 1,
        return_prompt_logp: bool = False,
        **sampling: Any,
    ) -> tuple[Prefix, ResultTokens]:
        if num_samples < 1:
            raise ValueError(f"num_samples must be 1 or more, not {num_samples}.")
        self._model.use(params)
        runner = self._runner
        parameters_at = self.chooser.parameters(call, rng, sampling)
        cached = self._continued(existing_prefix)
        call.on_undo(cached.release)
        tokens = self._prompt(padded_tokens, operator.index(true_length), len(cached.tokens))
        chunks = cached.manager.extend([(cached, tokens)], self._promised())
        computed = len(chunks[0].token_ids)
        outputs = self._model.forward(chunks, [computed - 1])
        most = runner.row_buckets.largest
        parts = []
        for first in range(0, num_samples, most):
            rows = range(first, min(first + most, num_samples))
            logits = runner.logits_at(outputs[-1], [outputs[-1].num_tokens - 1] * len(rows))
            parameters = [parameters_at(row, len(cached.tokens)) for row in rows]
            parts.append(self.chooser.choose(runner.sampler, logits, parameters))
        chosen, logps = (np.concatenate(each)[:, None] for each in zip(*parts, strict=True))
        if (chosen == FAILED).any():
            raise FloatingPointError("The logits are not finite. Check the weights and the dtype.")
        prefix = {
            "cache": cached,
            "logits": np.array(logits)[:1, None, : runner.config.vocab.size],
            "tokens": chosen,
            "token_logp": logps,
            "next_pos": np.array([[len(cached.tokens)]], np.int32),
            "generated_tokens": np.zeros_like(chosen),
            "prompt_logp": None,
        }
        if return_prompt_logp:
            prefix["prompt_logp"] = self._prompt_logp(outputs, computed, tokens, len(padded_tokens))
        data = np.hstack([chosen, np.ones_like(chosen), np.zeros_like(chosen)])
        return prefix, ResultTokens(data, samples_per_slot=num_samples, log_prob=logps)

    def _continued(self, existing: ExistingPrefix | None) -> Cached:
        kept = [] if existing is None else np.ravel(existing.common_prefix_tokens).tolist()
        if existing is None or not kept:
            return self._model.pages.sequence()
        if not self._chunk_size:
            raise ConfigError("existing_prefix needs use_chunked_prefill=true.")
        if self._own(existing.cache).tokens[: len(kept)] != kept:
            raise ValueError(
                f"common_prefix_tokens ({len(kept)}) are not the start of the cache's "
                f"{len(existing.cache.tokens)} tokens. Give those that were prefilled, unpadded."
            )
        return self._model.pages.sequence(existing.cache, len(kept))

    def _own(self, cache: Any) -> Cached:
        if not isinstance(cache, Cached) or cache.manager is not self._model.pages:
            raise ValueError("The prefix must come from this engine's prefill: it owns the pages.")
        return cache

    def _prompt(self, padded_tokens: Any, length: int, before: int) -> list[int]:
        tokens = np.asarray(padded_tokens)
        if length < 1:
            raise ValueError(f"The prompt is empty: true_length is {length}.")
        if tokens.ndim != 1 or length > len(tokens):
            raise ValueError(
                f"true_length {length} is beyond padded_tokens, of shape {tokens.shape}."
            )
        most = max(self._max_prefill_length, self._chunk_size)
        if length > most or before + length >= self._max_length:
            raise ValueError(
                f"The prompt is too long: {before + length} tokens. One prefill takes {most} "
                f"(max_prefill_predict_length), and max_target_length is {self._max_length}."
            )
        return self._ids(tokens[:length])

    def _ids(self, tokens: np.ndarray) -> list[int]:
        vocab = self._runner.config.vocab.size
        if tokens.dtype.kind not in "iu" or ((tokens < 0) | (tokens >= vocab)).any():
            raise ValueError(f"Tokens must be integers within the vocabulary of {vocab}.")
        return list(tokens.tolist())

    def _promised(self) -> int:
        """Returns how many pages a prefill must leave free for the running streams.

        That is all that they can need if the cache has room for it, and otherwise one each.
        """
        pages = self._model.pages
        slots = self._latest()
        running = [stream for stream in (slots.streams if slots else ()) if stream]
        full = pages.pages_for(self._max_length)
        if pages.count <= self._num_slots * full:
            return len(running)
        return sum(full - len(stream.pages) + stream.ends_mid_page for stream in running)

    def _prompt_logp(
        self, outputs: list[PassOutput], computed: int, tokens: list[int], width: int
    ) -> np.ndarray:
        """Returns the log-probabilities of `tokens`, which are the last of the `computed` ones.

        The first of `tokens`, and the padding up to `width`, get NaN.
        """
        logps = np.full((1, width), np.nan, np.float32)
        for rows, logits in self._runner.logits(
            outputs, range(computed - len(tokens), computed - 1)
        ):
            scores = self._runner.sampler.score(logits, padded(tokens[1:][rows], len(logits)), 0)
            logps[0, 1:][rows] = np.asarray(scores.values)[: rows.stop - rows.start, 0]
        return logps

    def insert(
        self,
        call: Call,
        prefix: Prefix,
        decode_state: DecodeState,
        slots: Sequence[int],
        thread: int,
    ) -> DecodeState:
        held = slots_of(decode_state, self)
        cached = self._own(prefix.get("cache"))
        rows = [held.index(slot) for slot in slots]
        if len(prefix["tokens"]) not in (1, len(rows)) or len(set(rows)) < len(rows):
            raise ValueError(
                f"The prefix has {len(prefix['tokens'])} samples, for slots {rows}. Give "
                "bulk_insert a different slot for each."
            )
        names = "tokens", "token_logp", "generated_tokens"
        changes = {name: np.array(decode_state[name]) for name in names}
        for name in names:
            changes[name][rows] = prefix[name]
        call.on_undo(held.restorer(rows))
        for row in rows:
            held.insert(row, cached.manager.sequence(cached, len(cached.tokens)), thread)
        self._make_latest(call, held)
        return held.next_state(decode_state, **changes)

    def generate(
        self,
        call: Call,
        params: Params,
        decode_state: DecodeState,
        rng: Any,
        options: dict[str, Any],
    ) -> tuple[DecodeState, ResultTokens]:
        held = slots_of(decode_state, self)
        self._model.use(params)
        runner = self._runner
        parameters_at = self.chooser.parameters(call, rng, options)
        streams = {
            i: s for i, s in enumerate(held.streams) if s and len(s.tokens) < self._max_length
        }
        live = list(streams)
        last = self._ids(np.asarray(decode_state["tokens"])[live, 0])
        growth = [(stream, [token]) for stream, token in zip(streams.values(), last, strict=True)]
        for stream in streams.values():
            call.on_undo(self._model.pages.truncate, stream, len(stream.tokens))
        call.on_undo(lambda: decode_state.update(logits=held.logits))
        chunks = self._model.pages.extend(growth)
        ends = [end - 1 for end in itertools.accumulate(len(chunk.token_ids) for chunk in chunks)]
        outputs = self._model.forward(chunks, ends)
        self._make_latest(call, held)

        tokens, valid = np.zeros((2, len(held.streams), 1), np.int32)
        logps = np.zeros(tokens.shape, np.float32)
        for rows, logits in runner.logits(outputs, ends):
            block = live[rows]
            parameters = [parameters_at(slot, len(streams[slot].tokens)) for slot in block]
            tokens[block, 0], logps[block, 0] = self.chooser.choose(
                runner.sampler, logits, parameters
            )
            # Last, so that the copy runs while the host prepares the next step.
            held.logits = _keep(held.logits, logits, padded(block, len(logits), fill=len(tokens)))
            valid[block] = 1
        failed = np.flatnonzero(tokens == FAILED).tolist()
        call.on_undo(held.restorer(failed))
        for slot in failed:
            logger.error("Slot %d ends: its logits are not finite.", slot)
            tokens[slot] = valid[slot] = 0
            held.streams[slot] = None
        counts = np.asarray(decode_state["generated_tokens"]) + valid
        state = held.next_state(
            decode_state, tokens=tokens, token_logp=logps, generated_tokens=counts
        )
        return state, ResultTokens(np.hstack([tokens, valid, counts]), log_prob=logps)

    def compile(self, params: Params, xla_flags: Mapping[str, Any]) -> Params:
        self._model.use(params)
        runner = self._runner
        last = self._model.pages.count - 1
        tuning.choose_layouts(runner, self._num_slots, xla_flags)
        runner.kv_cache.copy_page(last, last)
        kept = self._no_logits()
        for logits in aot.warm_up(runner):
            kept = _keep(kept, logits, padded([], len(logits), fill=len(kept)))
        return self._model.use(dataclasses.replace(params, weights=runner.weights.by_name()))

    def page_state(self) -> PageState:
        held = self._latest()
        pages = self._model.pages
        streams = held.streams if held else [None] * self._num_slots
        return PageState.of(pages, streams, pages.pages_for(self._max_length))

    def release(self, slot: int) -> None:
        if held := self._latest():
            held.release(slot)

    def release_unless_reused(self, slot: int, thread: int) -> None:
        if held := self._latest():
            held.release_unless_reused(slot, thread)


@functools.partial(jax.jit, donate_argnums=0)
def _keep(kept: jax.Array, logits: jax.Array, slots: jax.Array) -> jax.Array:
    return kept.at[slots, 0].set(logits[:, : kept.shape[-1]], mode="drop")
