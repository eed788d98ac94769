"""Runs a back end's kernels beside their plain twins, once, on the device that will use them.

A driver, a compiler or a chip that we have never met then gives an error, and not wrong tokens.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages, PagedAttention, sequences_of_tokens, token_shape
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights, PagedRecurrence
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import AttentionConfig, DeltaNetConfig, LayerConfig, MoeConfig
from maxtext_vllm.model.batch import DenseBatch, ForwardBatch, PrefixTrees
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.quant.coded import CodedMatrix, Layout, bits_of
from maxtext_vllm.quant.eight_bit import STORED
from maxtext_vllm.utils.integers import cdiv

# Of the largest difference in a row, as a share of that row's largest value.
_TOLERANCE = {2: 2**-4, 4: 2**-10}
_ROUNDED_TOLERANCE = 2**-3  # The step between two FP8 numbers.

_LEAST_CHANGED = 0.9  # Of a page's numbers. A code of 8 bits may equal the stale one by chance.

_WINDOW = 100  # In place of a longer one, which these sequences would not reach.
_DENSE_LENGTH = 256
_EXPERTS = 4
_TILE = 128
_GROUP_SIZES = (3, 0, 1, 9), (70, 0, 1, 130), (300, 0, 1, 130)  # They take different tiles.


class CheckFailed(ConfigError):
    def __init__(self, message: str, fault: str = "") -> None:
        super().__init__(message)
        self.fault = fault


class Step(NamedTuple):
    """The new tokens of each sequence, and the size that they are padded to."""

    counts: tuple[int, ...]
    size: int


@dataclasses.dataclass(frozen=True)
class SelfCheck:
    """What a check runs on. `setting` is the environment variable for the plain back end."""

    backend: Backend
    dtype: jnp.dtype
    device: jax.Device
    setting: str
    stale: int = -1  # The bits of unused slots. With all set they are NaN in any format of floats.
    # A long prompt and two short ones, then decode and two chunks.
    steps: tuple[Step, ...] = Step((450, 3, 40), 512), Step((1, 2, 90), 512)

    @property
    def plain(self) -> Backend:
        return Backend(self.device.platform)

    @no_ambient_mesh()
    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        options = self.backend.compiler_options(quantized=False)
        program = jax.jit(function, compiler_options=options)
        return jax.device_get(program(*jax.device_put(arguments, self.device)))

    def random(self, seed: int, *shape: int) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(self.dtype)

    def require_close(self, kernel: str, ours: Any, plain: Any, rounds: bool = False) -> None:
        """With `rounds`, numbers go to 8 bits, and one that is near a tie may go either way."""
        tolerance = _ROUNDED_TOLERANCE if rounds else _TOLERANCE[self.dtype.itemsize]
        for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
            found, expected = (np.asarray(array, np.float32) for array in pair)
            sizes = np.abs(expected).max(axis=-1)
            gaps = np.abs(found - expected).max(axis=-1) / (sizes + sizes.mean())
            if not gaps.max() <= tolerance:
                raise self.failure(f"{kernel} differs from plain XLA's by {gaps.max():.1%}")

    def failure(self, fault: str) -> CheckFailed:
        return CheckFailed(
            f"On this {self.device.device_kind}, the {self.backend.name} back end's {fault}. Set "
            f"{self.setting}=xla for the plain back end, and report this.",
            fault,
        )


def _within_reach(config: AttentionConfig) -> AttentionConfig:
    """Returns the config with any window or chunk made shorter than the check's longest sequence.

    Its scores are about 1, whichever convention the weights are in.
    """
    window = config.window and min(config.window, _WINDOW)
    chunk = config.chunk and min(config.chunk, _WINDOW)
    scale = config.head_dim**-0.5
    return dataclasses.replace(config, window=window, chunk=chunk, query_scale=scale)


def paged_kernel(check: SelfCheck, layer: LayerConfig, kernel: Any) -> None:
    if layer.delta_net:
        paged_recurrence(check, layer.delta_net, kernel)
    if layer.softmax_attention and not layer.sparse_attention:
        paged_attention(check, layer.softmax_attention, kernel)


@functools.cache
def paged_attention(check: SelfCheck, config: AttentionConfig, kernel: PagedAttention) -> None:
    config = _within_reach(config)
    parts, kv_heads, dim = token_shape(config)
    stored = kernel.page(config, check.dtype).keys.dtype
    quantized = next((kind for kind, dtype in STORED.items() if dtype == stored), None)
    twin = check.plain.paged_attention(config, check.dtype, kernel.page_size, quantized)
    if kernel == twin:
        return
    sinks: Any = check.random(0, config.heads).astype(np.float32) if config.sinks else None
    operands = []
    for seed, (_, size) in enumerate(check.steps, 1):
        k, *v = check.random(2 * seed, parts, size, kv_heads, dim)
        operands.append((check.random(2 * seed + 1, size, config.heads, dim), k, *(v or [None])))

    def results(attend: PagedAttention, images: bool = False) -> tuple[list[np.ndarray], KVPages]:
        def step(operands: Any, cache: KVPages, batch: ForwardBatch) -> tuple[Array, KVPages]:
            q, k, v = operands
            if images:  # Of 32 tokens each.
                ends = batch.seq_lens[sequences_of_tokens(batch)] - 1
                batch = batch._replace(last_visible=jnp.minimum(batch.positions | 31, ends))
            output, cache = attend(config, q, k, v, sinks, cache, batch)
            if config.shared_kv == "borrows":
                return attend(config, q, None, None, sinks, cache, batch)
            return output, cache

        page = attend.page(config, check.dtype)
        return run_steps(check, step, operands, page, kernel.page_size)

    outputs, prompt_pages = results(kernel)
    check.require_close("paged attention", outputs, results(twin)[0])
    if config.two_way:
        ours, plain = (results(each, images=True)[0] for each in (kernel, twin))
        check.require_close("paged attention within images", ours, plain)
    _require_written(check, prompt_pages, kernel.page_size, parts * kv_heads * dim)


def _require_written(check: SelfCheck, pages: KVPages, page_size: int, per_token: int) -> None:
    """Raises unless the kernel has written every page of the first sequence.

    No query here reads a page behind its window, but a later prefix hit would.

    The layout is the kernel's own, so this counts the numbers in each page that have changed.
    """
    changed = sum(
        (array.view(f"i{array.itemsize}") != check.stale).reshape(len(array), -1).sum(axis=1)
        for array in jax.tree.leaves(pages)
    )
    length = sum(step.counts[0] for step in check.steps)
    tokens = np.clip(length - page_size * np.arange(len(pages.keys)), 0, page_size)
    if unwritten := np.sum(changed < _LEAST_CHANGED * tokens * per_token):
        raise check.failure(f"paged attention leaves {unwritten} of {len(tokens)} pages unwritten")


@functools.cache
def paged_recurrence(check: SelfCheck, config: DeltaNetConfig, kernel: PagedRecurrence) -> None:
    twin = check.plain.paged_recurrence(config, check.dtype, kernel.page_size)
    if kernel == twin:
        return
    inputs = []
    gates = (1 + config.decays) * config.value_heads
    for seed, (_, size) in enumerate(check.steps, 2):
        columns = config.channels + config.value_heads * config.value_dim, gates
        inputs.append(DeltaProjections(*(check.random(seed + n, size, n) for n in columns)))  # type: ignore[arg-type]
    taps = check.random(2, config.conv_width, config.channels).astype(np.float32)
    rates, bias = np.split(check.random(3, gates).astype(np.float32) - 2, [config.value_heads])
    weights = DeltaWeights(taps, rates, bias)  # type: ignore[arg-type]

    def outputs(recur: PagedRecurrence) -> list[np.ndarray]:
        def step(inputs: Any, cache: KVPages, batch: ForwardBatch) -> tuple[Array, KVPages]:
            return recur(config, inputs, weights, cache, batch)

        return run_steps(check, step, inputs, recur.page(config, check.dtype), kernel.page_size)[0]

    check.require_close("gated delta rule", outputs(kernel), outputs(twin))


def run_steps(
    check: SelfCheck, step: Callable[..., Any], operands: list[Any], page: KVPages, page_size: int
) -> tuple[list[np.ndarray], KVPages]:
    """Returns the real tokens' results in each step, and the pages of the first sequence."""
    lengths = np.sum([counts for counts, _ in check.steps], axis=0)
    shape = len(lengths), cdiv(int(lengths.max()), page_size)
    tables = np.random.default_rng(0).permutation(np.prod(shape)).astype(np.int32).reshape(shape)

    def stale(array: Any) -> np.ndarray:
        bits = np.full((tables.size, *array.shape), check.stale, f"i{array.dtype.itemsize}")
        return bits.view(array.dtype)

    cache = jax.tree.map(stale, page)
    results = []
    before = np.zeros(len(lengths), np.int32)
    for (counts, size), own in zip(check.steps, operands, strict=True):
        positions = np.concatenate([b + np.arange(n) for b, n in zip(before, counts, strict=True)])
        positions = np.resize(positions, size).astype(np.int32)
        before = before + np.array(counts, np.int32)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        batch = ForwardBatch(positions, positions, starts, before, tables)  # type: ignore[arg-type]
        result, cache = check.run(step, own, cache, batch)
        results.append(result[: sum(counts)])
    return results, jax.tree.map(lambda array: array[tables[0]], cache)


@functools.cache
def dense_attention(check: SelfCheck, config: AttentionConfig | None, trees: bool = False) -> None:
    if config is None or config.is_sparse:  # Such layers train in plain XLA everywhere.
        return
    config = _within_reach(config)
    tokens = 2, _DENSE_LENGTH
    kv_heads = config.heads if config.latent else config.kv_heads
    width = config.latent.value_dim if config.latent else config.head_dim
    operands = (
        check.random(0, *tokens, config.heads, config.head_dim),
        check.random(1, *tokens, kv_heads, config.head_dim),
        check.random(2, *tokens, kv_heads, width),
        check.random(3, config.heads).astype(np.float32) if config.sinks else None,
    )
    positions = np.broadcast_to(np.arange(_DENSE_LENGTH, dtype=np.int32), tokens)
    fields: Any = {"positions": positions, "segment_ids": (positions > 70).astype(np.int32)}
    if trees:  # A prompt of 70 tokens, and samples of 62.
        sample, offset = np.divmod(positions - 70, 62)
        ends: Any = np.where(sample < 0, _DENSE_LENGTH, 70 + 62 * (sample + 1))
        fields = {"positions": np.where(sample < 0, positions, 70 + offset)}
        fields["trees"] = PrefixTrees(*[ends] * 3)  # Attention reads only the first.
    batch = DenseBatch(**fields)
    cotangent = check.random(4, *tokens, config.heads, width)

    def results(backend: Backend) -> Any:
        def both_ways(operands: Any, batch: DenseBatch, cotangent: Array) -> Any:
            attend = functools.partial(backend.dense_attention, config, batch=batch)
            output, pull_back = jax.vjp(attend, *operands)
            return output, pull_back(cotangent)

        return check.run(both_ways, operands, batch, cotangent)

    check.require_close("flash attention", results(check.backend), results(check.plain))


def expert_products(
    check: SelfCheck, layer: LayerConfig, *, gradients: bool = False, fused: bool = False
) -> None:
    """`fused` takes the gate and up projections as one: a kernel may serve only that width."""
    if isinstance(layer.mlp, MoeConfig):
        width = layer.mlp.expert.width * (2 if fused else 1)
        grouped_matmul(check, layer.embed_dim, width, gradients=gradients)


@functools.cache
def grouped_matmul(check: SelfCheck, depth: int, width: int, *, gradients: bool = False) -> None:
    depth, width = (min(n, 512 + n % 256) for n in (depth, width))  # With the same ragged edges.
    kernels = check.random(0, _EXPERTS, depth, width)
    cases = [(check.random(1, sum(sizes) + 5, depth), np.array(sizes)) for sizes in _GROUP_SIZES]

    def results(backend: Backend) -> Any:
        def multiply(x: Array, kernels: Array, sizes: Array) -> Any:
            def product(x: Array, kernels: Array) -> Array:
                return backend.grouped_matmul(x, kernels, sizes).astype(jnp.float32)

            if not gradients:
                return product(x, kernels)
            y, pull_back = jax.vjp(product, x, kernels)
            return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

        def each_case(kernels: Array, cases: Any) -> list[Any]:
            return [multiply(x, kernels, sizes) for x, sizes in cases]

        return check.run(each_case, kernels, cases)

    check.require_close("grouped product", results(check.backend), results(check.plain))


class Sample(NamedTuple):
    """A small matrix that stands for one that is served. With no `layout`, it is of floats."""

    layout: Layout | None
    depth: int
    width: int

    @classmethod
    def like(cls, layout: Layout | None, depth: int, width: int, tiles: int = 2) -> "Sample":
        """Returns one that is so many tiles deep, with the same ragged edges and kind of groups."""
        small = tiles * _TILE + depth % _TILE
        if layout:
            group = small if layout.group >= depth else math.gcd(layout.group, small, _TILE)
            block = small if layout.input_block >= depth else math.gcd(layout.input_block, group)
            layout = replace(layout, group=group, input_block=layout.input_block and block)
        return cls(layout, small, 2 * _TILE + width % _TILE)

    @property
    def rounds(self) -> bool:
        return bool(self.layout and self.layout.input_block)

    def values(self, check: SelfCheck, *groups: int, sides: int = 1) -> Any:
        shape = *groups, self.depth, sides * self.width
        return random_matrix(self.layout, shape) if self.layout else check.random(0, *shape)

    def inputs(self, check: SelfCheck, rows: int) -> np.ndarray:
        return (check.random(1, rows, self.depth) / self.depth**0.5).astype(check.dtype)

    def served(self, backend: Backend, values: Any) -> ServingMatrix[Any]:
        method: Any = backend.linear_method(int8=False)
        if self.layout:
            method = backend.scaled_method(self.layout, self.depth)
        return ServingMatrix(method.prepare(values, 1), method)


@functools.cache
def scaled_matmul(check: SelfCheck, sample: Sample, rows: int | None = None) -> None:
    """Checks a product of so many rows, or else grouped products."""
    values = sample.values(check) if rows else sample.values(check, _EXPERTS)
    cases: list[Any] = [(sample.inputs(check, sum(s) + 5), np.array(s)) for s in _GROUP_SIZES]
    if rows:
        cases = [(sample.inputs(check, rows), None)]

    def results(backend: Backend) -> Any:
        def each_case(values: Any, cases: Any) -> list[Any]:
            matrix = sample.served(backend, values)
            method, arguments = matrix.method, (matrix.arrays, [sample.width])
            if rows:
                return [method.matmul(x, *arguments, None, False) for x, _ in cases]
            return [method.grouped_matmul(x, *arguments, sizes) for x, sizes in cases]

        return check.run(each_case, values, cases)

    ours, plain = results(check.backend), results(check.plain)
    check.require_close("quantized product", ours, plain, sample.rounds)


def random_matrix(layout: Layout, shape: tuple[int, ...], seed: int = 0) -> CodedMatrix:
    """Returns a random matrix that draws on every code but NaN, with weights of order 1."""
    rng = np.random.default_rng(seed)
    like = layout.abstract(shape)
    count = 2 ** bits_of(layout.code)
    codes = rng.integers(0, count, shape, np.uint8)
    if layout.code == "fp8":
        codes[codes % 128 == 127] = 0
    in_order = np.broadcast_to(np.arange(shape[-2], dtype=np.int32) // layout.group, shape[:-1])
    zeros = rng.integers(-count // 2, count // 2, like.scales.shape, np.int8)
    return replace(
        like,
        codes=codes.view(like.codes.dtype),
        scales=(rng.uniform(0.5, 2, like.scales.shape) / count).astype(layout.scale_dtype),
        zeros=zeros if layout.has_zeros else None,
        row_groups=rng.permuted(in_order, axis=-1)[..., None] if layout.act_order else None,
    )
