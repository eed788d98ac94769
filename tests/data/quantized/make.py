"""Writes each quantized fixture with its own library. README.md has the environments.

Beside the weights goes `expected.npy`: transformers' log-probabilities, in float32 arithmetic, on
the weights as that library decodes them.
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
TOKENS = np.load(HERE.parent / "checkpoints/llama3.1/expected.npz")["tokens"][:1]
SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
KEPT = "config.json", "hf_quant_config.json", "model.safetensors", "expected.npy"
LLAMA4 = {"model_type": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def random_model(dtype, model_type="llama", **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        sizes = 0.5 + torch.rand(tensor.shape[-1])  # So that groups have unlike scales.
        spread = sizes / tensor.shape[-1] ** 0.5
        tensor.copy_(1 + 0.3 * noise if "norm" in name else (noise + 0.2) * spread)
    folder = tempfile.mkdtemp()
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def samples():
    return torch.randint(0, 256, (8, 64), generator=torch.Generator().manual_seed(1))


def finish(folder, model, decoded):
    """`decoded` has a matrix for each quantized module of `model`, which is otherwise as saved."""
    model = model.float()
    for name, matrix in decoded.items():
        model.get_submodule(name).weight.copy_(matrix)
    logits = model(torch.tensor(TOKENS).long()).logits
    np.save(folder / "expected.npy", logits.log_softmax(-1).numpy())
    (weights,) = folder.glob("*.safetensors")
    weights.rename(folder / "model.safetensors")
    for path in folder.iterdir():
        if path.name not in KEPT:
            path.unlink()


def with_llm_compressor(folder, groups, calibrated=False, **fields):
    import datasets
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    source = random_model(torch.bfloat16, **fields)
    model = load(source)
    schemes = {f"group_{i}": QuantizationScheme(**each) for i, each in enumerate(groups)}
    recipe = QuantizationModifier(config_groups=schemes, ignore=["lm_head", r"re:.*mlp\.gate$"])
    data = {}
    if calibrated:
        rows = {"input_ids": samples().tolist(), "attention_mask": [[1] * 64] * 8}
        data = {"dataset": datasets.Dataset.from_dict(rows), "num_calibration_samples": 8}
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.pad_token = tokenizer.eos_token
    oneshot(model=model, recipe=recipe, processor=tokenizer, **data)
    model.save_pretrained(folder, save_compressed=True)
    if "num_experts" in fields:  # transformers cannot load these itself.
        finish(folder, decoded_from_file(folder, source, schemes["group_0"].weights), {})
        return
    decompressed = transformers.CompressedTensorsConfig(run_compressed=False)
    model = load(folder, quantization_config=decompressed)
    plain = load(source, dtype=torch.float32)
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    finish(folder, plain, {})


def decoded_from_file(folder, source, arguments):
    from compressed_tensors.quantization import dequantize
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if f"{name}_scale" in tensors]:
        scales = tensors.pop(f"{name}_scale").float()
        tensors[name] = dequantize(tensors[name], scales, args=arguments)
    save_file(tensors, f"{source}/model.safetensors", {"format": "pt"})
    return load(source, dtype=torch.float32)


def with_autoawq(folder):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    awq = AutoAWQForCausalLM.from_pretrained(random_model(torch.float16), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    awq.quantize(None, settings, calib_data=samples().tolist(), max_calib_seq_len=64)
    awq.save_quantized(str(folder))
    decoded = {
        name: dequantize_gemm(m.qweight, m.qzeros, m.scales.float(), 4, 64).T
        for name, m in awq.model.named_modules()
        if isinstance(m, WQLinear_GEMM)
    }
    plain = load(random_model(torch.float16))
    plain.load_state_dict(awq.model.state_dict(), strict=False)  # AWQ rescales the norms.
    finish(folder, plain, decoded)


def with_autogptq(folder, **settings):
    from auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig

    source = random_model(torch.float16)
    with (
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("torch.cuda.empty_cache"),
    ):
        gptq = AutoGPTQForCausalLM.from_pretrained(source, BaseQuantizeConfig(**settings))
    examples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in samples()]
    with mock.patch("auto_gptq.modeling._base.CUDA_0", "cpu"), mock.patch("torch.cuda.synchronize"):
        gptq.quantize(examples)
    gptq.save_quantized(str(folder))
    decoded = {
        name: m.float()(torch.eye(m.infeatures)).T
        for name, m in gptq.model.named_modules()
        if hasattr(m, "qweight")
    }
    finish(folder, load(source), decoded)


def with_modelopt(folder, presets, **fields):
    """`presets` has the name of one of ModelOpt's configs for each pattern of modules."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
    source = random_model(torch.bfloat16, **sizes | fields, tie_word_embeddings=True)
    rules = [{"quantizer_name": "*", "enable": False}]
    for modules, preset in presets.items():
        for rule in copy.deepcopy(getattr(mtq, preset)["quant_cfg"]):
            if rule["quantizer_name"] == "*weight_quantizer":
                if preset.startswith("FP8_2D"):
                    rule["cfg"]["block_sizes"] = {-1: 16, -2: 16}
                rules.append(rule | {"quantizer_name": f"{modules}weight_quantizer"})
            elif rule["quantizer_name"] == "*input_quantizer" and "cfg" in rule:
                rules.append(rule | {"quantizer_name": f"{modules}input_quantizer"})
    model = load(source)
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(samples()))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    plain = load(source, dtype=torch.float32)
    for name, weight in plain.named_parameters():
        stem = name if name.endswith(".weight") else f"{name}_weight"
        if (scale := tensors.get(f"{stem}_scale")) is None:
            continue
        codes = tensors[name]
        target = weight
        if weight.ndim == 3:
            codes, target = codes.mT.contiguous(), weight.mT
            scale = scale.mT.contiguous() if scale.ndim == 3 else scale
        if codes.dtype == torch.uint8:
            scales = {"scale": scale, "double_scale": tensors[f"{stem}_scale_2"]}
            packed = NVFP4QTensor(target.shape, torch.float32, codes)
            decoded = packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales)
        elif scale.ndim == 4:
            decoded = (codes.float().reshape(len(scale), 16, -1, 16) * scale).reshape(codes.shape)
        else:
            decoded = codes.float() * scale[..., None]
        assert (decoded - target).norm() < 0.15 * target.norm(), name
        target.copy_(decoded)
    finish(folder, plain, {})


def weights(targets=("Linear",), inputs=None, **arguments):
    return {"targets": list(targets), "weights": arguments, "input_activations": inputs}


FP8 = {"num_bits": 8, "type": "float"}
RECIPES = {
    "fp8-tensor": lambda to: with_llm_compressor(
        to, [weights(**FP8, strategy="tensor", inputs=FP8 | {"strategy": "tensor"})], True
    ),
    "fp8-block-moe": lambda to: with_llm_compressor(
        to,
        [weights(**FP8, strategy="block", block_structure=[64, 64])],
        model_type="qwen3_moe",
        **EXPERTS,
    ),
    "int4": lambda to: with_llm_compressor(
        to, [weights(num_bits=4, strategy="group", group_size=32)], tie_word_embeddings=True
    ),
    "mixed": lambda to: with_llm_compressor(
        to,
        [
            weights(
                ["re:.*(q|o)_proj"], num_bits=4, strategy="group", group_size=64, symmetric=False
            ),
            weights(
                ["re:.*(gate|up)_proj"],
                num_bits=8,
                strategy="channel",
                inputs={"num_bits": 8, "strategy": "token", "dynamic": True},
            ),
            weights(["re:.*down_proj"], num_bits=8, strategy="group", group_size=64),
            weights(["re:.*k_proj"], **FP8, strategy="channel"),
        ],
    ),
    "awq": with_autoawq,
    "gptq": lambda to: with_autogptq(to, bits=4, group_size=64, desc_act=False),
    "gptq-act-order": lambda to: with_autogptq(to, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-int8": lambda to: with_autogptq(to, bits=8, group_size=-1, desc_act=False, sym=False),
    "modelopt/mixed": lambda to: with_modelopt(
        to,
        {
            "*[qk]_proj.": "FP8_DEFAULT_CFG",
            "*v_proj.": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "*o_proj.": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
            "*mlp.*_proj.": "NVFP4_DEFAULT_CFG",
        },
    ),
    "modelopt/nvfp4-llama4": lambda to: with_modelopt(
        to, {"*_proj?": "NVFP4_DEFAULT_CFG"}, **LLAMA4
    ),
    "modelopt/fp8-llama4": lambda to: with_modelopt(to, {"*_proj?": "FP8_DEFAULT_CFG"}, **LLAMA4),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for recipe in sys.argv[1:]:
        shutil.rmtree(HERE / recipe, ignore_errors=True)
        RECIPES[recipe](HERE / recipe)
