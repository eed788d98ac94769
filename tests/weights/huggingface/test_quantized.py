"""Quantized checkpoints: their values, their size in memory, and those that are refused."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.tensor_files import list_tensors
from tests.helpers import models, quantized
from tests.helpers.models import TOKENS, Fixture, assert_close, log_softmax, slow_unless
from tests.helpers.quantized import DATA, FORMATS, expected_logprobs
from tests.helpers.runners import gpu, in_two_chunks, runner_for, serving_on

TOLERANCE = 0.02  # The libraries round what they decode to 16 bits.
DOWN = "model.layers.0.mlp.down_proj"


def bytes_on_disk(folder):
    return (folder / "model.safetensors").stat().st_size


def dense_logits(folder):
    return np.asarray(load_model(folder, dtype="float32")(TOKENS))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_served_as_it_is_stored(name):
    runner = runner_for(DATA / name)
    logits = in_two_chunks(runner)
    assert_close(log_softmax(logits[:1]), expected_logprobs(name), TOLERANCE)
    assert_close(logits, dense_logits(DATA / name))
    assert runner_for(DATA / name, "bfloat16").weights.nbytes <= 1.1 * bytes_on_disk(DATA / name)


@pytest.mark.parametrize(
    "name", [slow_unless(n in ("mixed", "gptq-act-order"), n) for n in FORMATS]
)
@pytest.mark.parametrize("tensor", [2, 4])
def test_shards_stay_quantized(name, tensor):
    mesh = serving_mesh(tensor=tensor, expert=2 if "moe" in name else 1)
    assert_close(in_two_chunks(runner_for(DATA / name, mesh=mesh)), dense_logits(DATA / name))
    held = runner_for(DATA / name, "bfloat16", mesh=mesh).weights.nbytes
    # On four devices, each of the two KV heads is held twice, and scales are for less.
    assert held * tensor <= (1.1 if tensor == 2 else 1.25) * bytes_on_disk(DATA / name)


@pytest.mark.parametrize("name", [slow_unless(n == "awq", n, in_ci=n == "mixed") for n in FORMATS])
def test_the_gpu_back_end_serves_each_format(name):
    with serving_on(GpuBackend(gpu=gpu(), gives_way=False)):
        runner = runner_for(DATA / name, quantize_activations=False)
    assert_close(in_two_chunks(runner), dense_logits(DATA / name))


@pytest.mark.parametrize(
    "name",
    [
        slow_unless(
            n == "deepseek3", n, in_ci=n in ("qwen3-next", "gemma4-moe", "gpt-oss", "llama4")
        )
        for n in models.FAMILIES
    ],
)
def test_every_family_in_block_wise_fp8(name, tmp_path):
    plain, packed = quantized.fp8_pair(Fixture(name).hf, tmp_path)
    expected = models.reference_logits(plain)
    for tensor in 1, 2:
        runner = runner_for(packed, mesh=serving_mesh(tensor=tensor))
        assert_close(in_two_chunks(runner), expected, Fixture(name).tolerance)
    matrices = [w for w in runner.weights.by_name().values() if isinstance(w, ServingMatrix)]
    assert any(array.dtype == np.uint8 for array in jax.tree.leaves(matrices))


@pytest.mark.parametrize("tensor", [1, 2])
def test_mxfp4_experts_stay_in_4_bits(tensor, tmp_path):
    plain, packed = models.mxfp4_pair(tmp_path)
    mesh = serving_mesh(tensor=tensor)
    runner = runner_for(packed, mesh=mesh)
    assert_close(in_two_chunks(runner), models.reference_logits(plain))
    assert runner.weights.nbytes * tensor <= 1.1 * bytes_on_disk(packed)


def test_a_sync_gives_the_trainers_floats_unrounded():
    runner = runner_for(DATA / "gptq")
    before = in_two_chunks(runner)
    other = load_model(DATA / "gptq-int8", dtype="float32")
    runner.weights.sync((path, weight[...]) for path, weight in weights(other).items())
    assert_close(in_two_chunks(runner), other(TOKENS))
    assert np.abs(before - other(TOKENS)).max() > 0.1


@pytest.mark.parametrize("name", ["gptq", "fp8-block-moe"])
def test_the_commands_take_a_quantized_checkpoint(name, tmp_path, capsys):
    assert main(["inspect", str(DATA / name)]) == 0
    assert ("int4" if name == "gptq" else "fp8") in capsys.readouterr().out
    assert main(["verify", str(DATA / name), "--length", "24"]) == 0
    assert "dense against transformers: agree" in capsys.readouterr().out
    assert main(["convert", str(DATA / name), str(tmp_path / "out"), "--to", "huggingface"]) == 0
    converted = log_softmax(models.reference_logits(tmp_path / "out", TOKENS[:1]))
    assert_close(converted, expected_logprobs(name), TOLERANCE)


REORDERED = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}}
FP6 = {"weights": {"num_bits": 6, "type": "float", "strategy": "group"}}
AWQ_LAYER = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {DOWN: {"quant_algo": "W4A8_AWQ"}},
}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 2}}}, r"down_proj\.bits is 2"),
        ("gptq", {"dynamic": {"+:*": {"bits": 8}}}, "regular expression"),
        ("int4", {"format": "marlin-24"}, "marlin-24"),
        ("int4", {"config_groups": {"all": FP6}}, "num_bits is 6"),
        ("modelopt/fp8-llama4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("modelopt/mixed", AWQ_LAYER, r"down_proj\.quant_algo is 'W4A8_AWQ'"),
        ("int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_a_scheme_that_is_not_implemented_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        load_model(quantized.changed_copy(name, tmp_path / "m", **changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq", {"group_size": 32}),
        ("gptq", {"bits": 8}),
        ("gptq", {"quant_method": "awq"}),
        ("int4", {"config_groups": {"all": REORDERED}}),
        ("gptq-act-order", {"desc_act": False}),
        ("gptq-act-order", {"sym": True}),
        ("awq", {"quant_method": "gptq", "sym": False}),
        ("modelopt/nvfp4-llama4", {"quant_algo": "FP8"}),
    ],
)
def test_a_config_that_is_not_the_files_own_is_refused(name, changes, tmp_path):
    with pytest.raises(WeightsError, match=r"config\.json that was saved with these weights"):
        load_model(quantized.changed_copy(name, tmp_path / "m", **changes))


def test_gptq_as_qwen_publishes_it(tmp_path):
    """With rules that change nothing, and zero points that are not less 1."""
    rules = {"lm_head": {}, "-:.*visual.*": {}}
    folder = quantized.changed_copy("gptq", tmp_path / "m", dynamic=rules)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("qzeros")]:
        tensors[name] = np.full(tensors[name].shape, 0x88888888, np.uint32).view(np.int32)
    save_file(tensors, folder / "model.safetensors")
    assert_close(dense_logits(folder), dense_logits(DATA / "gptq"), 0)


def test_scales_that_are_bytes_are_exponents(tmp_path):
    import safetensors.torch as files
    import torch

    logits = []
    for kind in "floats", "bytes":
        folder = quantized.changed_copy("fp8-block-moe", tmp_path / kind)
        tensors = files.load_file(folder / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_scale")]:
            exponents = tensors[name].float().log2().round()
            tensors[name] = 2**exponents if kind == "floats" else (exponents + 127).to(torch.uint8)
        files.save_file(tensors, folder / "model.safetensors")
        logits.append(dense_logits(folder))
    assert_close(*logits, 0)


def test_compressed_tensors_older_key(tmp_path):
    folder = quantized.changed_copy("int4", tmp_path / "m")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    assert_close(dense_logits(folder), dense_logits(DATA / "int4"), 0)


def test_a_file_that_changes_while_it_is_loaded_is_refused(tmp_path):
    folder = quantized.changed_copy("gptq", tmp_path / "m")
    stored = list_tensors(ModelFiles(folder))[f"{DOWN}.scales"]
    shutil.copy(DATA / "gptq-int8/model.safetensors", folder)
    with pytest.raises(WeightsError, match="changed while it was loaded"):
        stored.read()


def test_missing_scales_and_a_missing_scheme_are_named(tmp_path):
    folder = quantized.changed_copy("awq", tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{DOWN}.scales"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(WeightsError, match=f"lacks {DOWN}.scales"):
        load_model(folder)
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": None}))
    with pytest.raises(WeightsError, match="no quantization_config"):
        load_model(folder)
