"""The paged gated delta rule in plain JAX, for any device.

A page's arrays are taken as one run of bytes, whatever their shapes and types. It starts with the
convolution's last inputs, and the states follow.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.paged import KVPages, sequences_of_tokens
from maxtext_vllm.backends.recurrence import (
    DeltaInputs,
    DeltaProjections,
    DeltaTokens,
    DeltaWeights,
    StatePages,
    delta_tokens,
    one_chunk,
    one_token,
)
from maxtext_vllm.backends.xla.dense_recurrence import by_value_head, chunk_size
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

type Recent = Float[Array, "sequences older_taps channels"]


def recent_shape(config: DeltaNetConfig) -> tuple[int, int]:
    return config.conv_width - 1, config.channels


def states_shape(config: DeltaNetConfig) -> tuple[int, int, int]:
    return config.value_heads, config.key_dim, config.value_dim


def state_size(config: DeltaNetConfig) -> int:
    """Returns how many float32 numbers a state has, with the convolution's last inputs."""
    return math.prod(recent_shape(config)) + math.prod(states_shape(config))


def state_by_head(config: DeltaNetConfig, flat: np.ndarray) -> list[np.ndarray]:
    """Orders a state's bytes for `PortablePages`: each key head's states, and its last inputs."""
    recent, states, _ = np.split(
        flat, [4 * math.prod(recent_shape(config)), 4 * state_size(config)]
    )
    older, heads = config.conv_width - 1, config.key_heads
    keys = 4 * heads * config.key_dim
    inputs = np.split(recent.reshape(older, -1), [keys, 2 * keys], axis=1)
    own = np.concatenate([x.reshape(older, heads, -1) for x in inputs], axis=2)
    return [states.reshape(heads, -1), own.swapaxes(0, 1)]


def convolved(
    config: DeltaNetConfig,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    recent: Recent,
    batch: ForwardBatch,
) -> tuple[DeltaTokens, Recent]:
    """Returns the rule's operands, and each sequence's last inputs after this step.

    `recent` has each sequence's last inputs before it.
    """
    ages = range(config.conv_width - 1, 0, -1)
    history, last = earlier_inputs(inputs.qkv, recent, batch, ages)
    return delta_tokens(config, history, inputs, weights), last


def earlier_inputs(
    x: Float[Array, "tokens channels"], recent: Recent, batch: ForwardBatch, ages: Sequence[int]
) -> tuple[list[Array], Recent]:
    """Returns, for each age, the input that many tokens before each. Then the new `recent`."""
    older = recent.shape[1]
    starts = batch.query_start_loc

    def input_at(sequences: Array, tokens: Array) -> Array:
        offsets = tokens - starts[sequences]
        before = recent[sequences, jnp.clip(offsets + older, 0, older - 1)]
        return jnp.where((offsets < 0)[..., None], before, x[jnp.maximum(tokens, 0)])

    sequences = sequences_of_tokens(batch)
    history = [input_at(sequences, jnp.arange(len(sequences)) - age) for age in ages]
    last = input_at(jnp.arange(len(recent))[:, None], starts[1:, None] + jnp.arange(-older, 0))
    return history, last


@dataclasses.dataclass(frozen=True)
class XlaRecurrence:
    """One-token sequences take the rule as it is defined, and longer ones go a chunk at a time."""

    page_size: int
    name = "XLA"
    borrows_pages = True

    def page(self, config: DeltaNetConfig, dtype: jnp.dtype) -> KVPages:
        return KVPages(jax.ShapeDtypeStruct((state_size(config),), jnp.float32))

    def fits(self, config: DeltaNetConfig, page: KVPages) -> bool:
        return sum(map(_capacity, _spans(page))) >= state_size(config)

    def by_head(self, config: DeltaNetConfig, page: KVPages) -> list[np.ndarray]:
        return state_by_head(config, np.concatenate(_spans(page)))

    def run_length(self, config: DeltaNetConfig, most: int) -> int:
        """Returns how many tokens `run` takes, in a step of at most so many."""
        return min(chunk_size(config), most)

    def run(self, states: Array, tokens: DeltaTokens) -> tuple[Array, Array]:
        """Applies the rule to a run of one sequence's tokens, for every value head."""
        return jax.vmap(one_chunk, in_axes=(0, 1), out_axes=(0, 1))(states, tokens)

    def __call__(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages]:
        inputs = projections.inputs(config)
        pages = StatePages.of(batch, self.page_size)
        stored = jnp.where(pages.continues[:, None], _read(cache, pages.source), 0)
        recent, states, _ = jnp.split(
            stored, [math.prod(recent_shape(config)), state_size(config)], axis=1
        )
        recent = recent.reshape(-1, *recent_shape(config))
        states = states.reshape(-1, *states_shape(config))
        tokens, recent = convolved(config, inputs, weights, recent, batch)
        states, output = _single_tokens(config, states, tokens, batch)
        if len(output) > 1:
            states, output = _chunks(self, config, states, tokens, batch, output)
        rows = jnp.concatenate([x.reshape(len(x), -1) for x in (recent, states)], axis=1)
        return output, _write(cache, jnp.where(pages.used, pages.target, len(cache.keys)), rows)


def _single_tokens(
    config: DeltaNetConfig, states: Array, tokens: DeltaTokens, batch: ForwardBatch
) -> tuple[Array, Array]:
    first = batch.query_start_loc[:-1]
    single = jnp.diff(batch.query_start_loc) == 1
    own = by_value_head(config, jax.tree.map(lambda x: x[first], tokens))
    stepped, results = jax.vmap(jax.vmap(one_token))(states, own)
    places = jnp.where(single, first, len(tokens.v))
    output = jnp.zeros_like(tokens.v).at[places].set(results, mode="drop")
    return jnp.where(single[:, None, None, None], stepped, states), output


def _chunks(
    kernel: XlaRecurrence,
    config: DeltaNetConfig,
    states: Array,
    tokens: DeltaTokens,
    batch: ForwardBatch,
    output: Array,
) -> tuple[Array, Array]:
    starts = batch.query_start_loc
    query_lens = jnp.diff(starts)
    size = kernel.run_length(config, next_power_of_2(len(output)))
    chunks = jnp.where(query_lens > 1, cdiv(query_lens, size), 0)
    ends = jnp.cumsum(chunks)

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, output = carry
        sequence = (ends <= index).sum()
        places = starts[sequence] + (index - (ends - chunks)[sequence]) * size + jnp.arange(size)
        places = jnp.where(places < starts[sequence + 1], places, len(output))
        own = jax.tree.map(lambda x: x.at[places].get(mode="fill", fill_value=0), tokens)
        state, results = kernel.run(states[sequence], by_value_head(config, own))
        return states.at[sequence].set(state), output.at[places].set(results, mode="drop")

    return jax.lax.fori_loop(0, ends[-1], step, (states, output))


def _spans(pages: KVPages) -> list[Array]:
    return [span for span in (pages.keys, pages.values) if span is not None]


def _capacity(page: Array) -> int:
    return math.prod(page.shape) * page.dtype.itemsize // 4


def _read(cache: KVPages, pages: Int[Array, " sequences"]) -> Float[Array, "sequences size"]:
    def floats(rows: Array) -> Array:
        parts = rows.reshape(len(rows), -1, 4 // rows.dtype.itemsize)
        return jax.lax.bitcast_convert_type(parts, jnp.float32).reshape(len(rows), -1)

    return jnp.concatenate([floats(span[pages]) for span in _spans(cache)], axis=1)


def _write(cache: KVPages, pages: Array, rows: Float[Array, "sequences size"]) -> KVPages:
    spans = _spans(cache)
    sizes = [_capacity(span) // len(span) for span in spans]
    parts = jax.lax.split(jnp.pad(rows, ((0, 0), (0, sum(sizes) - rows.shape[1]))), sizes, axis=1)

    def written(span: Array, part: Array) -> Array:
        stored = jax.lax.bitcast_convert_type(part, span.dtype).reshape(-1, *span.shape[1:])
        return span.at[pages].set(stored, mode="drop")

    return KVPages(*map(written, spans, parts))._replace(scales=cache.scales)
