"""SigLIP, under SmolVLM's projector (`idefics3`) and under Gemma 3's."""

import dataclasses
import math
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form, Table
from maxtext_vllm.families.towers import common as towers
from maxtext_vllm.families.towers.common import TowerFamily, layer_norm, within
from maxtext_vllm.model.architecture import ModelConfig, Norm
from maxtext_vllm.model.vision.architecture import MediaConfig, TowerConfig, TowerKind

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_LAYER: Table = {
    **layer_norm("attention_norm", "layer_norm1"),
    **layer_norm("mlp_norm", "layer_norm2"),
    **towers.attention_tensors("out_proj"),
    **tensors.linear("mlp/wi", "mlp.fc1"),
    **tensors.linear("mlp/wo", "mlp.fc2"),
}


def _tensors(root: str) -> Table:
    return {
        **tensors.linear("entry/projection", f"{root}.embeddings.patch_embedding", Form.PATCHES),
        "entry/positions": (f"{root}.embeddings.position_embedding.weight", Form.SAME),
        **within("layers_{i}", f"{root}.encoder.layers.{{i}}", _LAYER),
        **layer_norm("projector/norm", f"{root}.post_layernorm"),
    }


def _read(kind: TowerKind, vision: Fields, media: MediaConfig, merge: int) -> TowerConfig:
    epsilon = vision.number("layer_norm_eps")
    layer = towers.plain_layer(vision, common.mlp(vision), epsilon, towers.NO_ROPE)
    size = vision.count("patch_size")
    return TowerConfig(
        kind,
        media,
        layer,
        towers.depth(vision),
        patch_size=size,
        patch_shape=(size, size, 3),
        side=towers.tile_side(vision, merge),
        merge=merge,
        output_norm=Norm(epsilon, offset=1.0) if kind == "gemma3" else layer.norm,
    )


def _read_idefics3(fields: Fields, vision: Fields, text: ModelConfig) -> TowerConfig:
    media = MediaConfig(text.vocab.embed_dim)
    return _read("idefics3", vision, media, fields.count("scale_factor", 2))


def _read_gemma3(fields: Fields, vision: Fields, text: ModelConfig) -> TowerConfig:
    merge = towers.tile_side(vision, 1) // math.isqrt(fields.count("mm_tokens_per_image", 256))
    return _read("gemma3", vision, MediaConfig(text.vocab.embed_dim, two_way=True), merge)


def _gemma3_settings(config: TowerConfig) -> dict[str, Any]:
    return {
        "image_size_for_vit": config.side * config.patch_size,
        "conv_stride_for_vit": config.patch_size,
    }


IDEFICS3 = TowerFamily(
    model_type="idefics3",
    architecture="Idefics3ForConditionalGeneration",
    vllm_module="idefics3",
    defaults={**_DEFAULTS, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    read=_read_idefics3,
    tensors={
        **_tensors("vision_model"),
        **tensors.linear("projector/projection", "connector.modality_projection.proj"),
    },
    decoder_prefix=("model.", "model.text_model."),
    in_maxtext=lambda config: False,
)

_ENCODER = "Gemma3VisionEncoderLayer_0"
_BLOCK = f"{_ENCODER}/Transformer/encoderblock_{{i}}"
_PROJECTOR = "multi_modal_projector"

GEMMA3 = TowerFamily(
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    vllm_module="gemma3_mm",
    defaults=_DEFAULTS,
    read=_read_gemma3,
    tensors={
        **_tensors("vision_tower.vision_model"),
        **tensors.norm("projector/pooled_norm", f"{_PROJECTOR}.mm_soft_emb_norm"),
        "projector/projection/kernel": (f"{_PROJECTOR}.mm_input_projection_weight", Form.SAME),
    },
    prefix="",
    renamed_tensors={"vision_tower.": "vision_tower.vision_model."},
    decoder_prefix=("", "language_model."),
    maxtext={
        "entry/projection": f"{_ENCODER}/embedding",
        "entry/positions": f"{_ENCODER}/pos_embedding",
        "layers_{i}/attention_norm": f"{_BLOCK}/LayerNorm_0",
        "layers_{i}/attention": f"{_BLOCK}/MultiHeadDotProductAttention_0",
        "layers_{i}/mlp_norm": f"{_BLOCK}/LayerNorm_1",
        "layers_{i}/mlp/wi": f"{_BLOCK}/MlpBlockViT_0/Dense_0",
        "layers_{i}/mlp/wo": f"{_BLOCK}/MlpBlockViT_0/Dense_1",
        "projector/norm": f"{_ENCODER}/Transformer/encoder_norm",
        "projector/pooled_norm": "VisionEmbedder_0/mm_soft_embedding_norm",
        "projector/projection/kernel": "VisionEmbedder_0/mm_input_projection/w",
    },
    as_maxtext_runs_it=lambda c: dataclasses.replace(c, output_norm=Norm(c.output_norm.epsilon)),
    maxtext_settings=_gemma3_settings,
    maxtext_leading_axis=("entry/positions",),
    unread_tensors=r"vision_tower\.vision_model\.head\..*",  # SigLIP's own pooling.
    in_maxtext=lambda config: config.side // config.merge == 16,
)
