"""Rounds a product's input to 8 bits, in one launch where XLA takes three."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch
from maxtext_vllm.backends.gpu.kernels.tools import load_rows, rounded, units_of
from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant.eight_bit import STORED
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

_NUMBERS = 2048  # In a program, unless one block has more.
_SLICE = 1024


@dataclasses.dataclass(frozen=True)
class _Blocks:
    size: int
    padded_size: int
    together: int
    slices: int  # Of a block. Dividing is slow, so each has a program, which finds the peak anew.


def rounded_input(gpu: Gpu, x: Array, code: Code, block: int) -> tuple[Array, Array]:
    """Computes what the plain `rounded_input` does."""
    padded, count = next_power_of_2(block), x.size // block
    slices = max(padded // _SLICE, 1) if count <= gpu.multiprocessors // 4 else 1
    c = _Blocks(block, padded, max(_NUMBERS // padded, 1), slices)
    results = (
        jax.ShapeDtypeStruct(x.shape, STORED["fp8" if code == "fp8" else "int8"]),
        jax.ShapeDtypeStruct((len(x), x.shape[1] // block), jnp.float32),
    )
    launch = Launch(cdiv(count, c.together) * slices, warps=min(c.together * padded // 256, 16))
    codes, scales = gpu.run(round_blocks, c, launch, (x, count), results=results)
    return codes, scales


@triton.jit
def round_blocks(
    x: tl.tensor, count: tl.tensor, codes: tl.tensor, scales: tl.tensor, c: tl.constexpr
) -> None:
    blocks = (tl.program_id(0) // c.slices).to(tl.int64) * c.together + tl.arange(0, c.together)
    real = blocks < count
    numbers = load_rows(x + blocks * c.size, real, c.size, c.padded_size).to(tl.float32)
    units = units_of(numbers, codes)
    part = tl.program_id(0) % c.slices
    tl.store(scales + blocks, units, real & (part == 0))
    length: tl.constexpr = c.padded_size // c.slices
    columns = part * length + tl.arange(0, length)[None, :]
    places, mask = blocks[:, None] * c.size + columns, real[:, None] & (columns < c.size)
    if c.slices > 1:
        numbers = tl.load(x + places, mask, 0.0).to(tl.float32)
    tl.store(codes + places, rounded(numbers, units, codes), mask)
