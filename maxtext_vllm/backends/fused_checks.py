"""The checks of self_check.py for kernels that do several of a layer's steps at once."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages, PagedAttention
from maxtext_vllm.backends.self_check import SelfCheck, random_matrix, run_steps, small_layout
from maxtext_vllm.backends.xla.elementwise import gated
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed
from maxtext_vllm.backends.xla.heads import Heads, positioned
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.model.architecture import Activation, AttentionConfig, MoeConfig, Norm
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.quant.coded import Layout

_HELD = 4  # Of the experts, by the device that is checked.
_SIDE = 256  # Of an expert's matrices.


@functools.cache
def add_and_norm(check: SelfCheck, norm: Norm, size: int) -> None:
    operands = *check.random(0, 2, 8, size), check.random(1, size).astype(np.float32)
    ours, plain = (
        check.run(functools.partial(backend.add_and_norm, norm), *operands)
        for backend in (check.backend, check.plain)
    )
    check.require_close("norm", ours, plain)


@functools.cache
def position_and_write(
    check: SelfCheck, config: AttentionConfig, norm: Norm, kernel: PagedAttention
) -> None:
    """Compares what attention then gives, so that the cache's layout is the kernel's own affair."""
    dim = config.head_dim
    has_scales = config.qk_norm and not config.norm_spans_heads
    scales: list[Any] = [
        check.random(n, dim).astype(np.float32) / 8 + 1 - norm.offset for n in (0, 1)
    ]
    columns = 2 * dim if config.output_gate else dim
    operands = [
        (
            check.random(seed, size, config.heads, columns),
            *check.random(seed + 9, 2, size, config.kv_heads, dim),
        )
        for seed, (_, size) in enumerate(check.steps, 2)
    ]
    attention = dataclasses.replace(config, query_scale=dim**-0.5, sinks=False)

    def outputs(fused: bool) -> list[np.ndarray]:
        def step(operands: Any, cache: KVPages, batch: ForwardBatch) -> tuple[Any, KVPages]:
            q, k, v = operands
            heads = Heads(q, k, k if config.values_from_keys else v, *scales[: 2 * has_scales])
            if not fused:
                q, k, v, *_ = positioned(config, norm, heads, batch.positions)
                return kernel(attention, q, k, v, None, cache, batch)
            written = check.backend.position_and_write(config, norm, heads, kernel, cache, batch)
            assert written is not None
            return kernel(attention, written[0], None, None, None, written[1], batch)

        return run_steps(check, step, operands, kernel.page(config, check.dtype), kernel.page_size)[
            0
        ]

    check.require_close("RoPE", outputs(fused=True), outputs(fused=False))


@functools.cache
def route(check: SelfCheck, config: MoeConfig) -> None:
    logits = check.random(0, 8, config.experts)
    has_bias = config.selection_bias or config.expert.bias
    bias = check.random(1, config.experts) / 4 if has_bias else None

    def by_expert(backend: Backend) -> Any:
        def weights(logits: Any, bias: Any) -> Any:
            routing = backend.route(config, logits, bias)
            chosen = routing.experts[..., None] == jnp.arange(config.experts)
            return (chosen * routing.weights[..., None]).sum(axis=1)

        return check.run(weights, logits, bias)

    check.require_close("routing", by_expert(check.backend), by_expert(check.plain))


@functools.cache
def mix_experts(
    check: SelfCheck, config: MoeConfig, layouts: tuple[Layout | None, ...], sizes: tuple[int, ...]
) -> None:
    """`layouts` are those of the two matrices, and `sizes` the counts of tokens to try."""
    config = dataclasses.replace(config, expert=dataclasses.replace(config.expert, width=_SIDE))
    shapes = (_HELD, _SIDE, 2 * _SIDE), (_HELD, _SIDE, _SIDE)
    small = [layout and small_layout(layout, _SIDE) for layout in layouts]
    matrices = [
        random_matrix(layout, shape) if layout else check.random(0, *shape)
        for layout, shape in zip(small, shapes, strict=True)
    ]
    biases = (
        tuple(check.random(1, 2, _HELD, _SIDE).astype(np.float32)) if config.expert.bias else ()
    )
    rng = np.random.default_rng(0)
    cases = []
    for size in sizes:
        everyone = np.tile(np.arange(max(config.top_k, _HELD) + 1, dtype=np.int32), (size, 1))
        experts = rng.permuted(everyone, axis=1)[:, : config.top_k]
        x = (check.random(2, size, _SIDE) / _SIDE**0.5).astype(check.dtype)
        cases.append(Routed(x, experts, rng.uniform(0.5, 1, experts.shape).astype(np.float32)))  # type: ignore[arg-type]

    def outputs(backend: Backend) -> Any:
        def each_case(matrices: Any, biases: Any, cases: list[Routed]) -> list[Any]:
            first, second = map(functools.partial(_served, backend), small, matrices)
            weights = ExpertWeights(first, second, biases)
            mix = functools.partial(backend.mix_experts, config, weights)
            return [mix(each, ExpertShard(1, _HELD), jnp.int32(len(each.x) - 1)) for each in cases]

        return check.run(each_case, matrices, biases, cases)

    rounds = any(layout and layout.input_block for layout in layouts)
    check.require_close("experts", outputs(check.backend), outputs(check.plain), rounds)


@functools.cache
def gated_matmul(check: SelfCheck, activation: Activation, layout: Layout | None) -> None:
    layout = layout and small_layout(layout, _SIDE)
    shape = _SIDE, 2 * _SIDE
    matrix = random_matrix(layout, shape) if layout else check.random(0, *shape)
    x = (check.random(1, 8, _SIDE) / _SIDE**0.5).astype(check.dtype)

    def fused(x: Any, matrix: Any) -> Any:
        return check.backend.gated_matmul(
            x, _served(check.backend, layout, matrix), activation, None
        )

    def plain(x: Any, matrix: Any) -> Any:
        both = _served(check.plain, layout, matrix)
        return gated(activation, *both.method.matmul(x, both.arrays, [_SIDE] * 2, None, False))

    ours, expected = (check.run(function, x, matrix) for function in (fused, plain))
    check.require_close("gated product", ours, expected, bool(layout and layout.input_block))


def _served(backend: Backend, layout: Layout | None, matrix: Any) -> ServingMatrix[Any]:
    method = backend.scaled_method(layout, _SIDE) if layout else backend.linear_method(int8=False)
    return ServingMatrix(method.prepare(matrix, 1), method)


@functools.cache
def lora_matmul(check: SelfCheck) -> None:
    widths, rank, depth = (200, 64), 24, 600
    ranks = [np.array(each, np.int32) for each in ((rank, 0, 8), (5, 17, rank))]
    used = [(np.arange(rank) < each[:, None])[..., None] for each in ranks]
    a = [check.random(0, 3, rank, depth) * mask for mask in used]
    b = [check.random(1, 3, rank, width) for width in widths]
    cases = []
    for rows in 20, 300:
        x = (check.random(2, rows, depth) / (rank * depth) ** 0.5).astype(check.dtype)
        slots = np.random.default_rng(0).integers(-1, 3, rows, np.int32)
        cases.append((x, [check.random(3, rows, width) for width in widths], slots))

    def outputs(backend: Backend) -> Any:
        def each_case(stacks: LoraStacks, cases: Any) -> list[Any]:
            return [backend.lora_matmul(x, products, stacks, slots) for x, products, slots in cases]

        return check.run(each_case, LoraStacks(a, b, ranks), cases)  # type: ignore[arg-type]

    check.require_close("LoRA", outputs(check.backend), outputs(check.plain))
