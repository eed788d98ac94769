"""The end tokens that every front end is given, against transformers' and vLLM's."""

import json

import pytest
import transformers
from vllm import EngineArgs

from maxtext_vllm import MaxEngine, initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.vllm.config.model import end_tokens
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import configured_end_tokens
from tests.helpers import models


def as_set(ids):
    return set(ids if isinstance(ids, list) else [ids]) - {None}


@pytest.mark.parametrize(
    ("generation", "outer", "inner", "expected"),
    [
        ({"eos_token_id": [5, 6]}, 7, 8, {5, 6}),
        ({}, 7, 8, set()),
        (None, [7, 0], 8, {7, 0}),
        (None, None, 8, {8}),
    ],
    ids=["generation_config", "none there", "config", "text_config"],
)
def test_the_end_tokens_are_transformers(
    generation, outer, inner, expected, tmp_path, tmp_path_factory
):
    converted = tmp_path_factory.mktemp("converted") / "model"
    text = models.config_of("gemma3") | {"eos_token_id": inner}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"num_attention_heads": 2, "image_size": 256}
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": outer}))
    path = tmp_path / "generation_config.json"
    path.unlink() if generation is None else path.write_text(json.dumps(generation))
    theirs = transformers.Gemma3ForConditionalGeneration.from_pretrained(tmp_path)
    assert as_set(theirs.generation_config.eos_token_id) == expected
    served = EngineArgs(model=str(tmp_path), skip_tokenizer_init=True).create_model_config()
    assert set(end_tokens(served)) == expected
    assert set(load_model(tmp_path).end_tokens) == expected
    engine = MaxEngine(initialize(hf_model_name=tmp_path, max_target_length=16))
    assert set(engine.get_tokenizer().end_tokens) == expected
    assert main(["convert", str(tmp_path), str(converted), "--to", "huggingface"]) == 0
    assert set(ModelFiles(converted).end_tokens()) == expected


def test_a_config_from_elsewhere_and_a_classs_default_change_no_end_token(tiny_llama, tmp_path):
    values = models.config_of("llama3.1")
    del values["eos_token_id"]
    (tmp_path / "config.json").write_text(json.dumps(values))
    for model, expected in (tiny_llama, {2, 3}), (tmp_path, set()):
        arguments = {"model": str(model), "hf_config_path": str(tmp_path)}
        served = EngineArgs(**arguments, skip_tokenizer_init=True).create_model_config()
        assert set(end_tokens(served)) == expected
        # When this fails, vLLM can be left to read them.
        assert as_set(served.try_get_generation_config()["eos_token_id"]) == {2}
        settings = initialize(hf_config_path=tmp_path)
        assert set(configured_end_tokens(ModelFiles(model), settings)) == expected
