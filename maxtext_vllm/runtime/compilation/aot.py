"""Compiles a runner's programs ahead of time: to warm it up, or for devices that are absent."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_vllm.runtime.batching import StepInputs, padded
from maxtext_vllm.runtime.drafts import acceptance, head_features
from maxtext_vllm.runtime.joined import Joined
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.sampling.sampling_ops import Logits
from maxtext_vllm.utils import host

type Traced = jax.stages.Traced


def trace_forward(
    runner: ModelRunner, size: int, num_pages: int, lora: bool = False, media: bool = False
) -> Traced:
    """Traces a pass of `size` tokens, as one program."""
    inputs = _empty_inputs(runner, size, lora, media)
    caches = runner.kv_cache.pools or runner.kv_cache.shapes(num_pages)
    tables = _replicated(runner, runner.block_tables.shape, jnp.int32)
    weights = runner.outer_weights(inputs), runner.layer_weights(inputs)
    return runner.programs.whole.trace(
        *weights, caches, tables, _last_tokens(runner), Joined.of(inputs)
    )


def trace_head(runner: ModelRunner, rows: int) -> Traced:
    return runner.programs.head.trace(runner.weights.outer, _selected(runner), np.int32(0), rows)


def trace_samplers(runner: ModelRunner, rows: int) -> Iterator[Traced]:
    """Traces the sampler's programs, of which a step runs one. Only an accelerator has any."""
    axes = None, "vocab"
    shape = runner.plan.shape(axes, (rows, runner.config.vocab.size))
    logits = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=runner.plan.sharding(*axes))
    return runner.sampler.trace(logits, _last_tokens(runner))


def trace_features(head: ModelRunner, target: ModelRunner, size: int) -> list[Traced]:
    """Traces the two programs that make a draft head's features. One runs before each pass."""
    shape = size, target.config.vocab.embed_dim
    hidden = jax.ShapeDtypeStruct(shape, target.dtype, sharding=target.plan.sharding("tokens"))
    owner = head if target.limits.taps else target
    features = head_features.features_program(owner.config, owner.plan)
    recycle = head_features.recycling_program(head.config, head.plan)
    return [
        features.trace(owner.weights.outer, [hidden] * max(len(target.limits.taps), 1)),
        recycle.trace(head.weights.outer, _selected(head), padded([], size)),
    ]


def trace_acceptance(drafter: ModelRunner, size: int) -> list[Traced]:
    """Traces the programs that tell a drafter where to go on, after a pass of `size` tokens."""
    plan = drafter.plan
    last_tokens = _last_tokens(drafter)
    sequences = acceptance.pack(drafter.limits.token_slots, [])
    programs = [acceptance.judging_program(plan).trace(last_tokens, sequences)]
    if drafter.config.vocab.draft_head:
        shape = size, drafter.config.vocab.embed_dim
        hidden = jax.ShapeDtypeStruct(shape, drafter.dtype, sharding=plan.sharding("tokens"))
        rows = padded([], drafter.row_buckets.largest)
        programs.append(acceptance.selecting_program(plan).trace(hidden, last_tokens, rows, rows))
    return programs


def compile_all(programs: Iterable[Traced], options: Any = None) -> list[jax.stages.Compiled]:
    """Compiles the programs on every core, while later ones are still being traced."""
    with ThreadPoolExecutor(host.cpu_threads()) as pool:
        futures = [pool.submit(program.lower().compile, options) for program in programs]
        return [future.result() for future in futures]


def temporary_bytes(program: Any) -> int:
    """Returns what a compiled program needs on a device, beside its arguments."""
    memory = program.memory_analysis()
    return int(memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes)


def warm_up(runner: ModelRunner) -> list[Logits]:
    """Runs every program once, on empty batches. Gives logits of each size."""
    runner.kv_cache.ensure_allocated()
    if (cache := runner.encoder_cache) is not None:
        cache.ensure_allocated()
        for size in runner.token_buckets.sizes:
            cache.write_scratch(np.zeros((size, cache.config.width), runner.dtype))
        if runner.tower:
            runner.tower.warm_up(cache)
    if runner.backend.fuses_step:
        compile_all(_trace_everything(runner))
    output = warm_up_passes(runner)
    blocks = [runner.logits_at(output, [0] * rows) for rows in runner.row_buckets.sizes]
    for logits in blocks:
        runner.sampler.warm_up(logits)
    if runner.lora:
        runner.lora.warm_up()
        for rows in runner.row_buckets.sizes:
            if lora := runner.head_lora(padded([], rows, -1)):
                runner.programs.head(runner.weights.outer, output.selected, np.int32(0), rows, lora)
    return blocks


def warm_up_passes(runner: ModelRunner) -> PassOutput:
    """Runs every program once but the head and the sampler, and returns the last pass's output."""
    for size, lora, media in _passes(runner):
        inputs = _empty_inputs(runner, size, lora, media)
        stages = None
        if not runner.backend.fuses_step:
            deepstack = inputs.given.config.deepstack if inputs.given else 0
            stages = runner.programs.distinct_stages(size, runner.layer_weights(inputs), deepstack)
        output = runner.run_pass(inputs, stages)._replace(num_tokens=1)
        jax.block_until_ready(list(runner.hidden_rows([output], [0])))
    return output


def _passes(runner: ModelRunner) -> list[tuple[int, bool, bool]]:
    """Returns each pass size without and with LoRA, and embeddings, as far as they are served."""
    kinds = [False]
    if lora := runner.limits.lora:
        kinds = [False, True] if lora.serves_base else [True]
    media = [False, True] if runner.limits.media else [False]
    return list(itertools.product(runner.token_buckets.sizes, kinds, media))


def _empty_inputs(runner: ModelRunner, size: int, lora: bool, media: bool) -> StepInputs:
    inputs = runner.step_inputs(size)._replace(features=no_features(runner, size))
    if media and runner.encoder_cache is not None:
        inputs = runner.encoder_cache.with_empty_media(inputs)
    slots: Any = padded([], size, -1) if lora else None
    return inputs._replace(batch=inputs.batch._replace(lora_slots=slots))


def no_features(runner: ModelRunner, size: int) -> Any:
    """Returns a draft head's features for an empty pass, or None for any other model.

    They are zeros, or only a shape if the devices are absent.
    """
    if not runner.config.vocab.draft_head:
        return None
    shape = _replicated(runner, (size, runner.config.vocab.embed_dim), runner.dtype)
    return jnp.zeros_like(shape, device=shape.sharding) if runner.kv_cache.pools else shape


def _trace_everything(runner: ModelRunner) -> Iterator[Traced]:
    for size, *kinds in reversed(_passes(runner)):
        yield trace_forward(runner, size, runner.kv_cache.num_pages, *kinds)
    for rows in runner.row_buckets.sizes:
        yield trace_head(runner, rows)
        yield from trace_samplers(runner, rows)


def _selected(runner: ModelRunner) -> jax.ShapeDtypeStruct:
    shape = runner.row_buckets.largest, runner.config.vocab.hidden_width
    return _replicated(runner, shape, runner.dtype)


def _last_tokens(runner: ModelRunner) -> jax.ShapeDtypeStruct:
    return _replicated(runner, (runner.limits.token_slots.size,), jnp.int32)


def _replicated(runner: ModelRunner, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=runner.plan.sharding())
