"""vLLM reads the config of a model that borrows a class of transformers'."""

import inspect
import pickle

import pytest
import transformers
from vllm import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.tokenizers import registry as tokenizers
from vllm.transformers_utils import config as vllm_config

from tests.helpers import models


def test_vllm_still_renames_the_class_that_it_is_given():
    assert "config_class.model_type = model_type" in inspect.getsource(vllm_config)


@pytest.mark.parametrize(
    ("stored", "served"),
    [("kimi_k2", "kimi_k2"), ("deepseek_v3", "kimi_k2"), ("deepseek_v32", "deepseek_v32")],
)
def test_deepseek_keeps_its_name(stored, served, tmp_path):
    load_general_plugins()
    folder = models.copy_of("deepseek3", tmp_path / "model", model_type=stored)
    overrides = {} if stored == served else {"model_type": served}
    config = vllm_config.get_config(folder, trust_remote_code=False, hf_overrides_kw=overrides)
    tokenizers._maybe_register_hf_config(config)
    assert pickle.loads(pickle.dumps(config)).model_type == served
    plain = transformers.AutoConfig.from_pretrained(models.Fixture("deepseek3").hf)
    assert type(plain) is transformers.DeepseekV3Config
    assert plain.to_dict()["model_type"] == "deepseek_v3"
    assert type(transformers.AutoConfig.for_model("deepseek_v32")) is transformers.DeepseekV32Config


def test_an_engines_overrides_leave_transformers_its_class():
    folder = str(models.Fixture("deepseek3").hf)
    overrides = {"model_type": "kimi_k2"}
    EngineArgs(folder, hf_overrides=overrides, skip_tokenizer_init=True).create_engine_config()
    assert type(transformers.AutoConfig.from_pretrained(folder)) is transformers.DeepseekV3Config
