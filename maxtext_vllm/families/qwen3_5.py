"""Qwen 3.5's text model, dense or with experts: Qwen3-Next, with its projections stored apart."""

import dataclasses

from maxtext_vllm.families import common, qwen3_next
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import ModelConfig

_NEXT = qwen3_next.FAMILY
_TENSORS: tensors.Table = {
    **qwen3_next.TENSORS,
    "{attention}/in_proj_qkvz/kernel": (
        "linear_attn.in_proj_qkv.weight|linear_attn.in_proj_z.weight",
        Form.QKV_AND_Z,
    ),
    "{attention}/in_proj_ba/kernel": (
        "linear_attn.in_proj_b.weight|linear_attn.in_proj_a.weight",
        Form.B_AND_A,
    ),
}


def _read_dense(fields: Fields) -> ModelConfig:
    return qwen3_next.read_hybrid(fields, lambda index: common.mlp(fields))


def _read_moe(fields: Fields) -> ModelConfig:
    return qwen3_next.read_hybrid(fields, lambda index: qwen3_next.moe(fields, normalize=True))


FAMILY = dataclasses.replace(
    _NEXT,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    wrappers=(Wrapper("qwen3_5"),),
    defaults={
        **_NEXT.defaults,
        **common.default_sizes(vocab=248_320, hidden=4096, mlp=12_288, layers=32, heads=16),
        "num_key_value_heads": 4,
    },
    read=_read_dense,
    tensors=_TENSORS,
    maxtext=dataclasses.replace(
        _NEXT.maxtext,
        decoder_block="qwen3_5",
        name_pattern=r"qwen3\.5-[\d.]+b",
        default_name="qwen3.5-9b",
        hub_names={"qwen3.5-9b": "Qwen/Qwen3.5-9B"},
        normalizes_tied_logits=False,
        requires_experts_in_every_layer=False,
        marker="in_proj_qkvz",
    ),
)

MOE_FAMILY = dataclasses.replace(
    _NEXT,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    wrappers=(Wrapper("qwen3_5_moe"),),
    defaults={
        **_NEXT.defaults,
        "vocab_size": 248_320,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    read=_read_moe,
    tensors=_TENSORS,
    maxtext=dataclasses.replace(
        _NEXT.maxtext,
        decoder_block="qwen3_5",
        name_pattern=r"qwen3\.[58]-[\d.]+[bt]-a\d+b.*",
        default_name="qwen3.5-35b-a3b",
        hub_names={
            "qwen3.5-35b-a3b": "Qwen/Qwen3.5-35B-A3B",
            "qwen3.5-35b-a3b-fp8": "Qwen/Qwen3.5-35B-A3B-FP8",
            "qwen3.5-397b-a17b": "Qwen/Qwen3.5-397B-A17B",
            "qwen3.5-397b-a17b-fp8": "Qwen/Qwen3.5-397B-A17B-FP8",
        },
        presets={**_NEXT.maxtext.presets, r"qwen3\.5-35b": {"num_experts_per_tok": 8}},
    ),
)
