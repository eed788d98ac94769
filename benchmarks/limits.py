"""What the hardware allows: its bandwidth and FLOP/s, and the rate that they bound."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.common import median_times
from benchmarks.workloads import NEW_TOKENS, Workload
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import parameter_count


class Hardware(NamedTuple):
    bytes_a_second: float
    flop_a_second: float


def measure_hardware(dtype: jnp.dtype, side: int) -> Hardware:
    """The best that XLA does on one large read, and on one large product."""
    wide, square = jnp.ones((2**15, 2**13), jnp.float32), jnp.ones((side, side), dtype)
    cases = {
        "sum": functools.partial(jax.jit(lambda x: x.sum(axis=1)), wide),
        "matvec": functools.partial(jax.jit(lambda x: x @ x[0]), wide),
        "product": functools.partial(jax.jit(lambda x: x @ x), square),
    }
    *reads, product = median_times(
        {k: lambda f=f: f().block_until_ready() for k, f in cases.items()}, 5
    ).values()
    return Hardware(wide.nbytes / min(reads), 2 * side**3 / product)


def best_rate(hardware: Hardware, model: ModelConfig, workload: Workload) -> float:
    """Tokens a second for a dense model with a tied head, if only its matrices and scores counted.

    Prefill is bound by arithmetic; a decode step by that or by reading 16-bit weights once.
    """
    weights, head = parameter_count(model), model.vocab.size * model.vocab.embed_dim
    queries = sum(layer.attention.heads * layer.attention.head_dim for layer in model.layers)
    prompts, length, samples = workload
    prefill = 2 * prompts * length * (weights - head + queries * length)
    step = 2 * prompts * samples * (weights + 2 * queries * (length + NEW_TOKENS / 2))
    decode = max(step / hardware.flop_a_second, 2 * weights / hardware.bytes_a_second)
    seconds = prefill / hardware.flop_a_second + (NEW_TOKENS - 1) * decode
    return prompts * samples * NEW_TOKENS / seconds
