"""Configs with the shapes of published models, and `maxtext-vllm compile` on them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

COMMAND = shutil.which("maxtext-vllm", path=Path(sys.executable).parent) or "maxtext-vllm"


def llama(hidden, mlp, layers, heads, vocab=128_256, kv_heads=8):
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131_072,
    }


_QWEN = {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 768}
_GEMMA = {"model_type": "gemma3_text", "sliding_window": 1024}
_OSS = {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}

SMALL = llama(1024, 2048, 2, 8, vocab=1024, kv_heads=2)
SMALL_EAGLE = SMALL | {
    "num_hidden_layers": 1,
    "draft_vocab_size": 512,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
}
SMALL_MOE = SMALL | _QWEN | {"num_experts": 8, "num_experts_per_tok": 2}
LLAMA_8B = llama(4096, 14_336, 32, 32)
LLAMA_70B = llama(8192, 28_672, 80, 64)
QWEN_30B = llama(2048, 6144, 48, 32, 151_936, 4) | _QWEN
QWEN_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
GEMMA_12B = llama(3840, 15_360, 48, 16, 262_208) | _GEMMA | {"head_dim": 256}
GEMMA_27B = llama(5376, 21_504, 62, 32, 262_208, 16) | _GEMMA | {"head_dim": 128}
GPT_OSS_20B = llama(2880, 2880, 24, 64, 201_088) | _OSS
DEEPSEEK_V3_8_LAYERS = llama(7168, 18_432, 8, 128, 129_280, 128) | _DEEPSEEK
DEEPSEEK_V3_FP8 = DEEPSEEK_V3_8_LAYERS | {"num_hidden_layers": 61}
DEEPSEEK_V3_FP8 |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
KIMI_K2_FP8 = DEEPSEEK_V3_FP8 | llama(7168, 18_432, 61, 64, 163_840, 64) | {"model_type": "kimi_k2"}
KIMI_K2_FP8 |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
DEEPSEEK_V32_FP8 = DEEPSEEK_V3_FP8 | {"model_type": "deepseek_v32"}
# For these, transformers' defaults are the published sizes.
GLM_52 = {"model_type": "glm_moe_dsa", "index_skip_topk_offset": 3, "index_topk_freq": 4}
GLM_53_FLASH = {"model_type": "glm5_next_text", "index_kpool": 4}
KIMI_LINEAR = {"model_type": "kimi_linear"}
DEEPSEEK_V4_284B = {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "expert_dtype": "fp4",
    "quantization_config": DEEPSEEK_V3_FP8["quantization_config"] | {"scale_fmt": "ue8m0"},
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536},
}
HY4 = llama(6144, 18_432, 78, 64, 120_832, 64) | {"model_type": "hy_v4", "index_n_heads": 32}
HY4 |= {"moe_intermediate_size": 2048, "q_lora_rank": 2048}
QWEN_38_FLASH = llama(2560, 640, 48, 24, 248_320, 2) | {
    "model_type": "qwen4_exp_text",
    "eos_token_id": 248_044,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 128,
    "indexer_n_heads": 4,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "output_gate_type": "sigmoid",
    "partial_rotary_factor": 0.25,
    "ple_layer_ids": [2],
    "shared_expert_intermediate_size": 640,
}
QWEN_35B = llama(2048, 512, 40, 16, 248_320, 2) | {
    "model_type": "qwen3_5_moe_text",
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GEMMA_31B = llama(5376, 21_504, 60, 32, 262_144, 16) | {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
_VIT = {"hidden_size": 1152, "intermediate_size": 4304}
QWEN_VL_30B = {
    "model_type": "qwen3_vl_moe",
    "text_config": QWEN_30B
    | {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
    "vision_config": _VIT | {"out_hidden_size": 2048},
}
GEMMA_31B_VISION = {
    "model_type": "gemma4",
    "text_config": GEMMA_31B | {"use_bidirectional_attention": "vision"},
    "vision_config": _VIT
    | {"num_hidden_layers": 27, "head_dim": 72, "standardize": True}
    | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16),
}


def compiled(folder, values, topology, *flags):
    (folder / "config.json").write_text(json.dumps(values))
    command = [COMMAND, "compile", folder, "--topology", topology, "--json", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)
