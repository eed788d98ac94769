"""Qwen 2 and 2.5, with biases on queries, keys and values."""

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, RewardModel
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import ModelConfig

DEFAULTS = {
    **common.default_sizes(vocab=151_936, hidden=4096, mlp=22_016, layers=32, heads=32),
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
MAXTEXT_SETTINGS = {"rope_max_timescale": 1e6, "normalization_layer_epsilon": 1e-6}


def sliding_window(fields: Fields) -> int | None:
    return fields.optional_count("sliding_window") if fields.flag("use_sliding_window") else None


def read_dense(fields: Fields, **attention_features: bool) -> ModelConfig:
    first_sliding = fields.count("max_window_layers", 28, least=0)
    layers = []
    for slides in common.sliding_layers(fields, lambda index: index >= first_sliding):
        window = sliding_window(fields) if slides else None
        attention = common.attention(fields, window=window, **attention_features)
        layers.append(common.layer(fields, attention, common.mlp(fields)))
    return common.model(fields, layers)


def _read(fields: Fields) -> ModelConfig:
    return read_dense(fields, qkv_bias=True)


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults=DEFAULTS,
    read=_read,
    tensors=tensors.DECODER_LAYER,
    maxtext=MaxTextModel(
        decoder_block="qwen2",
        name_pattern=r"qwen2(\.5)?-.+",
        default_name="qwen2.5-7b",
        hub_names={
            "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
            "qwen2.5-7b": "Qwen/Qwen2.5-7B-Instruct",
            "qwen2.5-14b": "Qwen/Qwen2.5-14B-Instruct",
        },
        normalizes_tied_logits=False,
        marker="query/bias",
        presets={ANY_NAME: MAXTEXT_SETTINGS},
    ),
    reward_models={
        "Qwen2ForRewardModel": RewardModel(),
        "Qwen2ForProcessRewardModel": RewardModel(step_tag=151_651),  # Its <extra_0>.
    },
)
