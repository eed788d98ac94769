"""The flags and the files of an embedding model that are refused at start-up."""

import json
import shutil

import pytest
from sentence_transformers.base.modules import Dense
from vllm import EngineArgs
from vllm.config import PoolerConfig

from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.pooling.sentence_model import read_sentence_model
from tests.helpers import models
from tests.helpers.sentence_models import change, decoder, embedder

SETTINGS = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedder")
    width = models.config_of("qwen3")["hidden_size"]
    embedder(root / "m", decoder(root / "decoder"), "mean", Dense(width, 8))
    return root / "m"


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "m")


def configure(folder, **arguments):
    return EngineArgs(model=str(folder), **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "class is own.Model"),
        ("config.json", {"architectures": ["LlamaBidirectionalModel"]}, "may not be causal"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "model_type = 'SparseEncoder'"),
        (SETTINGS, {"default_prompt_name": "other"}, "should be a key of prompts"),
        (TRANSFORMER, {"do_lower_case": True}, "do_lower_case = True"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "has config_args"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs.text"),
        (TRANSFORMER, {"processing_kwargs": {"chat_template": {"max_length": 4}}}, "no max_length"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'.*'lasttoken'"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "one of torch.nn's"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"in_features": 3}, "2_Dense in .* takes 3 numbers"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_field_that_is_not_implemented_is_refused(folder, name, fields, message):
    change(folder / name, **fields)
    with pytest.raises(ValueError, match=message):
        configure(folder)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.Router", "mine.Dense"])
def test_another_module_is_refused(folder, kind):
    modules = json.loads((folder / "modules.json").read_text())
    modules[2]["type"] = kind
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ConfigError, match=r"Transformer, Pooling, (Router|mine\.Dense), which"):
        configure(folder)


def test_a_missing_file_is_named(folder):
    model = read_sentence_model(ModelFiles(folder))
    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(WeightsError, match=r"no 2_Dense/model\.safetensors"):
        model.tensors(*model.layers[0])
    shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(ConfigError, match=r"1_Pooling/config\.json in .* has no"):
        configure(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable_prefix_caching": True}, "Pooling by mean"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"skip_tokenizer_init": True}, "--skip-tokenizer-init"),
        ({"convert": "classify"}, "whose task is embed"),
        ({"runner": "generate", "convert": "embed"}, "--convert has no effect"),
        ({"pooler_config": {"task": "classify"}}, "task classify"),
        ({"pooler_config": {"task": "token_embed"}}, "2_Dense in"),
        ({"pooler_config": {"logit_mean": 1}}, "logit_mean"),
        ({"pooler_config": {"pooling_type": "STEP"}}, "STEP"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"dimensions": 4}}, "is_matryoshka"),
        ({"pooler_config": {"dimensions": 9}, "hf_overrides": {"is_matryoshka": True}}, "1 to 8"),
        ({"hf_overrides": {"classifier_from_token": ["w3"]}}, "does not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_that_would_be_ignored_is_refused(written, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(written, **arguments)


def test_pooling_type_replaces_only_a_mode_that_vllm_names(folder):
    given = PoolerConfig(pooling_type="LAST")  # As the command line gives it.
    config = configure(folder, pooler_config=given)
    assert config.model_config.pooler_config.seq_pooling_type == "LAST"
    assert config.cache_config.enable_prefix_caching
    change(folder / "1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(ConfigError, match="pools by max"):
        configure(folder, pooler_config=given)
