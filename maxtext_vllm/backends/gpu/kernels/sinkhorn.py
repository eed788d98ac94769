"""Balances each token's small matrix in one launch. XLA would make several for each iteration."""

import dataclasses

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch
from maxtext_vllm.model.architecture import Streams
from maxtext_vllm.utils.integers import next_power_of_2


@dataclasses.dataclass(frozen=True)
class _Matrix:
    size: int
    padded: int
    iterations: int
    epsilon: float


def sinkhorn(gpu: Gpu, streams: Streams, logits: Array) -> Array:
    c = _Matrix(streams.count, next_power_of_2(streams.count), streams.iterations, streams.epsilon)
    result = jax.ShapeDtypeStruct(logits.shape, logits.dtype)
    balanced: Array = gpu.run(balance, c, Launch(len(logits), warps=1), (logits,), (), (result,))[0]
    return balanced


@triton.jit
def balance(all_logits: tl.tensor, balanced: tl.tensor, c: tl.constexpr) -> None:
    rows, columns = tl.arange(0, c.padded)[:, None], tl.arange(0, c.padded)[None, :]
    real = (rows < c.size) & (columns < c.size)
    places = (tl.program_id(0) * c.size + rows) * c.size + columns
    logits = tl.where(columns < c.size, tl.load(all_logits + places, real, 0.0), float("-inf"))
    x = tl.exp(logits - tl.max(logits, 1)[:, None])
    x = tl.where(real, x / tl.sum(x, 1)[:, None] + c.epsilon, 0.0)
    x /= tl.sum(x, 0)[None, :] + c.epsilon
    for _ in range(1, c.iterations):
        x /= tl.sum(x, 1)[:, None] + c.epsilon
        x /= tl.sum(x, 0)[None, :] + c.epsilon
    tl.store(balanced + places, x, real)
