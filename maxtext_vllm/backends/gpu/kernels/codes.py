"""Quantized matrices as the product kernel reads them, and their decoding in registers.

A matrix's depth is cut into steps. A column's codes for one step are contiguous, and so are a
step's columns, so a program reads one run of memory in each step. A step is cut into `parts`
slices, and word j has row j of every slice. A shift and a mask then turn a register of two words
into two 16-bit floats of one slice, in about two instructions for each weight.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant.coded import CodedMatrix, bits_of
from maxtext_vllm.quant.scaled import ScaledMatrix, numbers

STEP = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TiledMatrix(ScaledMatrix):
    """`codes` is `[*experts, steps, width * bytes of a step]`. `depth` is one shard's."""

    depth: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, matrix: CodedMatrix, depth_shards: int = 1, input_block: int = 0) -> "TiledMatrix":
        *experts, depth, width = matrix.codes.shape
        depth //= depth_shards
        codes = jax.lax.bitcast_convert_type(matrix.codes, jnp.uint8).reshape(-1, depth, width)
        codes = jnp.pad(codes, ((0, 0), (0, -depth % STEP), (0, 0)))
        parts = parts_of(matrix.code, input_block)
        codes = codes.reshape(-1, parts, STEP // parts, width).transpose(0, 3, 2, 1)
        if bits_of(matrix.code) == 4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        codes = codes.reshape(*experts, -1, width * STEP * bits_of(matrix.code) // 8)
        arrays = codes, matrix.scales, matrix.zeros, matrix.row_groups
        return cls(matrix.code, *arrays, input_block=input_block, depth=depth)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-2], self.depth, self.scales.shape[-1]

    def numbers(self) -> Array:
        *experts, depth, width = self.shape
        codes = self.codes
        if bits_of(self.code) == 4:
            codes = jnp.stack([codes & 15, codes >> 4], axis=-1)
        elif self.code == "int8":
            codes = jax.lax.bitcast_convert_type(codes, jnp.int8)
        parts = parts_of(self.code, self.input_block)
        codes = codes.reshape(-1, width, STEP // parts, parts).transpose(0, 3, 2, 1)
        return numbers(self.code, codes.reshape(*experts, -1, width)[..., :depth, :])


def parts_of(code: Code, input_block: int) -> int:
    """Returns the slices in a step. Tensor cores take bytes as they lie, if the input is too."""
    return 1 if input_block else 16 // bits_of(code)


def decoders(code: Code, dtype: jnp.dtype) -> str:
    """Returns a line of PTX for each slice, which turns two words into their two numbers.

    Either 16-bit float holds any code exactly. No GPU converts one to bfloat16 by itself.
    """
    half = jnp.dtype(jnp.float16 if dtype == jnp.float16 else jnp.bfloat16)
    mantissa = jnp.finfo(half).nmant
    bits = bits_of(code)

    def twice(word: int) -> str:
        return hex(word << 16 | word)

    def number(value: float) -> int:
        return int(half.type(value).view(jnp.uint16))

    def shifted(target: str, left: int) -> str:
        return f"{'shl' if left > 0 else 'shr'}.b32 {target}, $1, {abs(left)};"

    def decoder(part: int) -> str:
        # lop3 with 0xea is `a & b | c`, and with 0x6a `a & b ^ c`.
        low = part * bits
        lines: tuple[str, ...]
        if code in ("fp8", "fp4"):
            # With a longer exponent, the bits are a float that is smaller by a power of 2.
            fraction, bias = (3, 7) if code == "fp8" else (1, 1)
            size = (2 ** (bits - 1) - 1) << (mantissa - fraction)
            for_size, for_sign = mantissa - fraction, 16 - bits
            if code == "fp4":
                # A product shifts the code, and a sum carries its sign to the top bit.
                byte, low = divmod(low, 8)
                carry = 0x8000 - 2 ** (for_size + bits - 1)
                lines = shifted("a", -8 * byte), f"and.b32 a, a, {twice(2**bits - 1 << low)};"
                lines += (f"mad.lo.u32 a, a, {2 ** (for_size - low)}, {twice(carry)};",)
                lines += (f"and.b32 a, a, {twice(0x8000 | size)};",)
            else:
                lines = shifted("a", for_size - low), shifted("b", for_sign - low)
                lines += (f"and.b32 a, a, {twice(size)};",)
                lines += (f"lop3.b32 a, b, {twice(0x8000)}, a, 0xea;",)
            factor, offset = 2.0 ** (jnp.finfo(half).maxexp - 1 - bias), -0.0
        elif bits <= mantissa:
            # In the last bits of 2 ** mantissa, an unsigned integer is added to it.
            base = 2**mantissa + 2 ** (bits - 1)
            mask = twice(2**bits - 1)
            lines = shifted("a", -low), f"lop3.b32 a, a, {mask}, {twice(number(base))}, 0x6a;"
            factor, offset = 1.0, -base
        else:
            # Seven bits fit. The sign doubles the 128 that is taken away.
            lines = shifted("b", -low), f"lop3.b32 a, b, {twice(128)}, {twice(number(128))}, 0xea;"
            lines += (f"lop3.b32 c, b, {twice(127)}, {twice(number(128))}, 0xea;",)
            factor, offset = -1.0, None
        if offset is not None:
            lines += (f"mov.b32 c, {twice(number(offset))};",)
        kind = "f16x2" if half == jnp.float16 else "bf16x2"
        lines += f"mov.b32 b, {twice(number(factor))};", f"fma.rn.{kind} $0, a, b, c;"
        return " ".join(("{ .reg .b32 a, b, c;", *lines, "}"))

    return "\n".join(map(decoder, range(16 // bits)))


@triton.constexpr_function
def _line(text: str, index: int) -> str:
    return text.splitlines()[index]


@triton.jit
def decode(words: tl.tensor, part: tl.constexpr, dtype: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    decoder: tl.constexpr = _line(c.decoders, part)
    if dtype == tl.float16:
        numbers = tl.inline_asm_elementwise(decoder, "=r,r", [words], tl.float16, True, 2)
    else:
        numbers = tl.inline_asm_elementwise(decoder, "=r,r", [words], tl.bfloat16, True, 2)
    return numbers.to(dtype)
