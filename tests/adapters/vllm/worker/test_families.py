"""Every family through vLLM's paged path, in chunks of 16 and past the sliding window."""

import pytest
from vllm.exceptions import VLLMValidationError

from tests.helpers import models
from tests.helpers.engines import engine, generate
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless
from tests.helpers.served_logits import RAW, as_array, served_logits


@pytest.mark.parametrize("fixture", map(Fixture, ["llama3.1", "deepseek3", "qwen3.5"]), ids=str)
def test_a_maxtext_checkpoint_gives_maxtexts_logits(fixture):
    """vLLM does the same for any of a family's checkpoints. runtime/test_step.py runs them all."""
    keys = {
        "model_name": fixture.model_name,
        "load_parameters_path": str(fixture.path),
        "log_config": "false",
    }
    overrides = {"architectures": ["MaxTextForCausalLM"]}
    with engine(
        fixture.hf, additional_config={"maxtext_config": keys}, hf_overrides=overrides, **RAW
    ) as llm:
        assert_close(served_logits(llm), fixture.logits, fixture.tolerance)


@pytest.mark.parametrize(
    "name", [slow_unless(n == "gemma3", n) for n in models.FAMILIES + models.TRAINED]
)
def test_a_hugging_face_checkpoint_gives_transformers_logits(name):
    folder, tolerance = Fixture(name).hf, Fixture(name).tolerance
    with engine(folder, **RAW) as llm:
        assert_close(served_logits(llm), models.reference_logits(folder), tolerance)
        (result,) = generate(llm, [TOKENS[0, :30]], max_tokens=4, logprobs=-1)
    output = result.outputs[0]
    expected = models.reference_rows(folder, TOKENS[0, :30], output.token_ids)
    assert_close(as_array(output.logprobs), expected, tolerance)


def test_each_step_under_a_window_equals_a_full_pass(tmp_path):
    folder = models.random_model(tmp_path, "mistral", head_dim=64, sliding_window=8)
    with engine(folder, async_scheduling=False, **RAW) as llm:
        results = generate(llm, [TOKENS[0, :5], TOKENS[1, :20]], max_tokens=24, logprobs=-1)
    for result in results:
        output = result.outputs[0]
        assert_close(
            as_array(output.logprobs),
            models.reference_rows(folder, result.prompt_token_ids, output.token_ids),
        )


def test_kimi_k2_needs_none_of_the_code_that_its_config_names(tmp_path):
    routing = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
    expected = models.reference_logits(models.copy_of("deepseek3", tmp_path / "v3", **routing))
    own = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.DeepseekV3Config"}}
    with engine(models.copy_of("deepseek3", tmp_path / "k2", **routing, **own), **RAW) as llm:
        assert_close(served_logits(llm), expected)


def test_mxfp4_files(tmp_path):
    plain, packed = models.mxfp4_pair(tmp_path)
    with engine(packed, **RAW) as llm:
        assert_close(served_logits(llm), models.reference_logits(plain))


def test_an_id_beyond_the_table_is_refused_though_no_tokenizer_checks_it():
    folder = Fixture("qwen3").hf
    with engine(folder, **RAW) as llm:
        with pytest.raises(VLLMValidationError, match="outside the model's vocabulary of 256"):
            generate(llm, [[5, 256]])
        (good,) = generate(llm, [[5, 6]])
    models.assert_greedy(folder, [5, 6], good.outputs[0].token_ids)
