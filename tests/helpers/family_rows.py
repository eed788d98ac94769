"""The fields of config.json that a tiny model of each family needs."""

LATENT = {
    "n_routed_experts": 16,
    "moe_intermediate_size": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
DELTA_NET = {
    "num_hidden_layers": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    # With less, the norm of a head whose output is near 0 magnifies float32's noise to 2e-4.
    "rms_norm_eps": 0.01,
}
SHARED_EXPERT = {
    "num_experts": 16,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.6,
}
# With few heads, many keys would score exactly 0, and torch breaks such ties in no fixed order.
INDEXER = {"index_head_dim": 12, "index_n_heads": 24, "index_topk": 8}
SPARSE_LATENT = LATENT | INDEXER | {"num_key_value_heads": 4, "q_lora_rank": 16}
KIMI_DELTA = {"linear_head_dim": 8, "linear_num_heads": 4, "pad_token_id": 0, "rms_norm_eps": 0.01}
# One row for each family: the fields that its config.json needs, beside the common sizes.
ROWS = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 8},
    "mixtral": {"num_local_experts": 16},
    "gemma2": {},
    "gemma3_text": {},
    "gpt_oss": {"num_local_experts": 16},
    "deepseek_v2": LATENT
    | {"num_experts_per_tok": 2, "first_k_dense_replace": 1, "norm_topk_prob": False},
    "deepseek_v3": LATENT,
    "olmo3": {},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 16},
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "gemma4_text": {"global_head_dim": 16, "hidden_size_per_layer_input": 0},
    "smollm3": {"pad_token_id": 0},
    "granite": MULTIPLIERS,
    "granitemoe": MULTIPLIERS,
    "phi3": {"pad_token_id": 0},
    "ministral3": {},
    "glm4_moe": {"n_routed_experts": 16, "moe_intermediate_size": 8},
    "minimax_m2": {"num_local_experts": 16},
    "deepseek_v32": SPARSE_LATENT,
    "glm_moe_dsa": SPARSE_LATENT | {"index_topk_freq": 3},
    "hy_v4": SPARSE_LATENT | {"pad_token_id": 0, "swiglu_limit": 1.5},
    "deepseek_v4": INDEXER
    | {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
        "head_dim": 16,
        "index_topk": 3,
        "intermediate_size": 8,
        "moe_intermediate_size": 8,
        "n_routed_experts": 16,
        "num_key_value_heads": 1,
        "o_groups": 4,
        "o_lora_rank": 6,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "sliding_window": 7,
        "swiglu_limit": 1.5,
    },
    "kimi_linear": KIMI_DELTA
    | {name.replace("n_routed", "num"): size for name, size in LATENT.items()}
    | {"num_key_value_heads": 4},
    "glm5_next_text": SPARSE_LATENT
    | KIMI_DELTA
    | {"index_kpool": 4, "qk_rope_head_dim": 0, "swiglu_limit": 1.5},
    "qwen4_exp_text": DELTA_NET
    | SHARED_EXPERT
    | {
        "eos_token_id": 2,
        "hc_lowrank": 6,
        "heads_per_ngram": 2,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 12,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 24,
        "ngram_vocab_size_base": 100,
        "output_gate_type": "sigmoid",
        "partial_rotary_factor": 0.25,
        "ple_layer_ids": [2],
        "split_ngram_parts": 4,
    },
}
