"""A family is one `Family` in the registry: `weights/` and `adapters/` know none by name."""

import ast
import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.families import FAMILIES, common, read_config
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, folded_query_scale
from maxtext_vllm.model.architecture import LayerNames
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from tests.helpers import ROOT, models
from tests.helpers.models import TOKENS, assert_close


def read_vicuna(fields):
    names = LayerNames(attention="VicunaAttention")
    layer = common.layer(fields, common.attention(fields), common.mlp(fields), names=names)
    return common.model(fields, [layer] * common.depth(fields))


# It computes what Llama does, so transformers can check it, but names and stacks its own way.
VICUNA = Family(
    model_type="vicuna",
    architecture="VicunaForCausalLM",
    defaults={},
    read=read_vicuna,
    tensors={**tensors.DECODER_LAYER, **tensors.mlp("{mlp}", "feed_forward")},
    unread_tensors=lambda config, names: [r"value_head\..*"],
    maxtext=MaxTextModel(
        decoder_block="vicuna_block",
        name_pattern=r"vicuna-.+",
        default_name="vicuna-1b",
        query_scale=folded_query_scale,
        scan_period=2,
        marker="VicunaAttention",
        presets={ANY_NAME: {"rope_max_timescale": 777.0, "normalization_layer_epsilon": 1e-6}},
    ),
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return models.random_model(folder, "llama", num_hidden_layers=5, rope_theta=777.0)


@pytest.fixture
def vicuna(llama, tmp_path, monkeypatch):
    """A Hugging Face folder of the new family, which is registered for the test."""
    monkeypatch.setitem(FAMILIES, VICUNA.model_type, VICUNA)
    folder = tmp_path / "vicuna"
    folder.mkdir()
    stored = load_file(llama / "model.safetensors")
    stored = {name.replace(".mlp.", ".feed_forward."): value for name, value in stored.items()}
    stored["value_head.weight"] = np.ones(3, np.float32)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    values = json.loads((llama / "config.json").read_text())
    values |= {"model_type": "vicuna", "max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def test_a_new_family_loads(vicuna, llama):
    assert_close(load_model(vicuna, dtype="float32")(TOKENS), models.reference_logits(llama))


def test_a_new_family_converts_both_ways(vicuna, llama, tmp_path, capsys):
    checkpoint = tmp_path / "maxtext"
    run("convert", vicuna, checkpoint)
    printed = capsys.readouterr().out
    assert "vicuna-1b" in printed
    assert "vicuna_block" in printed
    shapes = open_checkpoint(checkpoint).shapes
    assert shapes["decoder/layers/layers_1/mlp/wo/kernel"] == (56, 2, 48)
    assert shapes["decoder/layers_remainder/layers_0/mlp/wo/kernel"] == (56, 48)

    model = load_model(vicuna, load_parameters_path=checkpoint, dtype="float32")
    assert model.config.layers[0].attention.query_scale == 1
    assert_close(model(TOKENS), models.reference_logits(llama))

    run("convert", checkpoint, tmp_path / "exported", "--load-parameters-path", checkpoint)
    original = load_file(vicuna / "model.safetensors")
    del original["value_head.weight"]
    np.testing.assert_equal(load_file(tmp_path / "exported/model.safetensors"), original)
    values = json.loads((tmp_path / "exported/config.json").read_text())
    assert values["architectures"] == ["VicunaForCausalLM"]


def test_inspect_writes_a_new_familys_config(vicuna, tmp_path, capsys):
    run("convert", vicuna, tmp_path / "maxtext")
    run("inspect", tmp_path / "maxtext", "--write-config", tmp_path, "model_name=vicuna-7b")
    assert "family vicuna " in " ".join(capsys.readouterr().out.split())
    written = read_config(json.loads((tmp_path / "config.json").read_text()))
    assert written.family == "vicuna"
    assert written.layers == load_model(vicuna).config.layers


def words_of_code(source):
    """Every identifier and string, with its line. Comments and docstrings may give examples."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node in docstrings:
            continue
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                yield node.lineno, value


def family_names_in(source):
    stems = {re.match(r"[a-z_]+", name)[0].removesuffix("_v") for name in FAMILIES}
    # Without their digits, these would match "hybrid", Philox, and SmolLM2, which is a Llama.
    stems = stems - {"hy", "phi", "smollm"} | {"hy_v?4", "phi_3", "smollm_3"}
    pattern = re.compile("|".join(stem.replace("_", "[-_]?") for stem in stems), re.IGNORECASE)
    return [(line, word) for line, word in words_of_code(source) if pattern.search(word)]


@pytest.mark.parametrize(
    "source",
    [
        "if config.family == 'gemma3_text': pass",
        "PERIODS = {'gpt-oss': 2}",
        "BIAS = f'{layer}/DeepSeekMoeBlock_0'",
        "from maxtext_vllm.families import qwen3",
        "scaling = conventions.LLAMA31_SCALING",
    ],
)
def test_the_scan_sees_a_name(source):
    assert family_names_in(source)


VLLMS_NAMES = "is_deepseek_mla", "gpt_oss_mxfp4", "is_original_qwen3_reranker"


def test_weights_and_adapters_name_no_family():
    paths = [*ROOT.glob("weights/**/*.py"), *ROOT.glob("adapters/**/*.py")]
    assert paths
    found = []
    for path in paths:
        for line, word in family_names_in(path.read_text()):
            is_help_text = path == ROOT / "adapters/cli/main.py" and " " in word
            is_vllms_name = word in VLLMS_NAMES
            if not is_help_text and not is_vllms_name:
                found.append(f"{path.relative_to(ROOT)}:{line}: {word}")
    assert not found, "Ask the `Family` instead:\n" + "\n".join(found)
