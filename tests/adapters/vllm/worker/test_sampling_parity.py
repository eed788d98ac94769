"""Our sampler against vLLM's own, on the same logits and options."""

import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.v1.sample import logits_processor as processors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.runtime.sampling.sampler import LogprobOptions
from tests.helpers.runners import sample, sampler_for

VOCAB, ROWS = 700, 4
TOKEN = st.integers(0, 9) | st.integers(0, VOCAB - 1)


@st.composite
def requests(draw):
    optional = {
        "top_k": st.sampled_from([-1, 1, 5, 64, 65, 300, VOCAB, 10 * VOCAB]),
        "top_p": st.sampled_from([0.01, 0.3, 0.9, 0.99]),
        "min_p": st.sampled_from([0.001, 0.2, 1.0]),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0.5, 2),
        "logit_bias": st.dictionaries(TOKEN, st.floats(-5, 5), max_size=4),
        "allowed_token_ids": st.lists(TOKEN, min_size=8, max_size=30, unique=True),
        "min_tokens": st.integers(0, 8),
        "stop_token_ids": st.lists(TOKEN, max_size=3),
        "_bad_words_token_ids": st.lists(
            st.lists(st.integers(0, 2), min_size=1, max_size=3), max_size=4
        ),
    }
    options = draw(
        st.fixed_dictionaries({"temperature": st.sampled_from([0, 0.6, 1, 2])}, optional=optional)
    )
    request = Request(
        SamplingParams(**options), draw(st.lists(TOKEN, min_size=1, max_size=9)), [], 0, VOCAB
    )
    request.tokens += draw(st.lists(st.integers(0, 2) | TOKEN, max_size=9))
    return request


def vllms(logits, request):
    """The token and the processed logits, for one request."""
    params, cpu = request.params, torch.device("cpu")
    prompt, output = (
        request.tokens[: request.prompt_length],
        request.tokens[request.prompt_length :],
    )
    config = types.SimpleNamespace(scheduler_config=types.SimpleNamespace(max_num_seqs=1))
    builtin = [kind(config, cpu, False) for kind in processors.BUILTIN_LOGITS_PROCESSORS]
    for processor in builtin:
        processor.update_state(processors.BatchUpdate(1, [], [(0, params, prompt, output)], []))
    barred = ~np.isin(np.arange(VOCAB), params.allowed_token_ids or range(VOCAB))
    metadata = SamplingMetadata(
        temperature=torch.tensor([params.temperature]),
        all_greedy=not params.temperature,
        all_random=bool(params.temperature),
        top_p=torch.tensor([params.top_p]) if params.top_p < 1 else None,
        top_k=torch.tensor([params.top_k]) if 0 < params.top_k < VOCAB else None,
        generators={},
        max_num_logprobs=-1,
        no_penalties=False,
        prompt_token_ids=torch.tensor([prompt]),
        frequency_penalties=torch.tensor([params.frequency_penalty]),
        presence_penalties=torch.tensor([params.presence_penalty]),
        repetition_penalties=torch.tensor([params.repetition_penalty]),
        output_token_ids=[output],
        allowed_token_ids_mask=torch.tensor(barred[None]),
        bad_words_token_ids={0: params.bad_words_token_ids or []},
        logitsprocs=processors.LogitsProcessors(builtin),
    )
    result = Sampler("processed_logits")(torch.tensor(logits[None]), metadata)
    return result.sampled_token_ids.item(), result.logprobs_tensors.logprobs[0].numpy()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@settings(max_examples=120)
@given(
    st.lists(requests(), min_size=1, max_size=ROWS),
    st.sampled_from([0.3, 3.0]),
    st.integers(0, 2**16),
)
def test_the_distribution_sampled_from_is_vllms(platform, batch, spread, seed):
    logits = (np.random.default_rng(seed).normal(size=(ROWS, VOCAB)) * spread).astype(np.float32)
    parameters = [request.sampling_parameters() for request in batch]
    tokens, processed = sample(platform, logits, parameters)
    for row, request in enumerate(batch):
        token, expected = vllms(logits[row], request)
        np.testing.assert_allclose(processed[row], expected, rtol=1e-5, atol=1e-5)
        assert np.isfinite(expected[tokens[row]])
        assert request.params.temperature or tokens[row] == token


@settings(max_examples=10)
@given(st.integers(0, 2**16), st.integers(0, 20))
def test_logprobs_and_ranks_are_vllms(seed, best):
    rng = np.random.default_rng(seed)
    logits, tokens = rng.normal(size=(ROWS, VOCAB)).astype(np.float32), rng.integers(0, VOCAB, ROWS)
    ours = sampler_for("cpu", LogprobOptions(20)).score(logits, tokens.astype(np.int32), best)
    theirs = Sampler.gather_logprobs(
        Sampler.compute_logprobs(torch.tensor(logits)), best, torch.tensor(tokens)
    )
    np.testing.assert_array_equal(np.asarray(ours.tokens)[:, : best + 1], theirs.logprob_token_ids)
    np.testing.assert_allclose(np.asarray(ours.values)[:, : best + 1], theirs.logprobs, atol=1e-5)
    np.testing.assert_array_equal(ours.ranks, theirs.selected_token_ranks)


def test_a_finished_grammar_may_stop_before_min_tokens():
    request = Request(SamplingParams(min_tokens=5, stop_token_ids=[2]), [1], [], 0, 32)
    assert request.sampling_parameters(np.array([0b1100], np.uint32)).allowed == [0b1000]
    assert request.sampling_parameters(np.array([0b0100], np.uint32)).allowed == [0b0100]
