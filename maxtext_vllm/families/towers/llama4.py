"""Llama 4's tower, which has a class token, and RoPE beside its learned positions."""

from typing import Any

from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form, Table
from maxtext_vllm.families.towers import common as towers
from maxtext_vllm.families.towers.common import TowerFamily, layer_norm, within
from maxtext_vllm.model.architecture import MlpConfig, ModelConfig
from maxtext_vllm.model.vision.architecture import MediaConfig, TowerConfig

_LAYER: Table = {
    **layer_norm("attention_norm", "input_layernorm"),
    **layer_norm("mlp_norm", "post_attention_layernorm"),
    **towers.attention_tensors("o_proj"),
    **tensors.linear("mlp/wi", "mlp.fc1"),
    **tensors.linear("mlp/wo", "mlp.fc2"),
}


def _read(fields: Fields, vision: Fields, text: ModelConfig) -> TowerConfig:
    """transformers reads neither `hidden_act` nor `norm_eps`."""
    rope = towers.axial_rope(vision, 1e4, interleaved=True)
    mlp = MlpConfig(vision.count("intermediate_size"), "gelu")
    layer = towers.plain_layer(vision, mlp, 1e-5, rope)
    size, merge = vision.count("patch_size"), round(1 / vision.number("pixel_shuffle_ratio"))
    return TowerConfig(
        "llama4",
        MediaConfig(text.vocab.embed_dim),
        layer,
        towers.depth(vision),
        patch_size=size,
        patch_shape=(3 * size * size,),
        side=towers.tile_side(vision, merge),
        merge=merge,
        output_norm=layer.norm,
        projector_widths=(
            vision.count("projector_input_dim"),
            vision.count("projector_output_dim"),
        ),
    )


def _maxtext_settings(config: TowerConfig) -> dict[str, Any]:
    inner, outer = config.projector_widths
    return {
        **dict.fromkeys(
            ("image_size_for_vit", "tile_size_for_vit"), config.side * config.patch_size
        ),
        "pixel_shuffle_ratio_for_vit": 1 / config.merge,
        "projector_input_dim_for_vit": inner,
        "projector_output_dim_for_vit": outer,
        "vision_output_dim_for_vit": outer,
        "rope_theta_for_vit": int(config.attention.rope.theta),
    }


_MODEL = "Llama4VisionModel_0"
_BLOCK = f"{_MODEL}/Llama4VisionEncoder_0/layers_{{i}}"
_SHUFFLE = f"{_MODEL}/Llama4VisionPixelShuffleMLP_0/pixel_shuffle_mlp/vit_pixel_shuffle_mlp"

LLAMA4 = TowerFamily(
    model_type="llama4",
    architecture="Llama4ForConditionalGeneration",
    vllm_module="mllama4",
    defaults={
        "hidden_size": 768,
        "num_hidden_layers": 34,
        "num_attention_heads": 16,
        "intermediate_size": 5632,
        "image_size": 448,
        "patch_size": 14,
        "pixel_shuffle_ratio": 0.5,
        "projector_input_dim": 4096,
        "projector_output_dim": 4096,
    },
    read=_read,
    tensors={
        **tensors.linear("entry/projection", "vision_model.patch_embedding.linear"),
        "entry/positions": ("vision_model.positional_embedding_vlm", Form.SAME),
        "entry/class_embedding": ("vision_model.class_embedding", Form.FLAT),
        **layer_norm("entry/norm", "vision_model.layernorm_pre"),
        **within("layers_{i}", "vision_model.model.layers.{i}", _LAYER),
        **layer_norm("projector/norm", "vision_model.layernorm_post"),
        **tensors.linear("projector/hidden_0", "vision_model.vision_adapter.mlp.fc1"),
        **tensors.linear("projector/hidden_1", "vision_model.vision_adapter.mlp.fc2"),
        **tensors.linear("projector/projection", "multi_modal_projector.linear_1"),
    },
    prefix="",
    decoder_prefix=("", "language_model."),
    maxtext={
        "entry/projection": f"{_MODEL}/Llama4UnfoldConvolution_0/vit_unfold_linear",
        "entry/positions": f"{_MODEL}/positional_embedding_vlm",
        "entry/class_embedding": f"{_MODEL}/class_embedding",
        "entry/norm": f"{_MODEL}/layernorm_pre",
        "layers_{i}/attention_norm": f"{_BLOCK}/input_layer_norm",
        "layers_{i}/attention": f"{_BLOCK}/self_attention_vision",
        "layers_{i}/mlp_norm": f"{_BLOCK}/post_attention_layer_norm",
        "layers_{i}/mlp/wi": f"{_BLOCK}/Llama4VisionMLP_0/vit_encoder_layer_mlp_fc1",
        "layers_{i}/mlp/wo": f"{_BLOCK}/Llama4VisionMLP_0/vit_encoder_layer_mlp_fc2",
        "projector/norm": f"{_MODEL}/layernorm_post",
        "projector/hidden_0": f"{_SHUFFLE}_fc1",
        "projector/hidden_1": f"{_SHUFFLE}_fc2",
        "projector/projection": "Llama4MultiModalProjector_0/vit_multi_modal_projector",
    },
    maxtext_settings=_maxtext_settings,
)
