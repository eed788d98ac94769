"""Granite, dense or with experts: Llama or Mixtral, with four multipliers."""

import dataclasses

from maxtext_vllm.families import common
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import LayerNames, MlpConfig, ModelConfig, MoeConfig

_TYPE = "granite"
_MOE_TYPE = "granitemoe"
_DEFAULTS = {
    **common.default_sizes(vocab=32_000, hidden=4096, mlp=11_008, layers=32, heads=32),
    "max_position_embeddings": 2048,
}


def _read(fields: Fields, mlp: MlpConfig | MoeConfig, names: LayerNames) -> ModelConfig:
    query_scale = fields.number("attention_multiplier", 1)
    attention = common.attention(fields, query_scale=query_scale, **common.biases(fields))
    branch_scale = fields.number("residual_multiplier", 1)
    layer = common.layer(fields, attention, mlp, names=names, branch_scale=branch_scale)
    embedding_scale = fields.number("embedding_multiplier", 1)
    return common.model(
        fields,
        [layer] * common.depth(fields),
        embedding_scale=embedding_scale,
        prompt_embeds_scale=embedding_scale,
        logits_scale=1 / fields.number("logits_scaling", 1),
    )


def _read_dense(fields: Fields) -> ModelConfig:
    mlp = dataclasses.replace(common.mlp(fields), bias=fields.flag("mlp_bias"))
    return _read(fields, mlp, layout_only.names(_TYPE))


def _read_moe(fields: Fields) -> ModelConfig:
    moe = common.moe(fields, common.mlp(fields), "num_local_experts")
    return _read(fields, moe, layout_only.names(_MOE_TYPE, mlp="MoeBlock_0"))


FAMILY = Family(
    model_type=_TYPE,
    architecture="GraniteForCausalLM",
    defaults=_DEFAULTS,
    read=_read_dense,
    tensors=tensors.DECODER_LAYER,
    maxtext=layout_only.model(_TYPE),
)

MOE_FAMILY = Family(
    model_type=_MOE_TYPE,
    architecture="GraniteMoeForCausalLM",
    defaults={**_DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2},
    read=_read_moe,
    tensors={
        **tensors.DECODER_LAYER,
        **tensors.linear("{mlp}/gate", "block_sparse_moe.router.layer"),
        "{mlp}/wi_0": ("block_sparse_moe.input_linear.weight", Form.EXPERTS),
        "{mlp}/wi_1": ("block_sparse_moe.input_linear.weight", Form.EXPERTS),
        "{mlp}/wo": ("block_sparse_moe.output_linear.weight", Form.EXPERTS),
    },
    stacked_experts="outputs first",
    renamed_tensors={
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
        ".router.weight": ".router.layer.weight",
    },
    maxtext=layout_only.model(_MOE_TYPE),
)
