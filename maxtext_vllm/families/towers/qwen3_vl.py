"""The tower of Qwen3-VL, and of Qwen 3.5, which has no deepstack. Both have multimodal RoPE."""

import dataclasses
import functools
import math
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import rope_fields
from maxtext_vllm.families.common.tensors import Form, Table
from maxtext_vllm.families.towers import common as towers
from maxtext_vllm.families.towers.common import TowerFamily, layer_norm, within
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.vision.architecture import MediaConfig, TowerConfig

_THIRDS = {"query": Form.QUERIES, "key": Form.KEYS, "value": Form.VALUES}
_LAYER: Table = {
    **layer_norm("attention_norm", "norm1"),
    **layer_norm("mlp_norm", "norm2"),
    **{f"attention/{part}/kernel": ("attn.qkv.weight", form) for part, form in _THIRDS.items()},
    **{f"attention/{part}/bias": ("attn.qkv.bias", form) for part, form in _THIRDS.items()},
    **tensors.linear("attention/out", "attn.proj", Form.MERGING),
    **tensors.linear("mlp/wi", "mlp.linear_fc1"),
    **tensors.linear("mlp/wo", "mlp.linear_fc2"),
}
_MERGER: Table = {
    **layer_norm("norm", "norm"),
    **tensors.linear("hidden_0", "linear_fc1"),
    **tensors.linear("projection", "linear_fc2"),
}


def _rope_axes(fields: Fields, text: ModelConfig, usual: list[int]) -> tuple[int, ...]:
    """The three axes take turns among the fastest pairs. Time has those that are left."""
    own = Fields(fields.mapping("text_config"), {"max_position_embeddings": text.max_positions})
    rope = rope_fields(own)
    sections = rope.get("mrope_section", usual)
    if not isinstance(sections, list) or [type(size) for size in sections] != [int] * 3:
        rope.refuse("mrope_section", "it must be a list of three whole numbers")
    attention = text.attentions[0]
    pairs = range(int(attention.head_dim * attention.rope.fraction) // 2)
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)


def _read(fields: Fields, vision: Fields, text: ModelConfig, *, stacks: bool) -> TowerConfig:
    vision.only("in_channels", 3)
    embed_dim = text.vocab.embed_dim
    if vision.count("out_hidden_size") != embed_dim:
        vision.refuse("out_hidden_size", f"it must be the decoder's hidden_size, {embed_dim}")
    depth = towers.depth(vision, "depth")
    deepstack = common.layer_numbers(vision, "deepstack_visual_indexes") if stacks else []
    if deepstack != [i for i in range(depth) if i in deepstack] or len(deepstack) > len(
        text.layers
    ):
        vision.refuse("deepstack_visual_indexes", "it must list some layers in ascending order")
    side = math.isqrt(vision.count("num_position_embeddings"))
    layer = towers.plain_layer(vision, common.mlp(vision), 1e-6, towers.axial_rope(vision, 1e4))
    size, merge = vision.count("patch_size"), vision.count("spatial_merge_size")
    axes = _rope_axes(fields, text, [24, 20, 20] if stacks else [11, 11, 10])
    return TowerConfig(
        "qwen3_vl",
        MediaConfig(embed_dim, len(deepstack), axes),
        layer,
        depth,
        patch_size=size,
        patch_shape=(vision.count("temporal_patch_size"), size, size, 3),
        side=side,
        merge=merge,
        output_norm=layer.norm,
        deepstack_layers=tuple(deepstack),
        projector_widths=(layer.embed_dim * merge**2,),
    )


def _maxtext_paths(stem: str) -> dict[str, str]:
    encoder, block = f"{stem}Encoder_0", f"{stem}Encoder_0/blocks_{{i}}"
    paths = {
        "entry/projection": f"{encoder}/patch_embed/proj",
        "entry/positions": f"{encoder}/pos_embed_interpolate/pos_embed",
        "layers_{i}/attention_norm": f"{block}/ln1",
        "layers_{i}/attention": f"{block}/attn/attn",
        "layers_{i}/mlp_norm": f"{block}/ln2",
        "layers_{i}/mlp/wi": f"{block}/mlp",
        "layers_{i}/mlp/wo": f"{block}/mlp_out",
    }
    mergers = {"projector": f"{stem}Projector_0/merger", "deepstack_{i}": f"{encoder}/merger_{{i}}"}
    for ours, theirs in mergers.items():
        parts = {"norm": "ln_q", "hidden_0": "mlp_0", "projection": "mlp_2"}
        paths |= {f"{ours}/{part}": f"{theirs}/{name}" for part, name in parts.items()}
    return paths


def _maxtext_settings(config: TowerConfig) -> dict[str, Any]:
    return {
        "temporal_patch_size_for_vit": config.patch_shape[0],
        "spatial_merge_size_for_vit": config.merge,
        "out_hidden_size_for_vit": config.media.embed_dim,
        "num_position_embeddings_for_vit": config.side**2,
        "deepstack_visual_indexes_for_vit": list(config.deepstack_layers),
        "use_mrope": True,
        "mrope_section": [config.media.rope_axes.count(axis) for axis in range(3)],
    }


QWEN3_VL = TowerFamily(
    model_type="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    vllm_module="qwen3_vl",
    defaults={
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    read=functools.partial(_read, stacks=True),
    tensors={
        **tensors.linear("entry/projection", "visual.patch_embed.proj", Form.PATCHES),
        "entry/positions": ("visual.pos_embed.weight", Form.SAME),
        **within("layers_{i}", "visual.blocks.{i}", _LAYER),
        **within("projector", "visual.merger", _MERGER),
        **within("deepstack_{i}", "visual.deepstack_merger_list.{i}", _MERGER),
    },
    maxtext_name="qwen3-vl-4b",
    maxtext=_maxtext_paths("Qwen3VLVision"),
    as_maxtext_runs_it=lambda config: dataclasses.replace(config, projector_activation="gelu_tanh"),
    maxtext_settings=_maxtext_settings,
    takes_video=True,
    largest_image=16_384,
)
QWEN3_VL_MOE = dataclasses.replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    architecture="Qwen3VLMoeForConditionalGeneration",
    vllm_module="qwen3_vl_moe",
    turns_experts=True,
    maxtext_name="qwen3-vl-30b-a3b",
)
QWEN3_5 = dataclasses.replace(
    QWEN3_VL,
    model_type="qwen3_5",
    architecture="Qwen3_5ForConditionalGeneration",
    vllm_module="qwen3_5",
    read=functools.partial(_read, stacks=False),
    maxtext_name=None,
    maxtext=_maxtext_paths("Qwen3_5MoeVision"),
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5, model_type="qwen3_5_moe", architecture="Qwen3_5MoeForConditionalGeneration"
)
