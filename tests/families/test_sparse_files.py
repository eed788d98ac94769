"""The files and configs of the families in helpers/sparse_models.py."""

import json
import re

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from maxtext_vllm import load_model
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.huggingface.sharded_tables import with_shards_joined
from maxtext_vllm.weights.huggingface.tensor_files import Stored
from tests.helpers import loras, models
from tests.helpers.family_rows import ROWS
from tests.helpers.models import TOKENS, assert_close
from tests.helpers.runners import in_two_chunks, runner_for
from tests.helpers.sparse_models import (
    FIELDS,
    GLM,
    GLM_FLASH,
    HY,
    KIMI,
    QWEN,
    V4,
    V32,
    families,
    run,
    with_fields,
)


@families(V4, QWEN, in_ci=[V32, GLM_FLASH])
def test_both_formats_and_the_export_give_transformers_logits(name, folder, tmp_path):
    expected = models.reference_logits(folder)
    run("convert", folder, tmp_path / "maxtext")
    run("convert", tmp_path / "maxtext", tmp_path / "back")
    for each in folder, tmp_path / "maxtext", tmp_path / "back":
        assert_close(load_model(each, dtype="float32")(TOKENS), expected)
    if name != GLM_FLASH:  # transformers has its head only beside its tower.
        assert_close(models.reference_logits(tmp_path / "back"), expected)


def test_deepseek_v4_as_it_is_published(tmp_path):
    """DeepSeek's own names; FP8 in blocks and FP4 experts, with powers of 2 as `scale`."""
    fields = (
        ROWS[V4]
        | FIELDS[V4]
        | {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
    )
    plain = models.random_model(tmp_path / "plain", V4, **fields)
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    coded = with_fields(plain, tmp_path / "coded", expert_dtype="fp4", quantization_config=scheme)
    decoded, encoded = load_file(plain / "model.safetensors"), {"mtp.0.norm.weight": torch.ones(64)}
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    generator = torch.Generator().manual_seed(0)
    for name, tensor in decoded.items():
        own = (
            name.removeprefix("model.")
            .replace("embed_tokens", "embed")
            .replace("hc_head.", "hc_head_")
        )
        own = own.replace("hc_head_hc_", "hc_head_")
        block = (1, 32) if ".experts." in name else (8, 8)
        if not any(part in name for part in (".experts.", "shared_experts", "attn.wq_", "wo_")):
            encoded[own] = tensor
            continue
        counts = tensor.shape[0] // block[0], tensor.shape[1] // block[1]
        scales = 2.0 ** torch.randint(-5, -3, counts, generator=generator)
        spread = torch.kron(scales, torch.ones(block))
        if block == (8, 8):
            encoded[own] = (tensor / spread).to(torch.float8_e4m3fn)
            decoded[name] = encoded[own].float() * spread
        else:
            codes = torch.randint(0, 16, tensor.shape, generator=generator, dtype=torch.uint8)
            encoded[own] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            decoded[name] = torch.cat([fp4, -fp4])[codes.long()] * spread
        encoded[own.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    assert {
        "embed.weight",
        "head.weight",
        "hc_head_fn",
        "layers.0.attn.wo_a.scale",
    } <= encoded.keys()
    for folder, tensors in (plain, decoded), (coded, encoded):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    runner = runner_for(coded, quantize_activations=False)
    assert_close(in_two_chunks(runner), models.reference_logits(plain))


def test_hashes_of_another_seed_are_refused(folder_of, tmp_path):
    with pytest.raises(WeightsError, match="layer_multipliers is not what config"):
        load_model(with_fields(folder_of(QWEN), tmp_path / "other", seed=1))


def with_tensors(source, folder, change, **fields):
    folder = with_fields(source, folder, **fields)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_a_wrappers_end_token_does_not_become_the_ngrams(folder_of, tmp_path):
    folder = with_fields(folder_of(QWEN), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    values = {"model_type": "qwen4_exp", "text_config": text, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(values))
    run("convert", folder, tmp_path / "maxtext")
    written = json.loads((tmp_path / "maxtext" / "config.json").read_text())
    assert written["eos_token_id"] == [text["eos_token_id"], 2]
    assert read_config(written).layers == read_config(values).layers


@pytest.mark.parametrize("tensor", [1, 2])
def test_qwens_ngram_table_in_fp8_shards_with_one_scale(tensor, folder_of, tmp_path):
    def stored(tensors, decoded):
        shards = [name for name in tensors if "ngram_embedding.shard_" in name]
        assert len(shards) > 1
        codes = {name: (tensors[name] * 64).to(torch.float8_e4m3fn) for name in shards}
        if decoded:
            return tensors | {name: each.float() / 64 for name, each in codes.items()}
        table = shards[0].rpartition(".shard_")[0]
        scale = {f"{table}.weight_scale": torch.tensor([1 / 64]).bfloat16()}
        return tensors | codes | scale | {f"{table}.token_lookup": torch.zeros(3)}

    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = folder_of(QWEN)
    plain = with_tensors(source, tmp_path / "plain", lambda each: stored(each, True))
    coded = with_tensors(
        source, tmp_path / "coded", lambda each: stored(each, False), quantization_config=scheme
    )
    runner = runner_for(coded, mesh=serving_mesh(jax.devices()[:tensor], tensor=tensor))
    assert_close(in_two_chunks(runner), models.reference_logits(plain))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_rows_of_a_table_come_from_their_own_shards_alone(sizes, data):
    table, read = np.arange(2 * sum(sizes), dtype=np.float32).reshape(-1, 2), []
    shards = {
        f"t.shard_{n}.weight": Stored(part.shape, "float32", lambda p=part: read.append(p) or p)
        for n, part in enumerate(np.split(table, np.cumsum(sizes)[:-1]))
    }
    start = data.draw(st.integers(0, len(table) - 1))
    rows = slice(start, data.draw(st.integers(start + 1, len(table))))
    np.testing.assert_array_equal(with_shards_joined(shards)["t.weight"].rows(rows), table[rows])
    assert all(np.isin(part, table[rows]).any() for part in read)


@families(GLM, among=[GLM, HY, GLM_FLASH])
def test_the_indexer_of_a_layer_that_borrows_is_not_read(folder, tmp_path):
    def with_every_indexer(tensors):
        name = next(name for name in tensors if name.endswith("indexer.wk.weight"))
        names = (re.sub(r"layers\.\d+", f"layers.{index}", name) for index in borrowers)
        return tensors | {each: tensors[name].clone() for each in names}

    layers = load_model(folder).config.layers
    borrowers = [
        i for i, own in enumerate(layers) if own.sparse_attention and own.attention.indexer.borrowed
    ]
    assert borrowers
    fuller = with_tensors(folder, tmp_path / "model", with_every_indexer)
    assert_close(load_model(fuller, dtype="float32")(TOKENS), models.reference_logits(folder))


@families(KIMI, in_ci=[V4, GLM_FLASH])
def test_weights_saved_under_their_names_in_memory(folder, tmp_path):
    models.reference_model(folder).save_pretrained(tmp_path, save_original_format=False)
    assert_close(load_model(tmp_path, dtype="float32")(TOKENS), models.reference_logits(folder))


@families(in_ci=[KIMI, V4])
def test_an_exported_adapter_gives_peft_the_same_logits(name, folder, tmp_path):
    modules = models.reference_model(folder).named_modules()
    linear = [path for path, module in modules if type(module) is torch.nn.Linear]
    targets = [path for path in linear if ".layers." in path and "visual" not in path]
    made = loras.peft_adapter(folder, tmp_path, target_modules=targets)
    run("convert", folder, tmp_path / "out", "--to", "peft", f"hf_lora_adapter_path={made.adapter}")
    written = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert set(written["target_modules"]) == set(targets)
    assert_close(
        loras.peft_logits(folder, tmp_path / "out"), loras.peft_logits(folder, made.adapter)
    )


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        (V32, {"q_lora_rank": None}, "q_lora_rank"),
        (V32, {"index_topk_freq": 2, "num_hidden_layers": 4}, "indexer_types"),
        (V32, {"index_head_dim": 6}, "index_head_dim"),
        (GLM, {"index_topk_pattern": "SFFF"}, "no earlier selection"),
        (GLM, {"index_topk_pattern": "FS"}, "index_topk_pattern"),
        (GLM, {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        (HY, {"swiglu_limit": 0}, "swiglu_limit"),
        (V4, {"layer_types": None, "compress_ratios": [0, 4, 64]}, "compress_ratios"),
        (V4, {"o_groups": 3}, "o_groups"),
        (KIMI, {"linear_attn_config": {"full_attn_layers": [], "kda_layers": [1]}}, "kda_layers"),
        (GLM_FLASH, {"index_kpool": 3}, "index_kpool"),
        (GLM_FLASH, {"index_kpool_always_select_tail": False}, "always_select_tail"),
        (QWEN, {"ple_layer_ids": [3]}, "linear attention"),
        (QWEN, {"eos_token_id": None}, "eos_token_id"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, named):
    with pytest.raises(ConfigError, match=named):
        read_config(
            {"model_type": name, "num_hidden_layers": 2, **ROWS[name], **FIELDS[name], **changes}
        )


@given(
    st.sampled_from(list(FIELDS)),
    st.data(),
    st.sampled_from(
        [None, -1, 0, 3, 1.5, float("nan"), True, "", "x", [], [1], [[]], {}, {"a": 1}, 2**70]
    ),
)
def test_any_wrong_value_gives_a_model_or_a_config_error(name, data, value):
    values = {"model_type": name, "num_hidden_layers": 2, **ROWS[name], **FIELDS[name]}
    values[data.draw(st.sampled_from(sorted(values)))] = value
    try:
        assert read_config(values).layers
    except ConfigError as error:
        assert "config.json" in str(error)
