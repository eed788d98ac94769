"""The operands on which `kernels` times each side. They are the same numbers in every process."""

import dataclasses
import math
import traceback
import zlib
from collections.abc import Callable

import ml_dtypes
import numpy as np

PAGE = 16
CALLS = 32  # In one graph.
_PAST_THE_CACHE = 200e6  # Bytes. An H100's second level has 50 MB.


def copies(nbytes: int) -> int:
    """Returns how many copies of its operands a kernel goes through, so that none is cached."""
    return min(math.ceil(_PAST_THE_CACHE / nbytes), CALLS)


def numbers(name: str, *shape: int, deviation: float = 1) -> np.ndarray:
    """Returns float32s that both 16-bit formats hold. A run of prime length is repeated."""
    run = deviation * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(100_003)
    return np.resize(run.astype(ml_dtypes.bfloat16).astype(np.float32), shape)


@dataclasses.dataclass(frozen=True)
class Attention:
    """Each sequence has `new` tokens, which end its `context` and are already in the cache."""

    sequences: int
    new: int
    context: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    def __str__(self) -> str:
        return f"attention, {self.sequences} x {self.new:,} of {self.context:,} tokens"

    def operands(self) -> tuple[np.ndarray, ...]:
        """Returns the queries, the cache, the block tables, the queries' starts and the lengths."""
        pages = self.sequences * self.context // PAGE
        tables = np.random.default_rng(0).permutation(pages).reshape(self.sequences, -1)
        return (
            numbers("q", self.sequences * self.new, self.heads, self.dim),
            numbers("cache", pages, PAGE, 2, self.kv_heads, self.dim),
            tables.astype(np.int32),
            np.arange(self.sequences + 1, dtype=np.int32) * self.new,
            np.full(self.sequences, self.context, np.int32),
        )


@dataclasses.dataclass(frozen=True)
class Experts:
    tokens: int
    experts: int = 128
    top_k: int = 8
    embed: int = 2048
    width: int = 768

    def __str__(self) -> str:
        return f"experts, {self.tokens:,} tokens"

    def operands(self) -> tuple[np.ndarray, ...]:
        """Returns the tokens, the gate and its partner, the last matrix, and the routing."""
        rng = np.random.default_rng(0)
        chosen = np.argsort(rng.random((self.tokens, self.experts)))[:, : self.top_k]
        return (
            numbers("x", self.tokens, self.embed),
            numbers("up", self.experts, self.embed, 2 * self.width, deviation=0.02),
            numbers("down", self.experts, self.width, self.embed, deviation=0.02),
            chosen.astype(np.int32),
            rng.dirichlet(np.ones(self.top_k), self.tokens).astype(np.float32),
        )


@dataclasses.dataclass(frozen=True)
class Lora:
    """The updates of fused matrices of these `widths`, with the adapters taking turns."""

    tokens: int
    embed: int = 4096
    widths: tuple[int, ...] = 4096, 1024, 1024
    adapters: int = 4
    rank: int = 16

    def __str__(self) -> str:
        return f"LoRA, {self.tokens:,} tokens"

    def operands(self) -> tuple[np.ndarray, ...]:
        """Returns the tokens, the products, each token's adapter, and all the factors."""
        stack = self.adapters, self.rank
        return (
            numbers("x", self.tokens, self.embed),
            numbers("y", self.tokens, sum(self.widths), deviation=0.1),
            np.arange(self.tokens, dtype=np.int32) * self.adapters // self.tokens,
            numbers("a", len(self.widths), *stack, self.embed, deviation=0.05),
            numbers("b", *stack, sum(self.widths), deviation=0.05),
        )


@dataclasses.dataclass(frozen=True)
class Product:
    """A product with weights in one of `models.SCHEMES`."""

    tokens: int
    weights: str
    depth: int = 4096
    width: int = 14_336

    def __str__(self) -> str:
        return f"{self.weights} product, {self.tokens:,} tokens"

    def operands(self) -> tuple[np.ndarray, ...]:
        """Returns tokens and weights in whole steps up to 7, which every format holds."""
        shapes = {"x": (self.tokens, self.depth), "codes": (self.depth, self.width)}
        x, codes = (
            np.rint(numbers(n, *shape, deviation=4)).clip(-7, 7) for n, shape in shapes.items()
        )
        return x, codes / 256


type Case = Attention | Experts | Lora | Product
type Measured = tuple[float, np.ndarray]
"""A call's seconds, and its result."""

CASES: dict[str, list[Case]] = {
    "attention": [
        *(Attention(n, 1, context) for n, context in ((1, 1024), (1, 16_384), (64, 1024))),
        Attention(256, 1, 1024),
        *(Attention(1, new, context) for new, context in ((2048, 2048), (2048, 16_384))),
    ],
    "experts": [Experts(tokens) for tokens in (1, 8, 32, 256, 2048, 8192)],
    "lora": [Lora(tokens) for tokens in (8, 256, 2048)],
    "products": [Product(n, name) for name in ("fp8", "int4") for n in (8, 32, 256, 2048)],
}
TINY: list[Case] = [
    Attention(2, 1, 64, 4, 2, 32),
    Attention(1, 16, 32, 4, 2, 32),
    *(Experts(tokens, 8, 2, 128, 64) for tokens in (1, 40)),
    Lora(8, 128, (128, 64), 2),
    *(Product(8, name, 128, 128) for name in ("fp8", "int4")),
]


def each_or_error(measure: Callable[[Case], Measured], cases: list[Case]) -> list[Measured | str]:
    """One kernel's failure must not cost the others their turn on the GPU."""
    results: list[Measured | str] = []
    for case in cases:
        try:
            results.append(measure(case))
        except Exception as error:
            traceback.print_exc()
            results.append(type(error).__name__)
    return results
