"""MaxText's keys that are not settings of ours, sorted by what they could do to a result."""

import functools
import importlib.resources
from typing import Any, Literal

# Only some families have these. For others, a value but MaxText's default contradicts config.json.
FAMILY_DEFAULTS: dict[str, Any] = {
    "attention_output_dim": -1,
    "chunk_attn_window_size": 0,
    "local_rope_proportion": 1.0,
    "mhc_expansion_rate": 1,
    "mscale": 1.0,
    "nope_layer_interval": -1,
    "partial_rotary_factor": 1.0,
    "share_kv_projections": False,
    "temperature_tuning": False,
    "use_indexer": False,
    "use_mrope": False,
}

# These describe the model. config.json does too, so they are checked against it; the last few
# settle what it cannot say about a checkpoint.
ARCHITECTURE: dict[str, Any] = {
    **{key: type(value) for key, value in FAMILY_DEFAULTS.items()},
    **dict.fromkeys(
        """
        base_emb_dim base_mlp_dim base_moe_mlp_dim base_num_decoder_layers base_num_kv_heads
        base_num_query_heads first_num_dense_layers head_dim kv_lora_rank n_routing_groups
        num_experts num_experts_per_tok original_max_position_embeddings q_lora_rank
        qk_nope_head_dim qk_rope_head_dim shared_experts sliding_window_size topk_routing_group
        v_head_dim vocab_size max_position_embeddings gdn_conv_kernel_dim gdn_key_head_dim
        gdn_num_key_heads gdn_num_value_heads gdn_value_head_dim global_head_dim global_num_kv_heads
        hidden_size_per_layer_input interleave_moe_layer_step num_kv_shared_layers
        vocab_size_per_layer_input
        first_num_hash_layers hc_count index_select_block_size index_select_budget indexer_head_dim
        indexer_n_heads indexer_topk o_groups o_lora_rank ple_eos_token_id ple_layer_id
        sinkhorn_iterations
        """.split(),
        int,
    ),
    **dict.fromkeys(
        """
        attn_logits_soft_cap beta_fast beta_slow final_logits_soft_cap local_rope_max_timescale
        mlp_activations_limit normalization_layer_epsilon rope_factor rope_linear_scaling_factor
        rope_max_timescale routed_scaling_factor global_rope_max_timescale global_rope_proportion
        compressed_rope_max_timescale
        """.split(),
        float,
    ),
    **dict.fromkeys(
        """
        attention_bias attention_sink logits_via_embedding mlp_bias rope_attention_scaling
        rope_interleave rope_truncate use_post_attn_norm use_post_ffw_norm use_double_wide_mlp
        use_qk_norm use_qk_norm_in_gdn v_norm_with_scale
        indexer_rope_interleave use_index_share
        """.split(),
        bool,
    ),
    **dict.fromkeys(("attention_type", "decoder_block", "routed_score_func"), str),
    **dict.fromkeys(("gdn_output_gate_activation", "index_share_pattern"), str),
    "compress_ratios": list[int],
    "mlp_activations": list[str],
    "fused_qkv_shards": int,  # Ours: MaxText goes by the mesh that it runs on.
    "normalize_embedding_logits": bool,
    "param_scan_axis": int,
    "rope_type": str,
    "rope_use_scale": bool,
    "use_m3_model": bool | Literal["auto"],
}

# These would change a result, and only MaxText's default is implemented.
FIXED: dict[str, Any] = {
    **dict.fromkeys(
        """
        checkpoint_is_quantized fp8_moe load_from_prefill_dir moba
        rope_pairwise tokenizer_trust_remote_code use_audio enable_mhc_lite
        use_random_routing use_untrainable_positional_embedding
        """.split(),
        False,
    ),
    **dict.fromkeys(
        """
        audio_path autoregressive_decode_assert chat_template chat_template_path
        image_path load_full_state_path lora_input_adapters_path video_path engram_layers
        """.split(),
        None,
    ),
    **dict.fromkeys(
        """
        global_parameter_scale rope_min_timescale
        ici_context_parallelism ici_sequence_parallelism ici_tensor_sequence_parallelism
        """.split(),
        1,
    ),
    **dict.fromkeys(
        "capacity_factor trainable_position_size".split(),
        -1,
    ),
    "qk_norm_with_scale": True,
}

# MaxText's defaults for the keys that its inference programs read, and that nothing here does.
READ_BY_PROGRAMS: dict[str, Any] = {
    "base_output_directory": "",
    "inference_benchmark_test": False,
    "profiler_steps": 5,
    "run_name": "",
    "scan_layers": True,
    "shardy": True,
}

# MaxText nests these keys, and also takes most of them at the top.
SECTIONS = ("cluster", "dataset", "evaluation", "lora", "reward", "rl", "special_tokens", "vllm")


@functools.cache
def inert() -> frozenset[str]:
    """Returns the keys that cannot matter here.

    They are for training, data, logging, MaxText's kernels and other families.
    """
    text = importlib.resources.files(__package__).joinpath("inert_keys.txt").read_text()
    return frozenset(text.split())
