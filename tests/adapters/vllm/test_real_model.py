"""SmolLM2 through vLLM, against transformers in float32."""

import numpy as np
import pytest

from maxtext_vllm import ExistingPrefix
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.jetstream.chunked_prefill import gen_chunked_padded_tokens
from tests.helpers import models
from tests.helpers.engines import core_of, engine, generate, runner_of, tokens_of
from tests.helpers.maxengines import Driver

TEXTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Photosynthesis is the process by which green plants, algae and some bacteria turn sunlight, "
    "water and carbon dioxide into sugar and oxygen. It happens in two stages. In the first,",
    "Once upon a time, in a small village by the sea, there lived an old fisherman who",
]
NEW = 20


@pytest.fixture(scope="module")
def llm(smollm):
    """Eight usable pages: enough for any prompt, not for all at once."""
    with engine(
        smollm, max_num_batched_tokens=32, num_gpu_blocks_override=9, disable_log_stats=False
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def prompts(llm):
    return [llm.get_tokenizer().encode(text) for text in TEXTS]


def check(smollm, results):
    for result in results:
        output = result.outputs[0]
        rows = models.log_softmax(
            models.reference_rows(smollm, result.prompt_token_ids, output.token_ids)
        )
        assert list(output.token_ids) == rows.argmax(-1).tolist()
        assert len(output.logprobs) == NEW
        for row, given in zip(rows, output.logprobs, strict=True):
            assert len(given) == 3
            models.assert_close([value.logprob for value in given.values()], row[list(given)], 1e-3)


def test_alone_unchunked_chunked_and_on_a_prefix_hit(llm, smollm, prompts):
    llm.reset_prefix_cache()
    assert len(prompts[0]) < 32 < len(prompts[2])
    results = [generate(llm, [prompts[i]], max_tokens=NEW, logprobs=3)[0] for i in (0, 2, 2)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 32]
    check(smollm, results)


def test_batched_and_after_preemption(llm, smollm, prompts):
    llm.reset_prefix_cache()
    results = generate(llm, prompts, max_tokens=NEW, logprobs=3)
    assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0
    check(smollm, results)
    assert core_of(llm).scheduler.kv_cache_manager.usage == 0


def test_a_bfloat16_checkpoint_is_not_widened_in_memory(llm):
    assert runner_of(llm).weights.nbytes < 2.01 * 134_515_008


@pytest.mark.slow
def test_converted_to_maxtext_it_gives_the_same_text(llm, smollm, prompts, tmp_path):
    assert main(["convert", smollm, str(tmp_path / "out")]) == 0
    settings = {"maxtext_config": {"load_parameters_path": str(tmp_path / "out")}}
    with engine(
        tmp_path / "out", max_num_batched_tokens=32, additional_config=settings
    ) as converted:
        assert runner_of(converted).config.convention == "maxtext"
        tokens = tokens_of(generate(converted, prompts, max_tokens=NEW))
    np.testing.assert_array_equal(tokens, tokens_of(generate(llm, prompts, max_tokens=NEW)))


def test_maxengines_interleaved_streams_equal_vllms_and_transformers(llm, smollm, prompts):
    """The long prompt arrives in chunks, between the others' decode steps."""
    driver, outputs, existing = Driver(smollm), {}, None

    def start(slot, prefix):
        driver.insert(prefix, slot)
        outputs[slot] = [prefix["tokens"].item()]

    def step():
        for slot, token in driver.step().items():
            outputs[slot].append(token)

    start(3, driver.prefill(prompts[3]))
    waiting = driver.prefill(prompts[0])
    for chunk in gen_chunked_padded_tokens(prompts[2], 16, driver):
        step()
        length = chunk.input_true_lengths
        prefix = driver.prefill(
            chunk.padded_input_tokens, true_length=length, existing_prefix=existing
        )
        existing = ExistingPrefix(prefix["cache"], chunk.common_prefix_tokens_after_prefill)
    start(0, waiting)
    step()
    start(2, prefix)
    start(1, driver.prefill(prompts[1]))
    for _ in range(NEW):
        step()
    for slot, expected in enumerate(tokens_of(generate(llm, prompts, max_tokens=NEW))):
        assert outputs[slot][:NEW] == expected
        models.assert_greedy(smollm, prompts[slot], outputs[slot])
