"""The least time that a step can take, at the bandwidth and FLOP/s that this run measures."""

import functools
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.common import median_times
from benchmarks.gpu import models
from maxtext_vllm.families import read_config
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.quant.coded import bits_of


class Case(NamedTuple):
    """A prefill of `context` tokens for each sequence, or a decode step that follows so many.

    `scoring` has a decode step's arithmetic, and reads no cache.
    """

    kind: str
    sequences: int
    context: int


class Hardware(NamedTuple):
    name: str
    bytes_a_second: float
    flop_a_second: float

    def __str__(self) -> str:
        rates = self.bytes_a_second / 1e12, self.flop_a_second / 1e12
        return "{}, {:.2f} TB/s, {:.0f} TFLOP/s".format(self.name, *rates)


def apart[T](function: Callable[..., T], *arguments: Any) -> T:
    """Runs in a process of its own, which gives the GPU's memory back as it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_hardware() -> Hardware:
    """The product is of random numbers, since zeros and ones draw less power and run faster."""
    side = 512 if jax.default_backend() == "cpu" else 8192
    wide = jnp.ones((16 * side, side), jnp.float32)
    square = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    cases = {
        "read": functools.partial(jax.jit(lambda x: x.sum(axis=1)), wide),
        "product": functools.partial(jax.jit(lambda x: x @ x), square),
    }
    times = {
        name: median_times({name: lambda f=f: jax.block_until_ready([f() for _ in range(20)])}, 3)
        for name, f in cases.items()
    }
    return Hardware(
        name=jax.devices()[0].device_kind,
        bytes_a_second=20 * wide.nbytes / times["read"]["read"],
        flop_a_second=20 * 2 * side**3 / times["product"]["product"],
    )


def floor(values: models.Values, case: Case, hardware: Hardware) -> float:
    """Returns the longer of reading the weights and the cache once, and the arithmetic.

    Every expert is taken to be as likely as any other. Products of two 8-bit operands are taken
    to be twice as fast as the measured ones.
    """
    config, layouts = read_config(values), models.layouts(values)
    tokens = case.sequences * (case.context if case.kind == "prefill" else 1)
    head = config.vocab.size * config.vocab.embed_dim
    read, flop = 2.0 * head, 2.0 * case.sequences * head
    for path, weight in weights(Transformer(config)).items():
        if "vocab" in weight.logical_axes:
            continue
        size, layout = math.prod(weight.shape), layouts.get(path)
        share = config.moe.top_k / config.moe.experts if "exp" in weight.logical_axes else 1
        each = bits_of(layout.code) / 8 + 2 / layout.group if layout else 2
        read += size * each * (1 - (1 - share) ** tokens)
        flop += size * share * tokens * (1 if layout and layout.input_block else 2)
    keys_seen = case.context / 2 if case.kind == "prefill" else case.context
    for layer in config.layers:
        if attention := layer.softmax_attention:
            read += 4 * case.sequences * case.context * attention.kv_heads * attention.head_dim
            flop += 4 * tokens * keys_seen * attention.heads * attention.head_dim
        else:  # Its state is in float32, and is both read and written.
            state = (
                layer.delta_net.value_heads * layer.delta_net.key_dim * layer.delta_net.value_dim
            )
            read += 8 * case.sequences * state
            flop += 6 * tokens * state
    read *= case.kind != "scoring"
    return max(read / hardware.bytes_a_second, flop / hardware.flop_a_second)
