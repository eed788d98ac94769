"""Granite, dense or with experts: Llama or Mixtral, with four multipliers."""

import dataclasses
import re

from maxtext_vllm.families import common
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family, M3Preset
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import LayerNames, MlpConfig, ModelConfig, MoeConfig

_TYPE = "granite"
_MOE_TYPE = "granitemoe"
_MOE_NAMES = layout_only.names(_MOE_TYPE, mlp="MoeBlock_0")
_PRESET = "granite-3.0-1b-a400m"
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
    return _read(fields, moe, _MOE_NAMES)


_IN_M3_LAYER = {
    "input_layernorm/weight": [f"{_MOE_NAMES.attention_norm}/scale"],
    "post_attention_layernorm/weight": [f"{_MOE_NAMES.mlp_norm}/scale"],
    "block_sparse_moe/router/weight": ["MoeBlock_0/gate/kernel"],
    "block_sparse_moe/experts/gate_up_proj": ["MoeBlock_0/wi_0", "MoeBlock_0/wi_1"],
    "block_sparse_moe/experts/down_proj": ["MoeBlock_0/wo"],
    **{
        f"self_attn/{name[0]}_proj/{leaf}": [f"self_attention/{name}/{leaf}"]
        for name in ("query", "key", "value", "out")
        for leaf in ("kernel", "bias")
    },
}
_M3 = M3Preset(
    paths={
        "embed_tokens/embedding": ("token_embedder/embedding",),
        "norm/weight": ("decoder/decoder_norm/scale",),
        "lm_head/kernel": ("decoder/logits_dense/kernel",),
        **{
            f"layers/{theirs}": tuple(f"decoder/layers/{path}" for path in ours)
            for theirs, ours in _IN_M3_LAYER.items()
        },
    },
    constants={
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "logits_scaling": 6.0,
        "residual_multiplier": 0.22,
    },
)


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
    maxtext=layout_only.model(
        _MOE_TYPE,
        name_pattern=f"{_MOE_TYPE}|{re.escape(_PRESET)}",
        hub_names={_PRESET: f"ibm-granite/{_PRESET}-instruct"},
        m3=_M3,
    ),
)
