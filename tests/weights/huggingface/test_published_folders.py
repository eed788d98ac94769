"""What transformers or vLLM loads for one of our families gives the same logits here."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxtext_vllm import MaxEngine, MaxTextRollout, initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError
from tests.helpers import models, rl
from tests.helpers.engines import engine, generate, tokens_of
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS, Fixture, assert_close

PROMPT = TOKENS[0, :20]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}
DUAL_CHUNK = {"dual_chunk_attention_config": {"chunk_size": 72, "local_size": 8}}
WINDOWS = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}


def edit(folder, change=dict, **fields):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | fields))
    return folder


def assert_served(folder, reference, **flags):
    with engine(folder, **{"skip_tokenizer_init": True, "max_model_len": None} | flags) as llm:
        models.assert_greedy(reference, PROMPT, tokens_of(generate(llm, [PROMPT], max_tokens=4))[0])
        return llm.llm_engine.model_config.max_model_len


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.88}}),
        ("llama", {"rope_scaling": YARN | {"finetuned": True}}),
        ("llama", DYNAMIC),
        ("qwen2", DUAL_CHUNK),
        ("ministral", WINDOWS),
    ],
    ids=str,
)
def test_a_config_as_published(model_type, fields, tmp_path):
    folder = models.random_model(tmp_path, model_type, **fields)
    assert_close(load_model(folder)(TOKENS), models.reference_logits(folder))


@pytest.mark.parametrize(("model_type", "fields"), [("llama", DYNAMIC), ("qwen2", DUAL_CHUNK)])
def test_a_context_that_we_cannot_extend_is_served_up_to_its_end(model_type, fields, tmp_path):
    folder = models.random_model(tmp_path, model_type, **fields)
    assert assert_served(folder, folder) == 64
    with pytest.raises(ValueError, match="Keep to 64"), engine(folder, skip_tokenizer_init=True):
        pass
    with pytest.raises(ConfigError, match="Keep to 64"):
        load_model(folder)(np.ones((1, 65), int))
    with pytest.raises(ConfigError, match="Keep to 64"):
        load_model(folder)([[5]], [[64]])
    with pytest.raises(ConfigError, match="64 positions"):
        MaxEngine(initialize(hf_model_name=folder, max_target_length=65))


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "deepseek3"])
def test_experts_in_three_dimensions(name, tmp_path):
    models.reference_model(Fixture(name).hf).save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert_close(load_model(tmp_path)(TOKENS), models.reference_logits(tmp_path))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    ],
    ids=["the base model's names", "only the head of a tied pair"],
)
def test_other_names(rename, tmp_path):
    folder = models.copy_of("qwen3", tmp_path / "m")
    edit(folder, lambda tensors: {rename(name): each for name, each in tensors.items()})
    assert_close(load_model(folder)(TOKENS), models.reference_logits(folder))


def test_a_head_that_was_trained_apart_is_used_on_every_way_in(tmp_path):
    folder = edit(models.random_model(tmp_path / "m", "qwen2"), tie_word_embeddings=True)
    expected = models.reference_logits(folder)
    assert_close(load_model(folder)(TOKENS), expected)
    assert_served(folder, folder, max_model_len=64)
    driver = Driver(folder)
    models.assert_greedy(folder, PROMPT, driver.complete(driver.prefill(PROMPT), 3))
    driver.params = driver.engine.load_params(params=load_model(folder))
    models.assert_greedy(folder, PROMPT, driver.complete(driver.prefill(PROMPT), 3))
    assert main(["convert", str(folder), str(tmp_path / "out")]) == 0
    assert_close(load_model(tmp_path / "out")(TOKENS), expected)
    assert_close(load_model(folder, load_parameters_path=tmp_path / "out")(TOKENS), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_multimodal_gemma_with_a_head_of_its_own(tied, tmp_path):
    text = models.random_model(tmp_path / "text", "gemma3_text", tie_word_embeddings=False)
    folder = shutil.copytree(text, tmp_path / "whole")
    edit(folder, lambda tensors: {f"language_model.{k}": v for k, v in tensors.items()})
    inner = json.loads((text / "config.json").read_text()) | {"tie_word_embeddings": True}
    values = {"model_type": "gemma3", "text_config": inner, "tie_word_embeddings": tied}
    (folder / "config.json").write_text(json.dumps(values))
    assert_close(load_model(folder)(TOKENS), models.reference_logits(text))


def add_consolidated_files(folder, **params):
    sizes = {"dim": 48, "n_layers": 2, "head_dim": 16, "hidden_dim": 56, "vocab_size": 256}
    sizes |= {"n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5, "rope_theta": 1e6}
    (folder / "params.json").write_text(json.dumps(sizes | params))
    renames = {
        r"model\.embed_tokens": "tok_embeddings",
        "lm_head": "output",
        r"model\.": "",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        r"self_attn\.(.)_proj": r"attention.w\1",
        "mlp|block_sparse_moe": "feed_forward",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.reshape(-1, 2, 8, 48).swapaxes(1, 2).reshape(-1, 48).copy()
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    save_file(tensors, folder / "consolidated.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "fields", "params"),
    [
        ("mistral", {"sliding_window": None}, {}),
        ("ministral", WINDOWS, {"sliding_window": [None, 8]}),
        (
            "mixtral",
            {"num_local_experts": 3},
            {"moe": {"num_experts": 3, "num_experts_per_tok": 2}},
        ),
    ],
    ids=["mistral", "ministral", "mixtral"],
)
def test_mistrals_own_files(model_type, fields, params, tmp_path):
    plain = models.random_model(
        tmp_path / "plain", model_type, rms_norm_eps=1e-5, rope_theta=1e6, **fields
    )
    folder = shutil.copytree(plain, tmp_path / "m")
    add_consolidated_files(folder, **params)
    assert_served(folder, plain, max_model_len=64)
    edit(folder, lambda tensors: {k: -v for k, v in tensors.items()}, rope_theta=5.0)
    assert_served(folder, plain, max_model_len=64, config_format="mistral", load_format="mistral")
    for name in "config.json", "model.safetensors":
        (folder / name).unlink()
    assert_served(folder, plain, max_model_len=64)
    assert_close(load_model(folder)(TOKENS), models.reference_logits(plain))


def test_an_unknown_field_of_params_json_is_refused(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps({"dim": 48, "llama_4_scaling": {"beta": 1}}))
    with pytest.raises(ConfigError, match="llama_4_scaling"):
        load_model(tmp_path)


def test_float16_is_refused_for_gemma3_on_every_way_in():
    folder = Fixture("gemma3").hf
    given = {"additional_config": {"maxtext_config": {"dtype": "float16"}}}
    ways = [
        lambda: load_model(folder, dtype="float16"),
        lambda: Driver(folder, dtype="float16"),
        lambda: assert_served(folder, folder, dtype="float16"),
        lambda: assert_served(folder, folder, **given),
        lambda: MaxTextRollout(
            load_model(folder), None, None, rl.rollout_config(data_type="float16")
        ),
    ]
    for way in ways:
        with pytest.raises(ValueError, match="float16"):
            way()
