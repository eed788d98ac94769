"""Adds to the residual stream and normalizes it, in one launch where XLA takes two."""

import dataclasses

import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch
from maxtext_vllm.backends.gpu.kernels.tools import below, load_sum
from maxtext_vllm.model.architecture import Norm
from maxtext_vllm.utils.integers import next_power_of_2


@dataclasses.dataclass(frozen=True)
class _Norm:
    size: int
    padded_size: int
    terms: int
    epsilon: float
    offset: float


def add_and_norm(
    gpu: Gpu, norm: Norm, x: Array, update: Array, scale: Array
) -> tuple[Array, Array]:
    tokens, size = x.shape
    c = _Norm(size, next_power_of_2(size), update.size // x.size, norm.epsilon, float(norm.offset))
    launch = Launch(tokens, warps=min(max(c.padded_size // 256, 1), 16))
    total, normed = gpu.run(residual_norm, c, launch, (x, update, scale), results=(x, x))
    return total, normed


@triton.jit
def residual_norm(
    x: tl.tensor,
    update: tl.tensor,
    scale: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    c: tl.constexpr,
) -> None:
    columns = tl.arange(0, c.padded_size)
    real = below(columns, c.size, c.padded_size)
    places = tl.program_id(0) * c.size + columns
    gains = tl.load(scale + columns, real, 0.0).to(tl.float32) + c.offset
    starts = update + tl.program_id(0) * (c.terms * c.size) + columns
    added = load_sum(starts, real, c.terms, c.size).to(x.dtype.element_ty).to(tl.float32)
    added = (added + tl.load(x + places, real, 0.0).to(tl.float32)).to(x.dtype.element_ty)
    tl.store(total + places, added, real)
    wide = added.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / c.size + c.epsilon)
    tl.store(normed + places, (wide * gains).to(x.dtype.element_ty), real)
