"""The other side of `kernels`: vLLM's Triton kernels, and torch's products.

What vLLM does in CUDA C++ is not in this build of it, and is done before the timing starts. That
is the experts' sort, activation and sum, and the rounding of activations to FP8.

With no GPU, Triton's interpreter runs the kernels, in float16 since it lacks bfloat16.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.gpu import kernel_cases as cases

DEVICE, NARROW = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
_SEGMENTS = 16  # Of a context, where few sequences would leave the GPU idle.

type Call = tuple[Callable[..., Any], list[torch.Tensor], Callable[[], torch.Tensor]]
"""A function, its operands, and what gives the result once it has been called with those."""


def _tensors(*arrays: np.ndarray) -> list[torch.Tensor]:
    tensors = (torch.from_numpy(array).to(DEVICE) for array in arrays)
    return [each.to(NARROW) if each.is_floating_point() else each for each in tensors]


def _empty(*shape: int, dtype: torch.dtype = NARROW) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@functools.singledispatch
def call_of(case: cases.Attention) -> Call:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    q, cache, tables, starts, lengths = _tensors(*case.operands())
    few = 128 // case.kv_heads
    sums = few, case.heads, _SEGMENTS
    output = torch.empty_like(q)
    options = {
        "out": output,
        "cu_seqlens_q": starts,
        "max_seqlen_q": case.new,
        "seqused_k": lengths,
        "max_seqlen_k": case.context,
        "softmax_scale": case.dim**-0.5,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": tables,
        "softcap": 0,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"]),
        "seq_threshold_3D": few,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": _empty(*sums, case.dim, dtype=torch.float32),
        "softmax_segm_max": _empty(*sums, dtype=torch.float32),
        "softmax_segm_expsum": _empty(*sums, dtype=torch.float32),
    }

    def attend(q: torch.Tensor, cache: torch.Tensor) -> None:
        unified_attention(q, *cache.unbind(2), **options)

    return attend, [q, cache], lambda: output


def _aligned(chosen: np.ndarray, experts: int, block: int) -> list[torch.Tensor | None]:
    """Returns what `_prepare_expert_assignment` does: pairs by expert, padded to whole blocks."""
    pairs = chosen.size
    if 4 * pairs <= experts:
        return [None, *_tensors(chosen.ravel(), np.int32([pairs * block]))]
    groups = [np.flatnonzero(chosen == expert) for expert in range(experts)]
    padded = [np.pad(each, (0, -len(each) % block), constant_values=pairs) for each in groups]
    order = np.concatenate(padded).astype(np.int32)
    owners = np.repeat(np.arange(experts, dtype=np.int32), [len(each) // block for each in padded])
    return [*_tensors(order, owners, np.int32([len(order)]))]


@call_of.register
def _(case: cases.Experts) -> Call:
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe import fused_moe

    *arrays, chosen, shares = case.operands()
    x, *matrices = _tensors(*arrays)
    up, down = (each.mT.contiguous() for each in matrices)
    config = fused_moe.try_get_optimal_moe_config(up.shape, down.shape, case.top_k, None, len(x))
    routing = (
        torch.from_numpy(shares).to(DEVICE),
        *_aligned(chosen, len(up), config["BLOCK_SIZE_M"]),
    )
    kind = tl.bfloat16 if torch.bfloat16 == NARROW else tl.float16
    both, y = (_empty(len(x), case.top_k, width) for width in (2 * case.width, case.embed))

    def product(*operands: torch.Tensor, last: bool) -> None:
        options = last, 1 if last else case.top_k, config, kind, *[False] * 5
        fused_moe.invoke_fused_moe_triton_kernel(*operands, None, None, *routing, *options)

    product(x, up, both, last=False)
    gate, partner = both.flatten(0, 1).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * partner

    def mix(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> None:
        product(x, up, both, last=False)
        product(hidden, down, y, last=True)

    return mix, [x, up, down], lambda: y.sum(1)


@call_of.register
def _(case: cases.Lora) -> Call:
    from vllm.lora.ops.triton_ops.lora_expand_op import _lora_expand
    from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
    from vllm.lora.ops.triton_ops.lora_shrink_op import _lora_shrink

    x, y, slots, a, b = _tensors(*case.operands())
    meta = LoRAKernelMeta.make(case.adapters, case.tokens, DEVICE)
    meta.prepare_tensors(slots)
    routing = meta.meta_args(case.tokens, False)
    narrow = _empty(len(a), case.tokens, case.rank, dtype=torch.float32)

    def adapt(x: torch.Tensor, y: torch.Tensor, a: torch.Tensor, *b: torch.Tensor) -> None:
        _lora_shrink(x, [*a], narrow, *routing, 1.0)
        _lora_expand(narrow, [*b], y, *routing, add_inputs=True)

    return adapt, [x, y, a, *(each.mT.contiguous() for each in b.split(case.widths, -1))], lambda: y


@call_of.register
def _(case: cases.Product) -> Call:
    """vLLM's 4-bit product is Marlin, in CUDA C++, so cuBLAS's in 16 bits stands beside ours."""
    x, weights = _tensors(*case.operands())
    y = _empty(case.tokens, case.width)
    if case.weights != "fp8":
        return functools.partial(torch.mm, out=y), [x, weights], lambda: y
    scales = [torch.tensor(scale, device=DEVICE) for scale in (1.0, 1 / 256)]  # Its fastest kind.

    def multiply(x: torch.Tensor, codes: torch.Tensor) -> None:
        torch._scaled_mm(x, codes.T, *scales, out_dtype=NARROW, out=y)

    operands = x, 256 * weights.T.contiguous()
    return multiply, [each.to(torch.float8_e4m3fn) for each in operands], lambda: y


def _measure(case: cases.Case) -> cases.Measured:
    function, operands, read = call_of(case)
    function(*operands)
    result = read().float().cpu().numpy()
    if DEVICE == "cpu":
        return np.nan, result
    import triton.testing

    count = cases.copies(sum(each.nbytes for each in operands))
    sets = [[each.clone() for each in operands] for _ in range(count)]

    def in_a_row() -> None:
        for index in range(cases.CALLS):
            function(*sets[index % count])

    milliseconds = triton.testing.do_bench_cudagraph(in_a_row, return_mode="median")
    return milliseconds / 1e3 / cases.CALLS, result


def measure(chosen: list[cases.Case]) -> list[cases.Measured | str]:
    if DEVICE == "cpu":
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # vLLM keeps Triton on.
    return cases.each_or_error(_measure, chosen)
