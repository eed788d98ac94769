"""Latent attention's expanded prefill on a GPU. With none here, its kernels are interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.gpu import backend as gpu_backend
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.model.architecture import Latent, Norm
from maxtext_vllm.runtime.batching import SequenceChunk
from tests.helpers.attention import forward_batch
from tests.helpers.gpu_kernels import attention
from tests.helpers.models import Fixture, assert_close
from tests.helpers.runners import gpu, in_two_chunks, runner_for, serving_on

BACKEND = GpuBackend(gpu=gpu(), gives_way=False, expanded_tokens=128)
CONFIG = attention(3, 3, 20, latent=Latent(None, 24, 8, 10, Norm(1e-6)))
KERNEL = BACKEND.paged_attention(CONFIG, jnp.dtype("float32"), 16, None)
PAGES = 20


@jax.jit
def step(heads, up, cache, batch):
    return BACKEND.latent_prefill(CONFIG, heads, up, KERNEL, cache, batch)


def by_definition(heads, up):
    q, k, v = map(np.float64, heads.expanded(lambda x: np.einsum("tr,rhd->thd", x, up)))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) * CONFIG.query_scale))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@settings(max_examples=3)
@given(
    chunks=st.lists(st.tuples(st.integers(0, 270), st.integers(1, 42)), min_size=1, max_size=3),
    poison=st.booleans(),
)
@example(chunks=[(270, 1), (0, 40), (33, 42)], poison=True)
def test_new_tokens_and_their_past_give_whole_attention(chunks, poison):
    rng = np.random.default_rng(0)
    up = rng.normal(size=(24, 3, 22)).astype("f") / 5
    cache = np.full((3 * PAGES * 16, 1, 1, 32), np.nan, "f")
    sequences, new, expected = [], [], []
    for index, (past, count) in enumerate(chunks):
        shapes = (3, 12), (3, 8), (1, 32)
        heads = LatentHeads(*(rng.normal(size=(past + count, *s)).astype("f") for s in shapes))
        expected.append(by_definition(heads, up)[past:])
        if poison and index == len(chunks) - 1:  # It fails its own token, and no earlier one.
            heads.key[-1, 0, 0], expected[-1][-1] = np.inf, np.nan
        cache[index * PAGES * 16 :][:past, 0] = heads.key[:past]
        sequences.append(SequenceChunk([0] * count, past, index * PAGES + np.arange(PAGES)))
        new.append(jax.tree.map(functools.partial(lambda start, x: x[start:], past), heads))

    def padded(*parts):
        return np.concatenate([*parts, np.full((128, *parts[0].shape[1:]), np.nan, "f")])[:128]

    pages = KERNEL.page(CONFIG, jnp.dtype("float32"))._replace(keys=cache.reshape(-1, 16, 1, 1, 32))
    output, _ = step(jax.tree.map(padded, *new), up, pages, forward_batch(sequences, 128, 4, PAGES))
    expected = np.concatenate(expected)
    np.testing.assert_allclose(output[: len(expected)], expected, atol=2e-5)


@pytest.mark.slow
def test_deepseek_gives_maxtexts_logits(monkeypatch):
    calls, real = [], gpu_backend.latent_prefill
    monkeypatch.setattr(gpu_backend, "TOKEN_MULTIPLE", 16)
    monkeypatch.setattr(gpu_backend, "latent_prefill", lambda *a: calls.append(1) or real(*a))
    fixture = Fixture("deepseek3")
    keys = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    with serving_on(GpuBackend(gpu=gpu(), gives_way=False, expanded_tokens=16)):
        runner = runner_for(fixture.hf, **keys)
    assert_close(in_two_chunks(runner), fixture.logits, fixture.tolerance)
    assert calls
