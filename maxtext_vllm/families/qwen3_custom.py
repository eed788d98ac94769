"""MaxText's `qwen3-custom`: attention feeds the experts directly, at a narrower width.

transformers does not have it.
"""

from typing import Any

from maxtext_vllm.families import common, qwen2, qwen3_moe
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, OWN_ARCHITECTURE, Family, MaxTextModel
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes
from maxtext_vllm.model.architecture import LayerNames, ModelConfig

_WIDTH = "attention_output_dim"


def _read(fields: Fields) -> ModelConfig:
    attention = common.attention(fields, qk_norm=fields.flag("use_qk_norm"))
    moe = common.moe(fields, common.mlp(fields, "moe_intermediate_size"), "num_local_experts")
    names = LayerNames(mlp="moe_block")
    layer = common.layer(fields, attention, moe, names=names, narrow_width=fields.count(_WIDTH))
    return common.model(fields, [layer] * common.depth(fields))


def _sizes(shapes: LayerShapes) -> Sizes:
    return qwen3_moe.FAMILY.maxtext.sizes(shapes) | {
        _WIDTH: shapes.find("out/kernel")[-1],
        "use_qk_norm": bool(shapes.find("query_norm/scale", ())),
    }


def _settings(config: ModelConfig) -> dict[str, Any]:
    widths = dict.fromkeys((_WIDTH, "moe_expert_input_dim"), config.layers[0].narrow_width)
    return {**widths, "use_qk_norm": config.attentions[0].qk_norm}


FAMILY = Family(
    model_type="qwen3_custom_moe",
    architecture=OWN_ARCHITECTURE,
    in_transformers=False,
    defaults={},
    read=_read,
    tensors={
        **qwen3_moe.FAMILY.tensors,
        **tensors.norm("latent_norm", "latent_norm"),
        **tensors.linear("layer_up_projection", "layer_up_proj"),
    },
    maxtext=MaxTextModel(
        decoder_block="qwen3_custom_moe",
        name_pattern=r"qwen3-custom-.+",
        default_name="qwen3-custom-30b-a3b",
        normalizes_tied_logits=True,
        settings=_settings,
        marker="/latent_norm",
        sizes=_sizes,
        presets={
            ANY_NAME: {
                **qwen2.MAXTEXT_SETTINGS,
                "rope_max_timescale": 1e7,
                "num_experts_per_tok": 8,
            }
        },
    ),
)
