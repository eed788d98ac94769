"""Gemma 4's tower: the decoder's own kind of layer, on an image of any shape."""

import dataclasses
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form, Table
from maxtext_vllm.families.towers import common as towers
from maxtext_vllm.families.towers.common import TowerFamily, within
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.vision.architecture import MediaConfig, TowerConfig

_NAMES = dataclasses.replace(
    towers.NAMES, attention_output_norm="attention_output_norm", mlp_output_norm="mlp_output_norm"
)
_PROJECTIONS = {
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/out": "self_attn.o_proj",
    "mlp/wi_0": "mlp.gate_proj",
    "mlp/wi_1": "mlp.up_proj",
    "mlp/wo": "mlp.down_proj",
}


def _layer_tensors() -> Table:
    table = {
        **tensors.norm("attention_norm", "input_layernorm"),
        **tensors.norm("attention_output_norm", "post_attention_layernorm"),
        **tensors.norm("mlp_norm", "pre_feedforward_layernorm"),
        **tensors.norm("mlp_output_norm", "post_feedforward_layernorm"),
        **tensors.norm("attention/query_norm", "self_attn.q_norm"),
        **tensors.norm("attention/key_norm", "self_attn.k_norm"),
    }
    for ours, theirs in _PROJECTIONS.items():
        form = Form.MERGING if ours == "attention/out" else Form.LINEAR
        table |= tensors.linear(ours, f"{theirs}.linear", form)
        for bound in "input_min", "input_max", "output_min", "output_max":
            table[f"{ours}/{bound}"] = f"{theirs}.{bound}", Form.SCALAR
    return table


def _read(fields: Fields, vision: Fields, text: ModelConfig) -> TowerConfig:
    attention = common.attention(
        vision,
        rope=towers.axial_rope(vision, 100, axes_apart=True),
        query_scale=1.0,
        qk_norm=True,
        unit_values=True,
        two_way=True,
    )
    if attention.head_dim % 4:
        vision.refuse("head_dim", "RoPE's two axes need a multiple of 4")
    mlp = common.mlp(vision, activation="hidden_activation")
    clipped = vision.flag("use_clipped_linears")
    layer = common.layer(vision, attention, mlp, names=_NAMES, clipped=clipped)
    media = MediaConfig(
        text.vocab.embed_dim,
        two_way=any(each.two_way for each in text.attentions),
        filler=Fields(fields.mapping("text_config")).count("pad_token_id", 0, least=0),
    )
    size = vision.count("patch_size")
    return TowerConfig(
        "gemma4",
        media,
        layer,
        towers.depth(vision),
        patch_size=size,
        patch_shape=(size * size * 3,),
        side=vision.count("position_embedding_size"),
        merge=vision.count("pooling_kernel_size"),
        output_norm=layer.norm,
        standardize=vision.flag("standardize"),
    )


def _maxtext_settings(config: TowerConfig) -> dict[str, Any]:
    return {
        "num_position_embeddings_for_vit": config.side,
        "rope_theta_for_vit": int(config.attention.rope.theta),
    }


_ENCODER = "Gemma4VisionEncoderLayer_0"
_BLOCK = f"{_ENCODER}/layer_{{i}}"
_ENTRY = "vision_tower.patch_embedder"

GEMMA4 = TowerFamily(
    model_type="gemma4",
    architecture="Gemma4ForConditionalGeneration",
    vllm_module="gemma4_mm",
    defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10_240,
    },
    read=_read,
    tensors={
        **tensors.linear("entry/projection", f"{_ENTRY}.input_proj"),
        "entry/positions": (f"{_ENTRY}.position_embedding_table", Form.SWAPPED),
        **within("layers_{i}", "vision_tower.encoder.layers.{i}", _layer_tensors()),
        "projector/std_bias": ("vision_tower.std_bias", Form.FLAT),
        "projector/std_scale": ("vision_tower.std_scale", Form.FLAT),
        **tensors.linear("projector/projection", "embed_vision.embedding_projection"),
    },
    maxtext={
        "entry/projection": f"{_ENCODER}/vision_entry/input_projection",
        "entry/positions": f"{_ENCODER}/vision_entry/pos_emb_param",
        "layers_{i}/attention_norm": f"{_BLOCK}/pre_attention_norm",
        "layers_{i}/attention_output_norm": f"{_BLOCK}/post_attention_norm",
        "layers_{i}/mlp_norm": f"{_BLOCK}/pre_ffw_norm",
        "layers_{i}/mlp_output_norm": f"{_BLOCK}/post_ffw_norm",
        "layers_{i}": _BLOCK,
        "projector/projection": "Gemma4VisionProjector_0/projection",
        "projector": _ENCODER,
    },
    maxtext_settings=_maxtext_settings,
    largest_image=280,
    in_maxtext=lambda config: config.standardize and not config.layer.clipped,
)
