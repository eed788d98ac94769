"""A request whose numbers go bad, or whose grammar is slow, harms no other."""

import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from maxtext_vllm.adapters.vllm.structured_output.guidance_grammar import GuidanceGrammar
from tests.helpers import models
from tests.helpers.engines import engine, generate, tokens_of
from tests.helpers.models import TOKENS, slow_unless

POISON = 0
PREFIX = [token or 1 for token in TOKENS[0].tolist()]


@pytest.mark.parametrize("name", ["llama3.1", "deepseek3", slow_unless(False, "gpt-oss")])
def test_a_nan_fails_its_request_and_spares_those_that_share_its_prefix(name, tmp_path):
    folder = models.copy_of(name, tmp_path / "model", tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    save_file(tensors, folder / "model.safetensors")
    options = {"max_tokens": 2, "logit_bias": {POISON: -100}}
    with engine(folder, skip_tokenizer_init=True, max_num_batched_tokens=64) as llm:
        for length in range(14, 36):
            llm.reset_prefix_cache()
            bad = [*PREFIX[:length], POISON, *PREFIX[:17]]
            healthy = [*PREFIX[:length], 9]
            failed, beside = generate(llm, [bad, healthy], **options)
            assert failed.outputs[0].finish_reason == "error"
            assert "not finite" in failed.outputs[0].stop_reason
            again, after = generate(llm, [bad, healthy], **options)
            assert again.num_cached_tokens <= length and not again.outputs[0].token_ids
            for tokens in tokens_of([beside, after]):
                assert len(tokens) == 2
                models.assert_greedy(models.Fixture(name).hf, healthy, tokens[:1])


def test_a_slow_grammar_sits_out_steps_only_while_others_run(tiny_llama, monkeypatch):
    """Each mask is made to cost 30 ms, on a clock that only that and the steps move."""
    now = 0.0
    fill = GuidanceGrammar.fill_bitmask

    def slow_fill(*arguments):
        nonlocal now
        now += 0.03
        return fill(*arguments)

    structured = StructuredOutputsParams(regex="(w7){40}")
    with engine(tiny_llama) as llm:
        monkeypatch.setattr(GuidanceGrammar, "fill_bitmask", slow_fill)
        monkeypatch.setattr(time, "thread_time", lambda: now)
        monkeypatch.setattr(time, "monotonic", lambda: now)
        params = [
            SamplingParams(max_tokens=50, structured_outputs=structured),
            SamplingParams(max_tokens=100, ignore_eos=True),
        ]
        llm.enqueue([{"prompt_token_ids": [5]}] * 2, params, use_tqdm=False)
        ended = []
        while llm.llm_engine.has_unfinished_requests():
            now += 0.005
            ended += [(result, now) for result in llm.llm_engine.step() if result.finished]
    (plain, seconds), (slow, _) = ended
    assert len(plain.outputs[0].token_ids) == 100
    assert 0.5 < seconds < 0.75
    assert list(slow.outputs[0].token_ids[:-1]) == [7] * 40
