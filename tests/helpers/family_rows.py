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
}
