"""gpt-oss: alternating windows, attention sinks, and experts with biases and a clamped gate."""

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import ClampedSwiglu, LayerNames, MlpConfig, ModelConfig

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
    **common.default_sizes(vocab=201_088, hidden=2880, mlp=2880, layers=36, heads=64),
    "num_experts": 128,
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
_TENSORS: tensors.Table = {
    **tensors.DECODER_LAYER,
    **tensors.linear("{mlp}/gate", "mlp.router"),
    "{attention}/sinks": ("self_attn.sinks", Form.FLAT),
    "{mlp}/wi_0": ("mlp.experts.gate_up_proj", Form.EVEN),
    "{mlp}/wi_1": ("mlp.experts.gate_up_proj", Form.ODD),
    "{mlp}/wo": ("mlp.experts.down_proj", Form.SAME),
    "{mlp}/wi_0_bias": ("mlp.experts.gate_up_proj_bias", Form.EVEN),
    "{mlp}/wi_1_bias": ("mlp.experts.gate_up_proj_bias", Form.ODD),
    "{mlp}/wo_bias": ("mlp.experts.down_proj_bias", Form.SAME),
}

FAMILY = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    tensors=_TENSORS,
    reasoning_parser="openai_gptoss",
    maxtext=MaxTextModel(
        decoder_block="gpt_oss",
        name_pattern=r"gpt-oss-.+",
        default_name="gpt-oss-20b",
        hub_names={
            "gpt-oss-20b": "unsloth/gpt-oss-20b-BF16",
            "gpt-oss-120b": "unsloth/gpt-oss-120b-BF16",
        },
        scan_period=2,
        window_period=lambda model_name: 2,
        allows_attention_out_bias=True,
        marker=_NAMES.attention,
        presets={
            ANY_NAME: {
                "rope_max_timescale": 15e4,
                "num_experts_per_tok": 4,
                "sliding_window_size": 128,
                "mlp_activations_limit": 7.0,
                "rope_type": "yarn",
                "rope_factor": 32,
                "rope_truncate": False,
            }
        },
        yarn_fields={},
    ),
)
