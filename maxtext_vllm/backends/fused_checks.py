"""The checks of self_check.py for kernels that do several of a layer's steps at once."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages, PagedAttention, token_shape
from maxtext_vllm.backends.self_check import Sample, SelfCheck, run_steps
from maxtext_vllm.backends.xla.elementwise import gated
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed
from maxtext_vllm.backends.xla.heads import Heads, positioned
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.backends.xla.streams import StreamWeights, Write
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.model.architecture import Activation, AttentionConfig, MoeConfig, Norm, Streams
from maxtext_vllm.model.batch import ForwardBatch


@functools.cache
def add_and_norm(check: SelfCheck, norm: Norm, shape: tuple[int, ...]) -> None:
    """`shape` is that of a token's update."""
    size = shape[-1]
    scale = check.random(2, size).astype(np.float32)
    operands = check.random(0, 8, size), check.random(1, 8, *shape), scale
    ours, plain = (
        check.run(functools.partial(backend.add_and_norm, norm), *operands)
        for backend in (check.backend, check.plain)
    )
    check.require_close("norm", ours, plain)


@functools.cache
def split_product(check: SelfCheck) -> None:
    sample = Sample(None, 1030, 40)

    def product(backend: Backend, x: Any, kernel: Any) -> Any:
        terms = backend.terms_of(backend.matmul(x, kernel))
        return terms.reshape(len(x), -1, sample.width).sum(axis=1)

    operands = sample.inputs(check, 8), sample.values(check)
    ours, plain = (
        check.run(functools.partial(product, each), *operands)
        for each in (check.backend, check.plain)
    )
    check.require_close("split product", ours, plain)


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
    rounds = kernel.page(config, check.dtype).scales is not None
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

    check.require_close("RoPE", outputs(fused=True), outputs(fused=False), rounds)


@functools.cache
def latent_prefill(check: SelfCheck, config: AttentionConfig, kernel: PagedAttention) -> None:
    latent = config.latent
    assert latent is not None
    config = dataclasses.replace(config, query_scale=config.head_dim**-0.5)
    nope_dim = config.head_dim - latent.rope_dim
    up = check.random(0, latent.kv_rank, config.heads, nope_dim + latent.value_dim)
    up = (up / latent.kv_rank**0.5).astype(check.dtype)
    shapes = (config.heads, nope_dim), (config.heads, latent.rope_dim), token_shape(config)[1:]
    operands = [
        ([check.random(3 * step + n, size, *shape) for n, shape in enumerate(shapes)], up)
        for step, (_, size) in enumerate(check.steps, 1)
    ]
    twin = check.plain.paged_attention(config, check.dtype, kernel.page_size, None)

    def expanded(operands: Any, cache: KVPages, batch: ForwardBatch) -> Any:
        heads, up = LatentHeads(*operands[0]), operands[1]
        return check.backend.latent_prefill(config, heads, up, kernel, cache, batch)

    def absorbed(operands: Any, cache: KVPages, batch: ForwardBatch) -> Any:
        heads, up = LatentHeads(*operands[0]), operands[1]
        q = heads.absorbed_queries(up)
        output, cache = twin(config, q, heads.key, None, None, cache, batch)
        return heads.expanded_output(up, output), cache

    ours, plain = (
        run_steps(check, step, operands, each.page(config, check.dtype), each.page_size)[0]
        for step, each in ((expanded, kernel), (absorbed, twin))
    )
    check.require_close("latent prefill", ours, plain)


@functools.cache
def route(check: SelfCheck, config: MoeConfig) -> None:
    """Each token picks one row of the router's matrix, so that no rounding reorders its experts."""
    x, kernel = np.eye(1024, dtype=check.dtype)[::128], check.random(0, 1024, config.experts)
    has_bias = config.selection_bias or config.expert.bias
    bias = check.random(1, config.experts) / 4 if has_bias else None

    def by_expert(backend: Backend) -> Any:
        def weights(x: Any, kernel: Any, bias: Any) -> Any:
            routing = backend.route(config, backend.matmul(x, kernel, in_float32=True), bias)
            chosen = routing.experts[..., None] == jnp.arange(config.experts)
            return (chosen * routing.weights[..., None]).sum(axis=1)

        return check.run(weights, x, kernel, bias)

    check.require_close("routing", by_expert(check.backend), by_expert(check.plain))


@functools.cache
def mix_experts(
    check: SelfCheck, config: MoeConfig, samples: tuple[Sample, Sample], tokens: int, held: int
) -> None:
    """The device holds `held` of the experts, from the second on. The last token is padding."""
    first, second = samples
    first, second = first._replace(width=second.depth), second._replace(width=first.depth)
    expert = dataclasses.replace(config.expert, width=first.width)
    config = dataclasses.replace(config, expert=expert)
    values = first.values(check, held, sides=2), second.values(check, held)
    biases = tuple(check.random(1, 2 * expert.bias, held, first.width).astype(np.float32))
    rng = np.random.default_rng(0)
    everyone = np.tile(np.arange(max(config.top_k, held) + 1, dtype=np.int32), (tokens, 1))
    experts = rng.permuted(everyone, axis=1)[:, : config.top_k]
    weights = rng.uniform(0.5, 1, experts.shape).astype(np.float32)

    def outputs(backend: Backend) -> Any:
        def mix(values: Any, biases: Any, *routed: Any) -> Any:
            served = first.served(backend, values[0]), second.served(backend, values[1])
            arguments = ExpertWeights(*served, biases), Routed(*routed), ExpertShard(1, held)
            return backend.mix_experts(config, *arguments, jnp.int32(tokens - 1))

        return check.run(mix, values, biases, first.inputs(check, tokens), experts, weights)

    rounds = first.rounds or second.rounds
    check.require_close("experts", outputs(check.backend), outputs(check.plain), rounds)


@functools.cache
def gated_matmul(check: SelfCheck, activation: Activation, sample: Sample, rows: int) -> None:
    def fused(x: Any, values: Any) -> Any:
        return check.backend.gated_matmul(x, sample.served(check.backend, values), activation, None)

    def plain(x: Any, values: Any) -> Any:
        both = sample.served(check.plain, values)
        products = both.method.matmul(x, both.arrays, [sample.width] * 2, None, False)
        return gated(activation, *products)

    operands = sample.inputs(check, rows), sample.values(check, sides=2)
    ours, expected = (check.run(function, *operands) for function in (fused, plain))
    check.require_close("gated product", ours, expected, sample.rounds)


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


@functools.cache
def sinkhorn(check: SelfCheck, streams: Streams) -> None:
    logits = 3 * check.random(0, 8, streams.count, streams.count)
    backends = check.backend, check.plain
    ours, plain = (check.run(functools.partial(b.sinkhorn, streams), logits) for b in backends)
    check.require_close("Sinkhorn iteration", ours, plain)


@functools.cache
def hyper_connection(check: SelfCheck, streams: Streams, embed_dim: int) -> None:
    count, width, tokens = streams.count, streams.count * embed_dim, 72
    mixes = streams.kind == "sinkhorn"
    columns = count * (2 + count * mixes)
    matrix, bias, shares, mixing = (
        check.random(seed, *shape).astype(np.float32)
        for seed, shape in enumerate(
            [(width, columns), (columns,), (tokens, count), (tokens, count, count)]
        )
    )
    scales = np.where(np.arange(columns) < count, 2, 1).astype(np.float32) * width**-0.5
    weights = StreamWeights(matrix, scales, bias)  # type: ignore[arg-type]
    write = Write(shares, mixing if mixes else None)  # type: ignore[arg-type]

    def both(backend: Backend, hidden: Any, weights: StreamWeights, write: Write) -> Any:
        read, logits = backend.read_streams(streams, 1e-6, hidden, weights)
        return read, logits, backend.write_streams(hidden, read, write)

    operands = 3 * check.random(4, tokens, width), weights, write
    backends = check.backend, check.plain
    ours, plain = (check.run(functools.partial(both, b), *operands) for b in backends)
    check.require_close("hyper-connection", ours, plain)
    if mixes:
        sinkhorn(check, streams)
