"""Mistral: Llama with a sliding window."""

from maxtext_vllm.families import common, llama
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, folded_query_scale
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import ModelConfig


def in_mistral3(model_type: str) -> Wrapper:
    """Returns the multimodal Mistral 3, with a decoder of this family."""
    return Wrapper("mistral3", {"tie_word_embeddings": True}, required={"model_type": model_type})


def _read(fields: Fields) -> ModelConfig:
    window = fields.optional_count("sliding_window")
    layers = []
    for slides in common.sliding_layers(fields, lambda index: True):
        attention = common.attention(fields, window=window if slides else None)
        layers.append(common.layer(fields, attention, common.mlp(fields)))
    return common.model(fields, layers)


FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    aliases=("ministral",),
    defaults={
        **common.default_sizes(vocab=32_000, hidden=4096, mlp=14_336, layers=32, heads=32),
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    read=_read,
    tensors=tensors.DECODER_LAYER,
    wrappers=(in_mistral3("mistral"),),
    unread_tensors=lambda config, names: [r"(model\.)?(vision_tower|multi_modal_projector)\..*"],
    maxtext=MaxTextModel(
        decoder_block="mistral",
        name_pattern=r"mistral-.+",
        default_name="mistral-7b",
        hub_names={
            "mistral-7b": "mistralai/Mistral-7B-v0.1",
        },
        query_scale=folded_query_scale,
        marker=llama.FAMILY.maxtext.marker,
        presets={ANY_NAME: {"rope_max_timescale": 1e6}},
        config_fields=lambda run: {"sliding_window": None},
    ),
)
