"""MaxText's `MaxEngine`, on the step, pages and sampler that vLLM drives."""

import functools
import logging
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from maxtext_vllm import host
from maxtext_vllm.adapters.jetstream.choosing import Chooser
from maxtext_vllm.adapters.jetstream.engine_api import ExistingPrefix, ResultTokens
from maxtext_vllm.adapters.jetstream.pages import Cached
from maxtext_vllm.adapters.jetstream.served import Params, ServedModel, engine_mesh
from maxtext_vllm.adapters.jetstream.state import DecodeState, Slots, checked_slot, slots_of
from maxtext_vllm.adapters.jetstream.token_utils import HuggingFaceTokenizer, TokenizerParameters
from maxtext_vllm.compat.ambient_mesh import no_ambient_mesh
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime import aot, tuning
from maxtext_vllm.runtime.batching import padded
from maxtext_vllm.runtime.model_runner import PassOutput
from maxtext_vllm.runtime.sampling_ops import FAILED

logger = logging.getLogger(__name__)

type Prefix = dict[str, Any]


class MaxEngine:
    """Prefill a prompt, insert it into a slot, and generate for all the slots at once.

    `prefill` and `generate` also take MaxText's `algorithm`, `topk`, `nucleus_topp` and
    `temperature`, over the config's. docs/maxengine.md has the rest.
    """

    samples_per_slot = 1
    colocated_cpus = None

    def __init__(self, config: Config, devices: Sequence[jax.Device] | None = None) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must come from initialize, not be a {type(config).__name__}.")
        self.config = config
        self.mesh: Mesh = engine_mesh(config, devices)
        self.max_concurrent_decodes = int(config.per_device_batch_size * self.mesh.size)
        if not self.max_concurrent_decodes:
            raise ConfigError(f"per_device_batch_size gives no slot on {self.mesh.size} devices.")
        self._chooser = Chooser(config)
        self._model = ServedModel(config, self.mesh, self.max_concurrent_decodes)
        self._runner = self._model.runner
        self._max_length = self._runner.limits.max_length
        self.max_prefill_length = config.max_prefill_predict_length or self._max_length
        self.use_chunked_prefill = config.use_chunked_prefill
        self.prefill_chunk_size = config.prefill_chunk_size
        self._latest: Callable[[], Slots | None] = lambda: None

    @no_ambient_mesh()
    def load_params(self, rng: Any = None, *, params: Any = None) -> Params:
        """From the config's files, or from `params`: a model or its state, ours or MaxText's."""
        if rng is not None:
            self._chooser.reseed(rng)
        return self._model.load(params)

    def get_tokenizer(self) -> TokenizerParameters:
        config = self.config
        ends = self._model.files.end_tokens()
        chat = config.use_chat_template, config.system_prompt
        return TokenizerParameters(
            config.tokenizer_path or config.source, config.token, *chat, ends
        )

    def build_tokenizer(self, metadata: TokenizerParameters) -> HuggingFaceTokenizer:
        return HuggingFaceTokenizer(metadata)

    def get_prefix_destination_sharding(self) -> NamedSharding:
        """Of a prefix's arrays. Its pages stay in this engine's KV cache."""
        return self._runner.plan.sharding()

    @no_ambient_mesh()
    def init_decode_state(self, rng: Any = None) -> DecodeState:
        """Every slot empty. No randomness is needed."""
        count = self.max_concurrent_decodes
        slots = Slots(count, self)
        logits = np.zeros((count, 1, self._runner.config.vocab.size), np.float32)
        self._latest = weakref.ref(slots)
        return slots.next_state(
            {name: np.zeros((count, 1), np.int32) for name in ("tokens", "generated_tokens")},
            token_logp=np.zeros((count, 1), np.float32),
            logits=jax.device_put(logits, self.get_prefix_destination_sharding()),
        )

    def prefill(
        self, *, slot: int | None = None, request_id: Any = None, **arguments: Any
    ) -> tuple[Prefix, ResultTokens]:
        """`prefill_multisampling` for one sample. Whatever `slot` is, the prefix fits any."""
        if slot is not None:
            checked_slot(slot, self.max_concurrent_decodes)
        return self.prefill_multisampling(num_samples=1, **arguments)

    @no_ambient_mesh()
    def prefill_multisampling(
        self,
        *,
        params: Params,
        padded_tokens: Any,
        true_length: int,
        existing_prefix: ExistingPrefix | None = None,
        rng: Any = None,
        num_samples: int = 1,
        return_prompt_logp: bool = False,
        **sampling: Any,
    ) -> tuple[Prefix, ResultTokens]:
        """A prefix, which holds its pages until it is dropped, and each sample's first token."""
        if num_samples < 1:
            raise ValueError(f"num_samples must be 1 or more, not {num_samples}.")
        self._model.use(params)
        runner = self._runner
        parameters_at = self._chooser.parameters(rng, sampling)
        cached = self._continued(existing_prefix)
        try:
            tokens = self._prompt(padded_tokens, operator.index(true_length), len(cached.tokens))
            chunks = cached.manager.extend([(cached, tokens)], self._promised())
            outputs = runner.forward(chunks, [len(tokens) - 1])
        except BaseException:  # A traceback would keep the pages.
            cached.release()
            raise
        most = runner.row_buckets.largest
        parts = []
        for first in range(0, num_samples, most):
            rows = range(first, min(first + most, num_samples))
            logits = runner.logits_at(outputs[-1], [outputs[-1].num_tokens - 1] * len(rows))
            parameters = [parameters_at(row, len(cached.tokens)) for row in rows]
            parts.append(self._chooser.choose(runner.sampler, logits, parameters))
        chosen, logps = (np.concatenate(each)[:, None] for each in zip(*parts, strict=True))
        if (chosen == FAILED).any():
            cached.release()
            raise FloatingPointError("The logits are not finite. Check the weights and the dtype.")
        prefix = {
            "cache": cached,
            "logits": np.array(logits)[:1, None],
            "tokens": chosen,
            "token_logp": logps,
            "next_pos": np.array([[len(cached.tokens)]], np.int32),
            "generated_tokens": np.zeros_like(chosen),
            "prompt_logp": None,
        }
        if return_prompt_logp:
            prefix["prompt_logp"] = self._prompt_logp(outputs, tokens, len(padded_tokens))
        data = np.hstack([chosen, np.ones_like(chosen), np.zeros_like(chosen)])
        return prefix, ResultTokens(data, samples_per_slot=num_samples, log_prob=logps)

    def _continued(self, existing: ExistingPrefix | None) -> Cached:
        kept = [] if existing is None else np.ravel(existing.common_prefix_tokens).tolist()
        if existing is None or not kept:
            return self._model.pages.sequence()
        if not self.use_chunked_prefill:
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
        most = max(self.max_prefill_length, self.use_chunked_prefill * self.prefill_chunk_size)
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
        """Pages kept from prefills: all that running streams can need, if there is room."""
        pages = self._model.pages
        slots = self._latest()
        running = [stream for stream in (slots.streams if slots else ()) if stream]
        full = pages.pages_for(self._max_length)
        if pages.count <= self.max_concurrent_decodes * full:
            return len(running)
        return sum(full - len(stream.pages) + stream.ends_mid_page for stream in running)

    def _prompt_logp(self, outputs: list[PassOutput], tokens: list[int], width: int) -> np.ndarray:
        """NaN for the first token and for padding."""
        logps = np.full((1, width), np.nan, np.float32)
        for rows, logits in self._runner.logits(outputs, range(len(tokens) - 1)):
            scores = self._runner.sampler.score(logits, padded(tokens[1:][rows], len(logits)), 0)
            logps[0, 1:][rows] = np.asarray(scores.values)[: rows.stop - rows.start, 0]
        return logps

    def insert(
        self, prefix: Prefix, decode_state: DecodeState, slot: int, request_id: Any = None
    ) -> DecodeState:
        """Shares the prefix's pages with the slot, and frees those that it held."""
        return self.bulk_insert(prefix, decode_state, [slot])

    def bulk_insert(
        self, prefix: Prefix, decode_state: DecodeState, slots: Sequence[int]
    ) -> DecodeState:
        """Each of the prefix's samples into its slot; or its one sample into them all."""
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
        for row in rows:
            held.put(row, cached.manager.sequence(cached, len(cached.tokens)))
        self._latest = weakref.ref(held)
        return held.next_state(decode_state, **changes)

    @no_ambient_mesh()
    def generate(
        self,
        params: Params,
        decode_state: DecodeState,
        sampler: None = None,
        rng: Any = None,
        **sampling: Any,
    ) -> tuple[DecodeState, ResultTokens]:
        """A token for each slot. One that is empty, or at `max_target_length`, is not `valid`."""
        held = slots_of(decode_state, self)
        self._model.use(params)
        runner = self._runner
        parameters_at = self._chooser.parameters(rng, {**sampling, "sampler": sampler})
        streams = {
            i: s for i, s in enumerate(held.streams) if s and len(s.tokens) < self._max_length
        }
        live = list(streams)
        last = self._ids(np.asarray(decode_state["tokens"])[live, 0])
        growth = [(stream, [token]) for stream, token in zip(streams.values(), last, strict=True)]
        outputs = runner.forward(self._model.pages.extend(growth), range(len(live)))
        self._latest = weakref.ref(held)

        tokens, valid = np.zeros((2, len(held.streams), 1), np.int32)
        logps = np.zeros(tokens.shape, np.float32)
        kept = decode_state["logits"]
        for rows, logits in runner.logits(outputs, range(len(live))):
            block = live[rows]
            parameters = [parameters_at(slot, len(streams[slot].tokens)) for slot in block]
            tokens[block, 0], logps[block, 0] = self._chooser.choose(
                runner.sampler, logits, parameters
            )
            # Last, so that the copy runs while the host prepares the next step.
            kept = _keep(kept, logits, padded(block, len(logits), fill=len(tokens)))
            valid[block] = 1
        for slot in np.flatnonzero(tokens == FAILED).tolist():
            logger.error("Slot %d ends: its logits are not finite.", slot)
            tokens[slot] = valid[slot] = 0
            held.put(slot, None)
        counts = np.asarray(decode_state["generated_tokens"]) + valid
        state = held.next_state(
            decode_state, logits=kept, tokens=tokens, token_logp=logps, generated_tokens=counts
        )
        return state, ResultTokens(np.hstack([tokens, valid, counts]), log_prob=logps)

    def release_pages(self, slot: int) -> None:
        """Empties a slot of the decode state that was used last."""
        index = checked_slot(slot, self.max_concurrent_decodes)
        if held := self._latest():
            held.put(index, None)

    free_resource = release_pages

    def prefill_aot(
        self, params: Params, padded_tokens: Any, true_length: int, rng: Any = None
    ) -> tuple[Prefix, ResultTokens]:
        return self.prefill(
            params=params, padded_tokens=padded_tokens, true_length=true_length, rng=rng
        )

    def generate_aot(
        self, params: Params, decode_state: DecodeState, rng: Any = None
    ) -> tuple[DecodeState, ResultTokens]:
        return self.generate(params, decode_state, rng=rng)

    @no_ambient_mesh()
    def aot_compile(
        self,
        params: Params,
        pass_rng_shape: bool = False,
        xla_flags: Mapping[str, Any] | None = None,
    ) -> tuple[Callable[..., tuple[DecodeState, ResultTokens]], Params, Callable[..., DecodeState]]:
        """Compiles everything, with the layouts that XLA prefers for the weights and the KV cache.

        Gives `generate_aot`, the parameters in those layouts, and `init_decode_state`. Both
        functions take a key or None, whatever `pass_rng_shape` is.
        """
        config = self._model.use(params).config
        runner = self._runner
        last = self._model.pages.count - 1
        tuning.choose_layouts(runner, self.max_concurrent_decodes, xla_flags or {})
        runner.kv_cache.copy_page(last, last)
        latest = self._latest
        kept = self.init_decode_state()["logits"]
        for logits in aot.warm_up(runner):
            kept = _keep(kept, logits, padded([], len(logits), fill=len(kept)))
        self._latest = latest
        placed = self._model.use(Params(runner.weights.by_name(), config))
        return self.generate_aot, placed, self.init_decode_state

    def print_stats(self, label: str = "") -> None:
        pages = self._model.pages
        total, available = host.memory()
        print(
            f"{label}: {pages.count - pages.free} of {pages.count} KV pages in use; on each device "
            f"{self._runner.weights.nbytes / 2**20:,.0f} MiB of weights and "
            f"{pages.count * self._runner.kv_cache.page_bytes / 2**20:,.0f} MiB of pool; "
            f"{available / 2**30:.1f} of {total / 2**30:.1f} GiB of host memory free"
        )


@functools.partial(jax.jit, donate_argnums=0)
def _keep(kept: jax.Array, logits: jax.Array, slots: jax.Array) -> jax.Array:
    return kept.at[slots, 0].set(logits, mode="drop")
