"""Gemma 2 and 3: four norms a layer, a scaled embedding, and local layers between global ones."""

from typing import Any

from maxtext_vllm.architecture import LayerConfig, LayerNames, ModelConfig, Norm, Rope
from maxtext_vllm.families import common
from maxtext_vllm.families.fields import Fields
from maxtext_vllm.families.rope import read_rope, rope_fields


def _layer(fields: Fields, slides: bool, suffix: str = "", **features: Any) -> LayerConfig:
    attention = common.attention(
        fields,
        query_scale=fields.number("query_pre_attn_scalar") ** -0.5,
        window=fields.optional_count("sliding_window") if slides else None,
        **common.biases(fields),
        **features,
    )
    names = LayerNames(
        attention=f"self_attention{suffix}",
        mlp=f"mlp{suffix}",
        attention_norm=f"pre_self_attention_norm{suffix}",
        mlp_norm=f"pre_ffw_norm{suffix}",
        attention_output_norm=f"post_self_attention_norm{suffix}",
        mlp_output_norm=f"post_ffw_norm{suffix}",
    )
    norm = Norm(fields.number("rms_norm_eps", 1e-6), offset=1.0)
    mlp = common.mlp(fields, activation="hidden_activation")
    return common.layer(fields, attention, mlp, norm=norm, names=names)


def _vocab(fields: Fields) -> dict[str, Any]:
    return {
        "embedding_scale": fields.count("hidden_size") ** 0.5,
        "soft_cap": fields.optional_number("final_logit_softcapping"),
    }


def _gemma2(fields: Fields) -> ModelConfig:
    cap = fields.optional_number("attn_logit_softcapping")
    layers = [
        _layer(fields, slides, "_global" if index % 2 else "_local", soft_cap=cap)
        for index, slides in enumerate(common.sliding_layers(fields, lambda index: index % 2 == 0))
    ]
    blocks = (f"layers_{index // 2}" for index in range(len(layers)))
    return common.model(fields, layers, blocks, **_vocab(fields))


def _gemma3_rope(fields: Fields, slides: bool) -> Rope:
    by_kind = Fields(fields.mapping("rope_parameters"), prefix="rope_parameters.")
    for name in sorted(by_kind.values.keys() - {"sliding_attention", "full_attention"}):
        by_kind.refuse(name, "Gemma 3 sets RoPE under sliding_attention and full_attention")
    if slides:
        theta = fields.number("rope_local_base_freq", 10_000)
        values = {"rope_theta": theta, **by_kind.mapping("sliding_attention")}
    else:
        values = {**by_kind.mapping("full_attention"), **fields.mapping("rope_scaling")}
    return read_rope(rope_fields(fields, values))


def _gemma3(fields: Fields) -> ModelConfig:
    fields.only("attn_logit_softcapping", None)
    period = fields.count("sliding_window_pattern", 6)
    layers = [
        _layer(fields, slides, qk_norm=True, rope=_gemma3_rope(fields, slides))
        for slides in common.sliding_layers(fields, lambda index: (index + 1) % period != 0)
    ]
    return common.model(fields, layers, **_vocab(fields))


# Published multimodal configs leave out even the sizes that equal these.
_DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA2 = common.Family(
    "gemma2",
    "Gemma2ForCausalLM",
    {**_DEFAULTS, **_CAPS, "max_position_embeddings": 8192, "vocab_size": 256_000},
    _gemma2,
)
GEMMA3 = common.Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    {**_DEFAULTS, "max_position_embeddings": 131_072, "rope_theta": 1e6, "vocab_size": 262_208},
    _gemma3,
)
