"""Each TPU kernel that serves, interpreted, against its plain twin at sizes past its blocks.

test_tpu_kernels.py runs these in a process of their own, since they import tpu-inference.
"""

import dataclasses
import functools
import sys
from unittest import mock

from tests.helpers import offline

offline.apply()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from jax.experimental import pallas as pl  # noqa: E402
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel  # noqa: E402

from maxtext_vllm.backends.base import Backend  # noqa: E402
from maxtext_vllm.backends.paged import quarantine, sequences_of_tokens, token_shape  # noqa: E402
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights  # noqa: E402
from maxtext_vllm.backends.self_check import random_matrix  # noqa: E402
from maxtext_vllm.backends.tpu import top_keys  # noqa: E402
from maxtext_vllm.backends.tpu.backend import TpuServingBackend  # noqa: E402
from maxtext_vllm.backends.xla.streams import StreamWeights, Write  # noqa: E402
from maxtext_vllm.compat.tpu_inference import attention as tpu_attention  # noqa: E402
from maxtext_vllm.errors import ConfigError  # noqa: E402
from maxtext_vllm.families import read_config  # noqa: E402
from maxtext_vllm.model.architecture import AttentionConfig, Rope, Streams  # noqa: E402
from maxtext_vllm.quant.coded import Layout  # noqa: E402
from maxtext_vllm.quant.scaled import ScaledMatrix  # noqa: E402
from maxtext_vllm.runtime.batching import SequenceChunk  # noqa: E402
from maxtext_vllm.utils.integers import cdiv  # noqa: E402
from tests.helpers import models, published  # noqa: E402
from tests.helpers.attention import forward_batch  # noqa: E402
from tests.helpers.tpu_interpreter import interpreted  # noqa: E402

TPU, PLAIN = TpuServingBackend(), Backend()
BFLOAT16, FLOAT32 = jnp.dtype("bfloat16"), jnp.dtype("float32")
TOLERANCE = {BFLOAT16: 0.03, FLOAT32: 1e-4}
PAGE = 256


def random(seed, dtype, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def assert_close(found, expected, dtype):
    """Row by row, since a row that attends to many keys is small."""
    found, expected = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (found, expected))
    gaps = np.abs(found - expected).max(axis=1) / (np.abs(expected).max(axis=1) + 1e-9)
    assert gaps.max() < TOLERANCE[dtype], f"{np.sum(~(gaps < TOLERANCE[dtype]))} rows differ"


def chunk(start, count, pages):
    return SequenceChunk([0] * count, start, list(pages))


def run_steps(step, page, operands, steps, size, stale):
    """Each step's results. `operands` gives a step's inputs, whose padding becomes NaN."""
    width = max(len(each.pages) for chunks in steps for each in chunks)
    pages = 1 + max(max(each.pages) for chunks in steps for each in chunks)
    pool = jax.tree.map(lambda like: stale(like.dtype, pages, *like.shape), page)
    program = jax.jit(step)
    sizes = np.atleast_1d(size).tolist()
    for seed, chunks in enumerate(steps):
        count = sum(len(each.token_ids) for each in chunks)
        size = sizes[min(seed, len(sizes) - 1)]
        inputs = operands(seed, size)
        for array in jax.tree.leaves(inputs):
            array[count:] = np.nan
        output, pool = program(inputs, pool, forward_batch(chunks, size, 8, width))
        yield output[:count]


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)


def compare_attention(config, dtype, steps, size, page_size=PAGE, stale=None):
    """By default unused slots hold another request's keys. A borrower attends after its lender."""
    parts, kv_heads, dim = token_shape(config)
    sinks = random(0, FLOAT32, config.heads) if config.sinks else None

    def operands(seed, size):
        k, *v = random(2 * seed, dtype, parts, size, kv_heads, dim)
        return random(2 * seed + 1, dtype, size, config.heads, dim), k, v[0] if v else None

    def results(attend, stale):
        def step(inputs, pool, batch):
            q, *kv = inputs
            k, v = quarantine(config, *kv)
            if config.two_way and len(q) > 128:  # A later, shorter step reads what this one wrote.
                ends = batch.seq_lens[sequences_of_tokens(batch)] - 1
                batch = batch._replace(last_visible=jnp.minimum(batch.positions | 63, ends))
            output, pool = attend(config, q, k, v, sinks, pool, batch)
            if config.shared_kv:
                output = jnp.hstack([output, attend(config, -q, None, None, sinks, pool, batch)[0]])
            return output, pool

        return run_steps(step, attend.page(config, dtype), operands, steps, size, stale)

    ours, twin = (each.paged_attention(config, dtype, page_size, None) for each in (TPU, PLAIN))
    assert "Pallas" in ours.name
    found = results(ours, stale or functools.partial(random, 99))
    for pair in zip(found, results(twin, zeros), strict=True):
        assert_close(*pair, dtype)


def attention(heads, kv_heads, dim, **fields):
    return AttentionConfig(heads, kv_heads, dim, Rope(1e4), dim**-0.5, **fields)


def long_prompt_then_hits(length=2400):
    """Then two decodes, prefix hits at three depths, and a decode that does not lead the batch."""
    first = list(range(cdiv(length + 1, PAGE), 0, -1))
    second, third, *own = range(len(first) + 1, len(first) + 8)
    hits = [
        chunk(n * PAGE, 70, [*first[:n], page]) for n, page in zip((1, 4, 7), own, strict=False)
    ]
    return [
        [chunk(0, 37, [second]), chunk(0, length, first), chunk(0, 1, [third])],
        [chunk(length, 1, first), chunk(37, 1, [second]), *hits, chunk(1, 1, [third])],
    ]


def windows():
    config = attention(4, 1, 128, window=300, soft_cap=3.0, shared_kv="lends")
    with interpreted():
        compare_attention(config, BFLOAT16, long_prompt_then_hits(), 2560)


def images():
    """XLA attends over the kernel's pages, of both layouts, and then the kernel reads them."""
    steps = [[chunk(0, 300, [2, 1]), chunk(0, 9, [3])], [chunk(300, 1, [2, 1]), chunk(9, 5, [3])]]
    with interpreted():
        for dim, window in (64, None), (72, 40):
            config = attention(6, 3, dim, two_way=True, window=window)
            compare_attention(config, BFLOAT16, steps, (384, 128), stale=zeros)


def short_steps():
    """The kernel stores these itself. One crosses a block of keys, and its window is as long."""
    pages = range(1, 6)
    steps = [[chunk(start, 128, pages)] for start in (832, 960, 1088)] + [[chunk(1216, 1, pages)]]
    with interpreted():
        compare_attention(attention(16, 1, 128, window=128), BFLOAT16, steps, 128, stale=zeros)


def full_attention():
    with interpreted():
        config = attention(6, 2, 80, shared_kv="lends")
        compare_attention(config, BFLOAT16, long_prompt_then_hits(), 2560)
        compare_attention(attention(2, 2, 256), FLOAT32, long_prompt_then_hits(), 2560)


def heads_of_64():
    with interpreted():
        config = attention(4, 2, 64, window=300, sinks=True)
        compare_attention(config, BFLOAT16, long_prompt_then_hits(), 2560)
        compare_attention(attention(3, 1, 64, soft_cap=3.0), FLOAT32, long_prompt_then_hits(), 2560)
    for config in attention(2, 2, 64, sinks=True), attention(4, 2, 128, sinks=True):
        assert TPU.paged_attention(config, BFLOAT16, PAGE, None).name == "XLA"


def positions_near_16_bits():
    pages = range(1, 32)
    steps = [[chunk(31_000, 60, pages)], [chunk(31_060, 1, pages)]]

    def compare(window):
        with interpreted():
            compare_attention(attention(2, 1, 128, window=window), BFLOAT16, steps, 64, 1024, zeros)

    compare(2048)
    compare(2**15)
    with (
        mock.patch.object(tpu_attention, "without_overflow", lambda tables, *_: tables),
        pytest.raises(AssertionError, match="rows differ"),
    ):
        compare(2048)


def tpu7x():
    """With tables of 2,560 tokens it would fetch 1,280 keys, and multiply three times 512."""
    with interpreted(7):
        sizes = kernel.get_default_block_sizes(BFLOAT16, BFLOAT16, 4, 1, 128, PAGE, 2560, 8, 10)
        assert sizes["bkv_sz"] % sizes["bkv_csz"], "`whole_blocks` can go"
        compare_attention(attention(4, 1, 128), BFLOAT16, long_prompt_then_hits(), 2560)


def layer_of(values, index=0, **changes):
    layer = read_config(values).layers[index]
    return dataclasses.replace(layer, attention=dataclasses.replace(layer.attention, **changes))


def latent_attention():
    """The odd length leaves half of a pair of packed slots for the next step to fill."""
    config = layer_of(published.DEEPSEEK_V3_FP8 | {"kv_lora_rank": 128}, heads=2).attention
    with interpreted():
        compare_attention(config, BFLOAT16, long_prompt_then_hits(2101), 2176)


def latent_attention_in_float32():
    """With sizes that the kernel must pad."""
    config = layer_of(models.config_of("deepseek3")).attention
    steps = [[chunk(0, 600, [3, 1, 2]), chunk(0, 5, [4])], [chunk(600, 1, [3, 1, 2])]]
    with interpreted():
        compare_attention(config, FLOAT32, steps, 640)


def delta_rule():
    """It takes 64 tokens of a chunk at once, or 4 decodes."""
    config = layer_of(published.QWEN_35B, key_heads=1, value_heads=2).attention
    compare_recurrence(config, *random(1, FLOAT32, 2, config.value_heads) - 2)


def delta_attention():
    """Some rows decay as fast as they can, and some hardly. With no floor the kernel is unsafe."""
    config = layer_of(published.GLM_53_FLASH, key_heads=2, value_heads=2).attention
    compare_recurrence(config, np.zeros(2, np.float32), 8 * random(1, FLOAT32, 2 * config.key_dim))
    unbounded = dataclasses.replace(config, decay_floor=None)
    assert TPU.paged_recurrence(unbounded, BFLOAT16, PAGE).name == "XLA"


def compare_recurrence(config, log_rates, step_bias):
    """One sequence resumes from a page."""
    taps = random(0, FLOAT32, config.conv_width, config.channels)
    weights = DeltaWeights(taps, log_rates, step_bias)
    lengths = 1, 2, 3, 65, 130, PAGE
    tables = [[2 * n + 1, 2 * n + 2] for n in range(len(lengths))]
    steps = [
        [chunk(0, n, pages) for n, pages in zip(lengths, tables, strict=True)],
        [
            *(chunk(n, 1, pages) for n, pages in zip(lengths, tables, strict=True)),
            chunk(PAGE, 70, [tables[-1][0], 0]),
        ],
        [chunk(n + 1, 2, pages) for n, pages in zip(lengths, tables, strict=True)],
    ]

    def results(backend, dtype):
        def operands(seed, size):
            columns = config.channels + config.value_heads * config.value_dim
            logits = random(2 * seed, FLOAT32, size, (1 + config.decays) * config.value_heads)
            return DeltaProjections(random(2 * seed + 1, dtype, size, columns), logits)

        def step(inputs, pool, batch):
            return recur(config, inputs, weights, pool, batch)

        recur = backend.paged_recurrence(config, dtype, PAGE)
        assert ("Pallas" in recur.name) == (backend is TPU)
        stale = functools.partial(random, 99)
        return run_steps(step, recur.page(config, dtype), operands, steps, 512, stale)

    with interpreted():
        for dtype in BFLOAT16, FLOAT32:
            for pair in zip(results(TPU, dtype), results(PLAIN, dtype), strict=True):
                assert_close(*pair, dtype)


def hyper_connections():
    """Both forms, for more tokens than a block of each kernel, and no whole number of blocks."""
    tokens, embed = 520, 256
    hidden, output = 3 * random(0, BFLOAT16, tokens, 4 * embed), random(1, BFLOAT16, tokens, embed)

    def run(backend, streams, weights):
        read, logits = backend.read_streams(streams, 1e-6, hidden, weights)
        if streams.kind == "independent":
            return read, logits
        mixing = backend.sinkhorn(streams, logits[:, 8:].reshape(-1, 4, 4))
        written = backend.write_streams(hidden, output, Write(logits[:, 4:8], mixing))
        return read, logits, mixing, written

    for kind, columns, kernels in ("sinkhorn", 24, 3), ("independent", 8, 1):
        scales = np.repeat(np.float32([2, 0.5, 3]), [4, 4, 16])[:columns]
        matrix, bias = random(2, FLOAT32, 4 * embed, columns) / 32, random(3, FLOAT32, columns)
        operands = Streams(4, kind, 1e-3, 20), StreamWeights(matrix, scales, bias)
        with interpreted(), mock.patch.object(pl, "pallas_call", wraps=pl.pallas_call) as spy:
            found = jax.block_until_ready(run(TPU, *operands))
        assert spy.call_count == kernels
        for ours, plain in zip(found, run(PLAIN, *operands), strict=True):
            assert_close(ours, plain, ours.dtype)


def products():
    """With so little VMEM that rows, depth and width each take several tiles."""
    shape = experts, depth, _ = 4, 1280, 1152
    sizes = np.array([3, 0, 290, 140])
    x = random(0, BFLOAT16, sizes.sum() + 9, depth)
    x[sizes.sum() :] = np.nan

    def compare(method, *operands):
        program = jax.jit(getattr(TPU, method)).trace(*operands)
        assert f"gmm_v2-g_{experts if len(operands) == 3 else 1}" in str(program.jaxpr)
        assert f"tk_{depth}" not in str(program.jaxpr)
        found = program.lower().compile()(*operands)
        assert_close(found, jax.jit(getattr(PLAIN, method))(*operands), BFLOAT16)

    with interpreted(vmem_capacity_bytes=2 << 20):
        floats = random(1, FLOAT32, *shape)
        compare("grouped_matmul", x, floats.astype(BFLOAT16), sizes)
        for code, group in ("fp8", 128), ("int8", 256), ("fp8", depth):
            matrices = ScaledMatrix.of(random_matrix(Layout(code, group, FLOAT32), shape))
            compare("scaled_grouped_matmul", x, matrices, sizes)
        compare("scaled_matmul", x[:70], matrices[2])


def eight_bit_activations():
    """The matrix units get both sides in 8 bits, rounded as the twin rounds them."""
    shape = _, depth, _ = 2, 768, 256
    sizes = np.array([40, 20])
    x = random(0, BFLOAT16, 64, depth)
    x[60:] = np.nan
    for generation, code, group, kind in (6, "int8", depth, "i8"), (7, "fp8", 256, "f8_e4m3fn"):
        coded = random_matrix(Layout(code, group, FLOAT32), shape)
        operands = x, ScaledMatrix.of(coded, input_block=depth), sizes
        with interpreted(generation):
            program = jax.jit(TPU.scaled_grouped_matmul).trace(*operands)
            assert f"{kind}[64,256]" in str(program.jaxpr)
            found = np.asarray(program.lower().compile()(*operands), np.float32)
        rounded = np.asarray(jax.jit(PLAIN.scaled_grouped_matmul)(*operands))
        np.testing.assert_allclose(found, rounded, rtol=2**-8, atol=1e-4 * np.abs(rounded).max())


def check_at_start(layer, dtype=BFLOAT16):
    mixer = layer.attention
    if layer.sparse_attention:
        paged = TPU.sparse_pages(PAGE, None)
    elif isinstance(mixer, AttentionConfig):
        paged = TPU.paged_attention(mixer, dtype, PAGE, None)
    else:
        paged = TPU.paged_recurrence(mixer, dtype, PAGE)
    TPU.check_serving(layer, paged, TPU.linear_method(int8=False), dtype, jax.devices()[0])


def start_up_finds_unwritten_pages():
    """If this fails, the kernel has been mended, and `may_skip_writes` can go."""
    layer = layer_of(published.GEMMA_27B, heads=2, kv_heads=1)
    with (
        interpreted(),
        mock.patch.object(tpu_attention, "may_skip_writes", lambda *_: False),
        pytest.raises(ConfigError, match=r"leaves 4 of 9 pages unwritten.*TPU_ATTENTION=xla"),
    ):
        check_at_start(layer)


def start_up_runs_every_kernel():
    with interpreted(), mock.patch.object(pl, "pallas_call", wraps=pl.pallas_call) as spy:
        check_at_start(layer_of(published.GEMMA_27B, heads=2, kv_heads=1))
        check_at_start(layer_of(published.GPT_OSS_20B, heads=2, kv_heads=1))
        check_at_start(layer_of(published.DEEPSEEK_V3_FP8 | {"kv_lora_rank": 128}, heads=2))
        check_at_start(layer_of(published.QWEN_35B, key_heads=1, value_heads=2))
        names = " ".join(str(call.kwargs.get("name")) for call in spy.call_args_list)
        assert all(name in names for name in ("RPAm", "RPAd", "HD_64", "MLA", "gdn", "gmm_v2"))
        spy.reset_mock()
        check_at_start(layer_of(published.GLM_53_FLASH, key_heads=1, value_heads=1))
        assert spy.call_args.kwargs["name"] == "sinkhorn"
        with mock.patch.object(top_keys, "_best", wraps=top_keys._best) as choice:
            check_at_start(layer_of(published.GLM_52))
        assert choice.called
        TPU.check_layout(Layout("fp8", 128, FLOAT32), BFLOAT16, jax.devices()[0])
        assert "gmm_v2" in spy.call_args.kwargs["name"]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
