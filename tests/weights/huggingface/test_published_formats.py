"""ModelOpt's checkpoints, FP4, stacked experts and GPTQ's rules, against others' decoding."""

import json
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    fake_quantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import HuggingFaceWeights, expected_layouts
from tests.helpers import models, quantized
from tests.helpers.models import TOKENS, assert_close, log_softmax
from tests.helpers.quantized import DATA, expected_logprobs
from tests.helpers.runners import gpu, in_two_chunks, runner_for, serving_on

MODELOPT = "modelopt/mixed", "modelopt/fp8-llama4", "modelopt/nvfp4-llama4"
DOWN = "model.layers.0.mlp.down_proj"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


def opened(folder):
    values = ModelFiles(folder).config()
    return HuggingFaceWeights(read_config(values), ModelFiles(folder), read_scheme(values))


def codes_of(folder):
    """The code that each weight keeps in memory, by the last words of its path."""
    layouts = opened(folder).layouts.items()
    return {path.removesuffix("/kernel").split("/", 3)[3]: each.code for path, each in layouts}


def write(folder, tensors, scheme=None):
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    if scheme:
        values = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(values | {"quantization_config": scheme}))


@pytest.mark.parametrize("name", MODELOPT)
def test_modelopt_is_served_as_it_is_stored(name, tmp_path):
    logits = in_two_chunks(runner_for(DATA / name, quantize_activations=False))
    assert_close(log_softmax(logits[:1]), expected_logprobs(name))
    older = quantized.as_older_modelopt(name, tmp_path / "m")
    assert_close(load_model(older, dtype="float32")(TOKENS), logits)
    codes = list(codes_of(older).values())
    counts = {"mixed": (4, 3), "fp8-llama4": (10, 0), "nvfp4-llama4": (0, 10)}
    assert (codes.count("fp8"), codes.count("fp4")) == counts[name.partition("/")[2]]


@pytest.mark.slow
def test_nvfp4_in_shards_and_on_the_gpu_back_end():
    name = "modelopt/nvfp4-llama4"
    with serving_on(GpuBackend(gpu=gpu(), gives_way=False)):
        on_gpu = runner_for(DATA / name)
    for runner in on_gpu, runner_for(DATA / name, mesh=serving_mesh(tensor=2, expert=2)):
        assert_close(log_softmax(in_two_chunks(runner)[:1]), expected_logprobs(name))


def test_a_conversion_leaves_modelopts_file_behind(tmp_path):
    older = quantized.as_older_modelopt("modelopt/mixed", tmp_path / "m")
    assert main(["convert", str(older), str(tmp_path / "out"), "--to", "huggingface"]) == 0
    assert read_scheme(ModelFiles(tmp_path / "out").config()) is None
    converted = log_softmax(models.reference_logits(tmp_path / "out", TOKENS[:1]))
    assert_close(converted, expected_logprobs("modelopt/mixed"), 0.02)


@pytest.mark.parametrize(
    ("scale", "message"),
    [(None, "lacks .*weight_scale_2"), (torch.nan, "not finite"), ([1.0, 2.0], "not what config")],
)
def test_nvfp4_needs_one_scale_for_the_matrix(scale, message, tmp_path):
    folder = quantized.changed_copy("modelopt/mixed", tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{DOWN}.weight_scale_2"]
    write(folder, tensors | ({f"{DOWN}.weight_scale_2": torch.tensor(scale)} if scale else {}))
    with pytest.raises(WeightsError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    "scheme",
    [
        {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
        {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "kv_cache_scheme": {"num_bits": 8},
        },
    ],
)
def test_scales_for_the_kv_cache_alone_change_nothing(scheme, tmp_path):
    plain = models.random_model(tmp_path / "plain", "llama", **SIZES)
    folder = shutil.copytree(plain, tmp_path / "m")
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}
    write(folder, load_file(folder / "model.safetensors") | scale, scheme)
    np.testing.assert_equal(dict(opened(folder).tensors()), dict(opened(plain).tensors()))


def compressed(matrix, scheme, format_):
    """compressed-tensors' own tensors for a matrix, and the numbers that it rounds it to."""
    args = scheme.weights
    groups = matrix.unflatten(-1, (-1, args.group_size or matrix.shape[-1]))
    overall = generate_gparam(matrix.min(), matrix.max()) if "nvfp4" in format_ else None
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, overall)
    state = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}
    if overall is not None:
        state |= {"weight_global_scale": overall, "input_global_scale": torch.ones(1)}
    stored = BaseCompressor.get_value_from_registry(format_).compress(state, scheme)
    return stored, fake_quantize(matrix, scale, zero, args, global_scale=overall)


def config_of(scheme, format_):
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format_)
    return config.model_dump(mode="json")


@pytest.mark.parametrize(
    ("preset", "format_", "code"),
    [
        ("NVFP4", "nvfp4-pack-quantized", "fp4"),
        ("MXFP4", "mxfp4-pack-quantized", "fp4"),
        ("MXFP8", "mxfp8-quantized", "fp8"),
    ],
)
def test_compressed_tensors_in_small_blocks(preset, format_, code, tmp_path):
    plain = models.random_model(tmp_path / "plain", "llama", **SIZES)
    folder = shutil.copytree(plain, tmp_path / "m")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    decoded = load_file(plain / "model.safetensors")
    tensors = dict(decoded)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored, decoded[name] = compressed(tensors.pop(name), scheme, format_)
        tensors |= {name.replace("weight", key): each for key, each in stored.items()}
    write(plain, decoded)
    write(folder, tensors, config_of(scheme, format_))
    assert_close(in_two_chunks(runner_for(folder)), models.reference_logits(plain))
    assert list(codes_of(folder).values()) == [code] * 7


@pytest.mark.parametrize(
    ("weights", "has_shape"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 32}, False),
        ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, True),
        ({"num_bits": 8, "strategy": "channel"}, False),
    ],
)
def test_packed_experts_in_one_tensor(weights, has_shape, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    plain = models.random_model(tmp_path / "plain", "qwen3_moe", **SIZES | experts)
    folder = shutil.copytree(plain, tmp_path / "m")
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    decoded = dict(models.reference_model(plain).state_dict())
    tensors = dict(decoded)
    for name in [name for name in tensors if ".experts." in name]:
        pairs = [compressed(each, scheme, "pack-quantized") for each in tensors.pop(name)]
        decoded[name] = torch.stack([numbers for _, numbers in pairs])
        for key in pairs[0][0].keys() - (set() if has_shape else {"weight_shape"}):
            tensors[key.replace("weight", name)] = torch.stack([each[key] for each, _ in pairs])
    rounded = shutil.copytree(plain, tmp_path / "rounded")
    write(rounded, decoded)
    write(folder, tensors, config_of(scheme, "pack-quantized"))
    assert_close(in_two_chunks(runner_for(folder)), models.reference_logits(rounded))
    assert list(codes_of(folder).values()) == [f"int{weights['num_bits']}"] * 3


EIGHT_BITS = {"bits": 8, "group_size": -1, "sym": False, "damp_percent": 0.1}
SCATTERED = {"group_size": 32, "desc_act": True, "sym": False}


def rules(up):
    return {"dynamic": {rf"+:.*\.(k_proj|{up})": EIGHT_BITS, r".*\.(k|down)_proj": SCATTERED}}


AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "extra_config": {
        "model.layers.0.self_attn.k_proj": EIGHT_BITS,
        "model.layers.0.mlp.up_proj": EIGHT_BITS,
        DOWN: SCATTERED,
        "lm_head": {"bits": 16, "data_type": "float"},
    },
}


@pytest.mark.parametrize("changes", [rules("up_proj"), rules("gate_up_proj"), AUTO_ROUND])
def test_gptq_rules_change_some_modules(changes, tmp_path):
    """Of three checkpoints that AutoGPTQ wrote. A rule may have vLLM's name for a module."""
    folder = quantized.changed_copy("gptq", tmp_path / "m", **changes)
    tensors = load_file(folder / "model.safetensors")
    expected = dict(opened(DATA / "gptq").tensors())
    for other, module, ours in [
        ("gptq-int8", "k_proj", "/key/"),
        ("gptq-int8", "up_proj", "/wi_1/"),
        ("gptq-act-order", "down_proj", "/wo/"),
    ]:
        theirs = load_file(DATA / other / "model.safetensors")
        tensors |= {name: each for name, each in theirs.items() if module in name}
        expected |= {path: each for path, each in opened(DATA / other).tensors() if ours in path}
    write(folder, tensors)
    source = opened(folder)
    np.testing.assert_equal(dict(source.tensors()), expected)
    assert_close(in_two_chunks(runner_for(folder)), load_model(folder, dtype="float32")(TOKENS))
    foreseen = expected_layouts(source.config, read_scheme(ModelFiles(folder).config()))
    assert {foreseen[path].code for path in foreseen if "/key/" in path} == {"int8"}
