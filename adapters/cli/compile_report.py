"""Compiles a step's programs, and reads from them what `maxtext-vllm compile` reports."""

import logging
import re
from typing import Any, NamedTuple

import jax

from maxtext_vllm.runtime.compilation import aot, hlo
from maxtext_vllm.runtime.compilation.launches import Launches, compile_and_count
from maxtext_vllm.runtime.memory import working_bytes
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.utils.integers import cdiv

logger = logging.getLogger(__name__)

# The TPU's, and the GPU's.
_ATTENTION_KERNEL = re.compile(r"RPA|MLA|paged_attention(_kernel|/)|attend_to_lists/")


class _Findings(NamedTuple):
    """What compiling one model's programs has shown."""

    page_bytes: int
    working_bytes: int
    pallas_attention: bool
    in_place: bool
    round_trips: int
    launches: Launches | None  # Of the smallest forward pass, on a GPU.


def step_report(
    target: ModelRunner,
    drafter: ModelRunner | None,
    num_drafts: int,
    room: int,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Returns the report's rows about a step. `room` is the bytes left on a chip by weights."""
    runners = [target, drafter] if drafter else [target]
    page_bytes = sum(runner.kv_cache.page_bytes for runner in runners)
    if room < page_bytes:
        return {"kv_cache_tokens": 0, "compiled": False}
    # Half of the room, so that the compiler reports a large step and does not refuse it.
    pages = max(1, room // page_bytes // 2)
    found = [_compile(runner, target, pages, options) for runner in runners]
    working = sum(each.working_bytes for each in found)
    reserved = max(working, sum(map(working_bytes, runners)))  # A server cannot ask the compiler.
    pages_held = max(room - reserved, 0) // sum(each.page_bytes for each in found)
    on_gpu = {}
    if launches := found[0].launches:
        keys = "decode_launches", "decode_graphs", "decode_launches_outside_graphs"
        on_gpu = dict(zip(keys, launches, strict=True))
    return {
        "working_bytes_per_chip": working,
        "kv_cache_tokens": _tokens_held(target, pages_held) * target.plan.attention_groups,
        "compiled": True,
        "pallas_attention": all(each.pallas_attention for each in found),
        "cache_updated_in_place": all(each.in_place for each in found),
        "programs_per_step": _programs(target, drafter, num_drafts),
        "host_round_trips": sum(each.round_trips for each in found),
        **on_gpu,
    }


def _compile(
    runner: ModelRunner, target: ModelRunner, pages: int, options: dict[str, Any]
) -> _Findings:
    """Compiles the smallest and the largest forward pass, the head, and each way of sampling."""
    cache = runner.kv_cache
    sizes = sorted({runner.token_buckets.sizes[0], runner.token_buckets.largest})
    rows = runner.row_buckets.largest
    logger.info("Compiling steps of %s tokens.", " and ".join(map(str, sizes)))
    traced = (aot.trace_forward(runner, size, pages) for size in sizes)
    forwards, launches = [], None
    if runner.plan.mesh.devices.flat[0].platform == "gpu":
        smallest, launches = compile_and_count(next(traced), options)
        forwards.append(smallest)
    forwards += aot.compile_all(traced, options)
    if runner.limits.media:
        forwards += aot.compile_all(
            [aot.trace_forward(runner, sizes[-1], pages, media=True)], options
        )
    heads = aot.compile_all([aot.trace_head(runner, rows)], options)
    samplers = aot.compile_all(aot.trace_samplers(runner, rows), options)
    step = [forwards, heads, samplers]  # It runs one of each.
    if runner.config.vocab.draft_head:
        step.append(aot.compile_all(aot.trace_features(runner, target, sizes[-1]), options))
    if runner.limits.rewinds:
        step += (
            [each] for each in aot.compile_all(aot.trace_acceptance(runner, sizes[-1]), options)
        )

    # On a chip, arrays are padded to whole tiles.
    aliased = [_memory(program).alias_size_in_bytes for program in forwards]
    arrays = {array.size // runner.plan.mesh.size for array in jax.tree.leaves(cache.shapes(pages))}
    texts = [_text(program) for program in forwards]
    copied = any(arrays & hlo.copied_sizes(text) for text in texts)
    tower = _compile_tower(runner, options)
    forward, head, sampler, *small = (max(map(aot.temporary_bytes, choices)) for choices in step)
    return _Findings(
        page_bytes=max(cache.page_bytes, max(aliased) // pages),
        working_bytes=max(forward + sum(small), head + sampler, *map(aot.temporary_bytes, tower)),
        pallas_attention=all(map(_ATTENTION_KERNEL.search, texts)),
        in_place=min(aliased) >= pages * cache.page_bytes and not copied,
        round_trips=sum(
            max(hlo.host_round_trips(_text(program)) for program in choices)
            for choices in [*step, *([each] for each in tower)]
        ),
        launches=launches,
    )


def _compile_tower(runner: ModelRunner, options: dict[str, Any]) -> list[jax.stages.Compiled]:
    """Compiles the programs of the tower's largest pass, if there is a tower."""
    if not runner.tower or runner.encoder_cache is None:
        return []
    size = runner.tower.buckets.largest
    logger.info("Compiling the vision tower for %d patches.", size)
    return aot.compile_all(runner.tower.trace(runner.encoder_cache, size), options)


def _programs(target: ModelRunner, drafter: ModelRunner | None, num_drafts: int) -> int:
    """Returns the number of programs that the largest step runs.

    A step that outgrows the buckets runs the programs again for each further pass or block.
    """
    limits = target.limits

    def rounds(rows_for_each: int) -> int:
        rows = min(limits.max_sequences * rows_for_each, limits.max_tokens)
        passes = cdiv(limits.max_tokens, target.token_buckets.largest)
        return passes + cdiv(rows, target.row_buckets.largest) - 1

    verifying = 3 * rounds(1 + num_drafts)
    if drafter is None:
        return verifying
    # One program judges the drafts. A head also selects its rows, and makes features for each pass.
    if drafter.config.vocab.draft_head:
        return verifying + 1 + (1 + 4 * num_drafts) * rounds(1)
    return verifying + 1 + 3 * num_drafts * rounds(1)


def _tokens_held(runner: ModelRunner, pages: int) -> int:
    """Returns how many tokens `pages` hold, when every sequence has the greatest length."""
    length = cdiv(runner.limits.max_length, runner.page_size) * runner.page_size
    return pages * length // runner.kv_cache.layout.pages_held(length)


def _text(program: jax.stages.Compiled) -> str:
    return str(program.as_text())


def _memory(program: jax.stages.Compiled) -> Any:
    return program.memory_analysis()
