"""MiniMax M2: Mixtral with sigmoid routing, partial RoPE, and one norm over all of the heads."""

from maxtext_vllm.families import common, mixtral
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import FRACTION, read_partial_rope, rope_fields
from maxtext_vllm.model.architecture import ModelConfig

_TYPE = "minimax_m2"
_NAMES = layout_only.names(_TYPE, mlp="MoeBlock_0")
# The published config.json has these, and transformers passes over them.
_FIXED = {
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "sliding_window": None,
    "use_qk_norm": True,
    "use_routing_bias": True,
}


def _read(fields: Fields) -> ModelConfig:
    for name, value in _FIXED.items():
        fields.only(name, value)
    kinds = fields.get("attn_type_list", [])
    if not isinstance(kinds, list) or any(kind != 1 for kind in kinds):
        fields.refuse("attn_type_list", "only full attention, 1, is implemented")
    head_dim = fields.count("head_dim")
    fraction = fields.number(FRACTION, fields.count("rotary_dim", head_dim) / head_dim)
    rope = read_partial_rope(rope_fields(fields), fraction)
    attention = common.attention(fields, rope=rope, qk_norm=True, norm_spans_heads=True)
    spellings = "num_experts", "num_local_experts"
    moe = common.moe(fields, common.mlp(fields), *spellings, scoring="sigmoid")
    layer = common.layer(fields, attention, moe, names=_NAMES)
    return common.model(fields, [layer] * common.depth(fields))


FAMILY = Family(
    model_type=_TYPE,
    architecture="MiniMaxM2ForCausalLM",
    defaults={
        **common.default_sizes(vocab=200_064, hidden=3072, mlp=1536, layers=62, heads=48),
        "head_dim": 128,
        "max_position_embeddings": 196_608,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "num_local_experts": 256,
        "rope_theta": 5e6,
    },
    read=_read,
    own_fields=(FRACTION,),
    tensors={
        **mixtral.FAMILY.tensors,
        **tensors.QK_NORMS,
        "{mlp}/gate/bias": ("block_sparse_moe.e_score_correction_bias", tensors.Form.FLAT),
    },
    renamed_tensors=mixtral.FAMILY.renamed_tensors,
    maxtext=layout_only.model(_TYPE, router_bias=(f"{_NAMES.mlp}/gate/bias",)),
)
