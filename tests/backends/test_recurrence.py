"""Every kernel for the gated delta rule, against the rule taken a token at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.cpu import library
from maxtext_vllm.backends.cpu.recurrence import CpuRecurrence
from maxtext_vllm.backends.gpu.kernels.recurrence import GpuRecurrence
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights
from maxtext_vllm.backends.xla.recurrence import XlaRecurrence
from maxtext_vllm.families import read_config
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.runtime.batching import SequenceChunk
from tests.helpers import models
from tests.helpers.attention import forward_batch
from tests.helpers.runners import gpu

TOKENS, SEQUENCES, WIDTH, PAGE = 256, 3, 10, 16


def delta_net(key_heads, value_heads, key_dim, value_dim, conv_width):
    sizes = {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": conv_width,
    }
    config = read_config(models.config_of("qwen3-next") | sizes).delta_net
    assert isinstance(config, DeltaNetConfig)
    return config


EVEN = delta_net(2, 4, 16, 32, 4)
ODD = delta_net(1, 3, 10, 21, 2)
CONFIGS = {
    "even": EVEN,
    "odd": ODD,
    "by row": DeltaNetConfig(3, 3, 12, 12, 4, decays_by_row=True),
    "floored": DeltaNetConfig(1, 2, 16, 20, 3, decays_by_row=True, decay_floor=-5.0),
}


def by_definition(config, inputs, weights):
    """One whole sequence, in float64."""
    qkvz, ba = (x.astype(float).reshape(len(x), config.key_heads, -1) for x in inputs)
    ends = np.cumsum([config.key_dim, config.key_dim, config.group * config.value_dim])
    qkv = np.hstack([x.reshape(len(x), -1) for x in np.split(qkvz, ends, axis=2)[:3]])
    beta_logits, step_logits = (x.reshape(len(x), -1) for x in np.split(ba, [config.group], axis=2))
    before = np.pad(qkv, ((config.conv_width - 1, 0), (0, 0)))
    mixed = sum(tap * before[i : i + len(qkv)] for i, tap in enumerate(weights.taps))
    mixed /= 1 + np.exp(-mixed)
    keys = config.key_heads * config.key_dim
    q, k, v = np.split(mixed, [keys, 2 * keys], axis=1)
    q, k = (x.reshape(len(x), config.key_heads, -1).repeat(config.group, axis=1) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(len(v), config.value_heads, -1)
    beta = 1 / (1 + np.exp(-beta_logits))
    steps = (step_logits + weights.step_bias).reshape(*beta.shape, -1)
    rates = np.exp(weights.log_rates)[:, None]
    decay = np.exp(-rates * np.logaddexp(0, steps))
    if config.decay_floor:
        decay = np.exp(config.decay_floor / (1 + np.exp(-rates * steps)))
    state = np.zeros((config.value_heads, config.key_dim, config.value_dim))
    outputs = []
    for t in range(len(qkv)):
        state *= decay[t, :, :, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(np.einsum("hk,hkv->hv", q[t], state) * config.key_dim**-0.5)
    return np.array(outputs)


@functools.cache
def compiled(kernel, config):
    return jax.jit(functools.partial(kernel, config))


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize(
    "kernel",
    [CpuRecurrence(PAGE), XlaRecurrence(PAGE), GpuRecurrence(PAGE, gpu())],
    ids=lambda kernel: type(kernel).__name__,
)
@settings(max_examples=10)
@given(
    chunks=st.lists(
        st.tuples(*[st.integers(1, 75) | st.just(1)] * 2), min_size=1, max_size=SEQUENCES
    ),
    seed=st.integers(0, 2**16),
)
def test_two_steps_over_a_pool_of_nans_equal_the_definition(kernel, config, chunks, seed):
    assert library.available()
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    heads, decays = config.value_heads, config.value_heads * config.decays
    weights = DeltaWeights(
        normal(config.conv_width, config.channels), normal(heads), normal(decays)
    )
    columns = config.channels + heads * config.value_dim, heads + decays
    whole = [[normal(sum(c), n) for n in columns] for c in chunks]
    tables = rng.permutation(SEQUENCES * WIDTH).reshape(SEQUENCES, WIDTH)
    pool = jax.tree.map(
        lambda page: np.full((tables.size, *page.shape), -1, f"i{page.dtype.itemsize}").view(
            page.dtype
        ),
        kernel.page(config, jnp.dtype("float32")),
    )
    device = jax.devices("cpu" if isinstance(kernel, CpuRecurrence) else None)[0]
    for spans in [slice(0, a) for a, _ in chunks], [slice(a, a + b) for a, b in chunks]:
        pairs = list(zip(whole, spans, strict=True))
        runs = [
            SequenceChunk([0] * (span.stop - span.start), span.start, table)
            for span, table in zip(spans, tables, strict=False)
        ]
        flat = [np.concatenate([x[i][span] for x, span in pairs]) for i in range(2)]
        padded = [np.pad(x, ((0, TOKENS - len(x)), (0, 0)), constant_values=np.nan) for x in flat]
        batch = forward_batch(runs, TOKENS, SEQUENCES, WIDTH)
        with jax.default_device(device):
            output, pool = compiled(kernel, config)(DeltaProjections(*padded), weights, pool, batch)
        expected = np.concatenate([by_definition(config, x, weights)[span] for x, span in pairs])
        models.assert_close(output[: len(expected)], expected, 1e-5)
