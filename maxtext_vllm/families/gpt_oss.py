"""gpt-oss: alternating windows, attention sinks, and experts with biases and a clamped gate."""

from maxtext_vllm.architecture import ClampedSwiglu, LayerNames, MlpConfig, ModelConfig
from maxtext_vllm.families import common
from maxtext_vllm.families.fields import Fields

_NAMES = LayerNames(attention="GptOssAttention", mlp="GptOssMlp")


def _read(fields: Fields) -> ModelConfig:
    gate = ClampedSwiglu(fields.number("swiglu_alpha", 1.702), fields.number("swiglu_limit", 7.0))
    expert = MlpConfig(fields.count("intermediate_size"), gate, bias=True)
    moe = common.moe(fields, expert, "num_local_experts", "num_experts")
    layers = []
    for slides in common.sliding_layers(fields, lambda index: index % 2 == 0):
        window = fields.optional_count("sliding_window") if slides else None
        attention = common.attention(fields, window=window, sinks=True, **common.biases(fields))
        layers.append(common.layer(fields, attention, moe, names=_NAMES))
    return common.model(fields, layers)


_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "rope_theta": 150_000,
    "sliding_window": 128,
}
GPT_OSS = common.Family("gpt_oss", "GptOssForCausalLM", _DEFAULTS, _read)
