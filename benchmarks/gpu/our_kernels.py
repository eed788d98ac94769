"""Our side of `kernels`. With no GPU the kernels are interpreted."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import median_times
from benchmarks.gpu import kernel_cases as cases
from maxtext_vllm.backends.gpu.backend import GpuBackend, Kernels
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.model import architecture as arch
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.quant.coded import CodedMatrix, Layout, code_dtype

type Call = tuple[Callable[..., Any], tuple[Any, ...]]


def _narrow(array: np.ndarray) -> jax.Array:
    return jnp.asarray(array).astype(jnp.bfloat16)


@functools.singledispatch
def call_of(case: cases.Attention, backend: GpuBackend) -> Call:
    q, cache, tables, starts, lengths = case.operands()
    config = arch.AttentionConfig(case.heads, case.kv_heads, case.dim, None, case.dim**-0.5)
    kernel = backend.paged_attention(config, jnp.dtype(jnp.bfloat16), cases.PAGE, None)
    positions = np.tile(np.arange(-case.new, 0, dtype=np.int32) + case.context, case.sequences)

    def attend(q: jax.Array, cache: KVPages, batch: ForwardBatch) -> jax.Array:
        return kernel(config, q, None, None, None, cache, batch)[0]

    batch = ForwardBatch(positions, positions, starts, lengths, tables)
    return attend, (_narrow(q), KVPages(_narrow(cache)), batch)


@call_of.register
def _(case: cases.Experts, backend: GpuBackend) -> Call:
    x, *matrices, chosen, shares = case.operands()
    config = arch.MoeConfig(arch.MlpConfig(case.width, "silu"), case.experts, case.top_k)
    method = backend.linear_method(False)

    def mix(weights: ExpertWeights, routed: Routed) -> jax.Array:
        shard = ExpertShard(0, case.experts)
        return backend.mix_experts(config, weights, routed, shard, None).astype(jnp.bfloat16)

    served = (ServingMatrix(method.prepare(_narrow(each), 1), method) for each in matrices)
    return mix, (ExpertWeights(*served), Routed(_narrow(x), chosen, shares))


@call_of.register
def _(case: cases.Lora, backend: GpuBackend) -> Call:
    x, y, slots, a, b = case.operands()
    y_parts, b_parts = (jnp.split(_narrow(n), np.cumsum(case.widths[:-1]), -1) for n in (y, b))
    ranks = [np.full(case.adapters, case.rank, np.int32)] * len(a)
    return backend.lora_matmul, (
        _narrow(x),
        y_parts,
        LoraStacks([*_narrow(a)], b_parts, ranks),
        slots,
    )


@call_of.register
def _(case: cases.Product, backend: GpuBackend) -> Call:
    x, weights = case.operands()
    if case.weights == "fp8":
        layout = Layout("fp8", case.depth, np.dtype(np.float32), input_block=case.depth)
        codes = (256 * weights).astype(jnp.float8_e4m3fn)
    else:
        layout = Layout("int4", 128, np.dtype(jnp.bfloat16))
        codes = (256 * weights).astype(np.int8) & 15
    scales = np.full((case.depth // layout.group, case.width), 1 / 256, layout.scale_dtype)
    coded = CodedMatrix(layout.code, layout.group, codes.view(code_dtype(layout.code)), scales)
    matrix = backend.scaled_method(layout, case.depth).prepare(jax.device_put(coded), 1)
    return backend.scaled_matmul, (_narrow(x), matrix)


def _measure(backend: GpuBackend, case: cases.Case) -> cases.Measured:
    function, operands = call_of(case, backend)
    operands = jax.device_put(operands)
    result = np.concatenate(jax.tree.leaves(jax.jit(function)(*operands)), -1, dtype=np.float32)
    if backend.gpu.interpret:
        return np.nan, result
    count = cases.copies(sum(each.nbytes for each in jax.tree.leaves(operands)))
    sets = [jax.tree.map(_copy_of_data, operands) for _ in range(count)]
    calls = functools.partial(in_a_row, function)
    shapes = jax.eval_shape(calls, operands, sets, None)
    results = jax.tree.map(jnp.zeros_like, shapes)
    options = backend.compiler_options(False)
    program = jax.jit(calls, donate_argnums=2, keep_unused=True, compiler_options=options)

    def five_times() -> None:
        for _ in range(5):
            results[:] = program(operands, sets, results)
        jax.block_until_ready(results)

    return median_times({"calls": five_times}, 5)["calls"] / (5 * cases.CALLS), result


def _copy_of_data(array: jax.Array) -> jax.Array | None:
    """Indices are not copied. So a plan is made once for all calls, as for all layers of a step."""
    return None if array.dtype == jnp.int32 else jnp.copy(array)


def in_a_row(function: Callable[..., Any], operands: Any, sets: list[Any], _: Any) -> list[Any]:
    """Calls `function` again and again. The barriers keep XLA from merging the calls.

    The last argument gives its buffers to the results. New ones would mean a new graph.
    """
    results: list[Any] = [None]
    for index in range(cases.CALLS):
        data, results[-1] = jax.lax.optimization_barrier((sets[index % len(sets)], results[-1]))
        results.append(function(*jax.tree.map(lambda a, b: a if b is None else b, operands, data)))
    return results


def measure(kernels: Kernels, chosen: list[cases.Case]) -> list[cases.Measured | str]:
    if jax.default_backend() == "gpu":
        gpu = Gpu.of(jax.devices()[0])
    else:
        from tests.helpers.triton_interpreter import InterpretedGpu

        gpu = InterpretedGpu()
    backend = GpuBackend(gpu=gpu, kernels=kernels, gives_way=False)
    return cases.each_or_error(functools.partial(_measure, backend), chosen)
