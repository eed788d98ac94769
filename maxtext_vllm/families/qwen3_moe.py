"""Qwen 3 with experts, in every layer or in some."""

from maxtext_vllm.families import common, qwen2, qwen3
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes, layer_sizes
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import LayerNames, ModelConfig


def _read(fields: Fields) -> ModelConfig:
    window = qwen2.sliding_window(fields)
    attention = common.attention(fields, window=window, qk_norm=True, **common.biases(fields))
    moe = common.moe(
        fields,
        common.mlp(fields, "moe_intermediate_size"),
        "num_experts",
        "num_local_experts",
        normalize=fields.flag("norm_topk_prob"),
    )
    sparse_step = fields.count("decoder_sparse_step", 1)
    dense_layers = common.layer_numbers(fields, "mlp_only_layers")
    layers = []
    for index in range(common.depth(fields)):
        if index in dense_layers or (index + 1) % sparse_step:
            layers.append(common.layer(fields, attention, common.mlp(fields)))
        else:
            layers.append(common.layer(fields, attention, moe, names=LayerNames(mlp="moe_block")))
    return common.model(fields, layers)


def _sizes(shapes: LayerShapes) -> Sizes:
    return layer_sizes(shapes, expert_width="moe_intermediate_size")


_VL = Wrapper(
    "qwen3_vl_moe",
    {
        **qwen3.VL_DEFAULTS,
        **common.default_sizes(vocab=151_936, hidden=2048, mlp=5632, layers=24, heads=16),
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
    },
    {**qwen3.VL_FIXED, "norm_topk_prob": True},
    sectioned_rope=True,
)
_OMNI = Wrapper(
    "qwen3_omni_moe",
    {
        **common.default_sizes(vocab=3584, hidden=2048, mlp=18_944, layers=28, heads=28),
        "rope_theta": 1e6,
        "norm_topk_prob": True,
    },
    qwen3.VL_FIXED,
    within="thinker_config",
    sectioned_rope=True,
)

FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={
        **qwen2.DEFAULTS,
        **common.default_sizes(vocab=151_936, hidden=2048, mlp=6144, layers=24, heads=32),
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
    },
    read=_read,
    tensors={**tensors.DECODER_LAYER, **tensors.QK_NORMS, **tensors.experts("{mlp}", "mlp")},
    wrappers=(_VL, _OMNI),
    unread_tensors=lambda config, names: [qwen3.VL_TENSORS],
    maxtext=MaxTextModel(
        decoder_block="qwen3_moe",
        name_pattern=r"qwen3-(vl-|omni-)?[\d.]+b-a\d+b.*",
        multimodal_presets="qwen3-(vl|omni)",
        default_name="qwen3-30b-a3b",
        hub_names={
            "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B-Thinking-2507",
            "qwen3-30b-a3b-base": "Qwen/Qwen3-30B-A3B-Base",
            "qwen3-235b-a22b": "Qwen/Qwen3-235B-A22B-Thinking-2507",
            "qwen3-480b-a35b": "Qwen/Qwen3-Coder-480B-A35B-Instruct",
            "qwen3-vl-30b-a3b": "Qwen/Qwen3-VL-30B-A3B-Instruct",
            "qwen3-omni-30b-a3b": "Qwen/Qwen3-Omni-30B-A3B-Instruct",
        },
        requires_experts_in_every_layer=True,
        settings=lambda config: {"use_mrope": None},  # On text it changes nothing.
        marker="moe_block",
        sizes=_sizes,
        presets={
            ANY_NAME: {**qwen2.MAXTEXT_SETTINGS, "num_experts_per_tok": 8},
            "qwen3-(235b|vl-)": {"rope_max_timescale": 5e6},
            "qwen3-(30b-a3b$|480b)": {"rope_max_timescale": 1e7},
        },
        config_fields=lambda run: {"norm_topk_prob": True},
    ),
)
