import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxtext_vllm import load_model
from maxtext_vllm.errors import ConfigError, WeightsError
from tests.helpers import models
from tests.helpers.models import TOKENS, Fixture, assert_close

QUERY, TABLE, HEAD = (
    "model.layers.1.self_attn.q_proj.weight",
    "model.embed_tokens.weight",
    "lm_head.weight",
)


def edited(name, folder, edit, **changes):
    models.copy_of(name, folder, **changes)
    tensors = load_file(folder / "model.safetensors")
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("llama3.1", without(QUERY), f"Missing: {QUERY}"),
        ("llama3.1", without(HEAD), f"Missing: {HEAD}"),
        ("llama3.1", lambda t: t | {"model.extra": t[QUERY]}, "Unexpected: model.extra"),
        (
            "llama3.1",
            lambda t: t | {QUERY: t[QUERY].T.copy()},
            rf"{QUERY} is \[48, 64\], not \[64, 48\]",
        ),
        ("llama3.1", lambda t: t | {QUERY: t[QUERY].astype(np.int8)}, f"{QUERY}.*quantized"),
        ("qwen3", lambda t: t | {HEAD: t[TABLE][1:].copy()}, f"Misshapen: {HEAD}"),
        ("qwen3", lambda t: t | {"embed_tokens.weight": t[TABLE] + 1}, "under two names"),
    ],
)
def test_a_faulty_tensor_is_named(name, edit, message, tmp_path):
    with pytest.raises(WeightsError, match=message):
        load_model(edited(name, tmp_path / "m", edit))


def test_a_tied_model_may_store_its_head_too(tmp_path):
    folder = edited("qwen3", tmp_path / "m", lambda t: t | {HEAD: t[TABLE].copy()})
    assert_close(
        load_model(folder, dtype="float32")(TOKENS), models.reference_logits(Fixture("qwen3").hf)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        (
            lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid 0"),
            "git lfs pull",
        ),
        (lambda file: file.unlink(), "no weights.*load-format dummy"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "pickle"),
    ],
)
def test_a_faulty_file_is_named(damage, message, tmp_path):
    damage(models.copy_of("llama3.1", tmp_path / "m") / "model.safetensors")
    with pytest.raises(WeightsError, match=message):
        load_model(tmp_path / "m")


def test_shards_in_bfloat16(tmp_path):
    import torch

    models.reference_model.__wrapped__(Fixture("llama3.1").hf).to(torch.bfloat16).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    assert_close(
        load_model(f"{tmp_path}/", dtype="float32")(TOKENS), models.reference_logits(tmp_path)
    )

    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(WeightsError, match=f"lacks {shard.name}"):
        load_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "../b"}})
    )
    with pytest.raises(WeightsError, match="outside its folder"):
        load_model(tmp_path)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3s_text_model_comes_out_of_a_multimodal_checkpoint(prefix, tmp_path):
    def nest(tensors):
        text = {name.replace("model.", prefix, 1): value for name, value in tensors.items()}
        return text | {"vision_tower.vision_model.post_layernorm.bias": np.zeros(3, np.float32)}

    folder = edited("gemma3", tmp_path / "m", nest)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": models.config_of("gemma3")})
    )
    assert_close(
        load_model(folder, dtype="float32")(TOKENS), models.reference_logits(Fixture("gemma3").hf)
    )


def test_mxfp4_experts_are_decoded_as_transformers_decodes_them(tmp_path):
    plain, packed = models.mxfp4_pair(tmp_path)
    assert_close(load_model(packed, dtype="float32")(TOKENS), models.reference_logits(plain))


def test_a_config_with_a_bom_in_a_folder_under_home(tmp_path, monkeypatch):
    folder = models.copy_of("llama3.1", tmp_path / "my model")
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_model("~/my model", dtype=ml_dtypes.bfloat16).dtype == "bfloat16"


def test_absurd_sizes_are_refused_before_memory_is_taken(tmp_path):
    folder = models.copy_of("llama3.1", tmp_path / "m", hidden_size=2**30)
    with pytest.raises(ConfigError, match="The weights need"):
        load_model(folder, maxtext_config={"load_format": "dummy"})


@pytest.mark.parametrize(
    ("source", "message"), [("/no/such/folder", "not a folder"), (models.DATA, "no config.json")]
)
def test_a_wrong_source_is_named(source, message):
    with pytest.raises(ConfigError, match=message):
        load_model(source)
