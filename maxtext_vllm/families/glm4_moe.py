"""GLM 4.5 to 4.7: DeepSeek V3's experts, with grouped-query attention and partial RoPE."""

from maxtext_vllm.families import common, deepseek_v3
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import FRACTION, read_partial_rope, rope_fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes, layer_sizes
from maxtext_vllm.model.architecture import ModelConfig

_TYPE = "glm4_moe"
_V3 = deepseek_v3.FAMILY


def _read(fields: Fields) -> ModelConfig:
    attention = common.attention(
        fields,
        rope=read_partial_rope(rope_fields(fields), fields.number(FRACTION)),
        qkv_bias=fields.flag("attention_bias"),
        qk_norm=fields.flag("use_qk_norm"),
    )
    moe = deepseek_v3.sigmoid_experts(fields)
    return deepseek_v3.dense_then_experts(fields, attention, moe, layout_only.names(_TYPE))


def _sizes(shapes: LayerShapes) -> Sizes:
    return layer_sizes(shapes, expert_width="moe_intermediate_size")


FAMILY = Family(
    model_type=_TYPE,
    architecture="Glm4MoeForCausalLM",
    defaults={
        **common.default_sizes(vocab=151_552, hidden=4096, mlp=10_944, layers=46, heads=96),
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131_072,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
        FRACTION: 0.5,
    },
    read=_read,
    own_fields=(FRACTION,),
    tensors={**_V3.tensors, **tensors.QK_NORMS},
    unread_tensors=_V3.unread_tensors,
    maxtext=layout_only.model(_TYPE, router_bias=_V3.maxtext.router_bias, sizes=_sizes),
)
