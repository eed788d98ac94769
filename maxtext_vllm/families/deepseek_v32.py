"""DeepSeek V3.2 and GLM 5: DeepSeek V3 with sparse attention. GLM's layers may share indexers."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from maxtext_vllm.families import common, deepseek_v3
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import turning_columns
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    Indexer,
    LayerNames,
    ModelConfig,
    MoeConfig,
    Norm,
    YarnScaling,
)

_V3 = deepseek_v3.FAMILY
_BORROWS = {"full": False, "shared": True}
INDEXED = "indexed_attention", "deepseek_sparse_attention", "full_attention"
"""What config.json may call a layer with an indexer."""


def indexed(fields: Fields, attention: AttentionConfig, **rope: Any) -> AttentionConfig:
    """Returns latent attention with its indexer, whose RoPE differs from its own by `rope`."""
    assert attention.latent
    if attention.latent.q_rank is None:
        fields.refuse("q_lora_rank", "the indexer reads the compressed queries")
    dim = fields.count("index_head_dim", least=max(attention.latent.rope_dim, 1))
    turning = turning_columns(replace(attention.rope, **rope), attention.latent.rope_dim, dim)
    heads, top_k = fields.count("index_n_heads"), fields.count("index_topk")
    return replace(
        attention, indexer=Indexer(heads, dim, top_k, turning, Norm(1e-6, centered=True))
    )


def borrowing_layers(fields: Fields, by_default: Callable[[int], bool] | None = None) -> list[bool]:
    """Returns, for each layer, whether it takes an earlier layer's selection."""
    if by_default is None:
        if (pattern := fields.get("index_topk_pattern")) and not fields.get("indexer_types"):
            name, listed = "index_topk_pattern", [*pattern] if isinstance(pattern, str) else pattern
            letters = _BORROWS | {"F": False, "S": True}
            return common.by_layer(Fields(fields.values | {name: listed}), name, letters, bool)
        period = max(fields.count("index_topk_freq", 1, least=0), 1)
        offset = fields.count("index_skip_topk_offset", 2, least=0)
        return borrowing_layers(fields, lambda index: max(index - offset + 1, 0) % period > 0)
    return common.by_layer(fields, "indexer_types", _BORROWS, by_default)


def sharing(
    fields: Fields, attention: AttentionConfig, borrows: list[bool]
) -> list[AttentionConfig]:
    assert attention.indexer
    if borrows[:1] == [True]:
        fields.refuse("indexer_types", "the first indexer has no earlier selection to share")
    borrower = replace(attention, indexer=replace(attention.indexer, borrowed=True))
    return [borrower if each else attention for each in borrows]


def _read(fields: Fields, borrows: list[bool], interleaved: bool) -> ModelConfig:
    common.by_layer(fields, "layer_types", dict.fromkeys(INDEXED, True), bool)
    fields.only("rope_interleave", True)
    fields.only("indexer_rope_interleave", interleaved)
    attention = indexed(fields, deepseek_v3.latent_attention(fields), interleaved=interleaved)
    routed = common.expert_layers(fields, fields.count("first_k_dense_replace", 3, least=0))
    moe = deepseek_v3.sigmoid_experts(fields)
    attentions = sharing(fields, attention, borrows)
    return deepseek_v3.in_two_stacks(fields, attentions, routed, moe, LayerNames())


def _read_v32(fields: Fields) -> ModelConfig:
    if any(borrows := borrowing_layers(fields)):  # transformers ignores that, and vLLM does not.
        fields.refuse("indexer_types", "only a glm_moe_dsa model's layers can share a selection")
    return _read(fields, borrows, interleaved=False)


def indexer_settings(config: ModelConfig) -> dict[str, Any]:
    indexer = next(each.indexer for each in config.attentions if each.indexer)
    return {
        "use_indexer": True,
        "indexer_n_heads": indexer.heads,
        "indexer_head_dim": indexer.dim,
        "indexer_topk": indexer.top_k,
    }


def share_pattern(config: ModelConfig) -> str:
    return "".join("FS"[each.indexer.borrowed] for each in config.attentions if each.indexer)


def _settings(config: ModelConfig) -> dict[str, Any]:
    first, pattern = config.attentions[0], share_pattern(config)
    assert first.indexer
    settings = indexer_settings(config) | {
        "indexer_rope_interleave": first.indexer.rope.interleaved,
        "use_index_share": "S" in pattern,
        "index_share_pattern": pattern if "S" in pattern else None,
    }
    return settings | deepseek_v3.rope_settings(config)


def dense_layers_come_first(config: ModelConfig) -> bool:
    routed = [isinstance(layer.mlp, MoeConfig) for layer in config.layers]
    return routed == sorted(routed)


def _inexpressible(config: ModelConfig) -> dict[str, bool]:
    rope = config.attentions[0].rope
    return {
        "dense layers after experts": not dense_layers_come_first(config),
        "this scaling of RoPE": rope.linear_factor != 1
        or not isinstance(rope.scaling, YarnScaling | None),
    }


def sizes(shapes: LayerShapes) -> Sizes:
    _, heads, dim = shapes.find("indexer/wq_b/kernel")
    return _V3.maxtext.sizes(shapes) | {"index_n_heads": heads, "index_head_dim": dim}


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    fields = {**_V3.maxtext.config_fields(run), "index_topk": run.settings["indexer_topk"]}
    if run.settings.get("use_index_share"):
        pattern, depth = run.settings["index_share_pattern"], run.sizes["num_hidden_layers"]
        fields["index_topk_pattern"] = (pattern * depth)[:depth]
    return fields


TENSORS: tensors.Table = {
    **_V3.tensors,
    **tensors.linear("{attention}/indexer/wq_b", "self_attn.indexer.wq_b"),
    **tensors.linear("{attention}/indexer/wk", "self_attn.indexer.wk"),
    **tensors.linear("{attention}/indexer/weights_proj", "self_attn.indexer.weights_proj"),
    **tensors.norm("{attention}/indexer/k_norm", "self_attn.indexer.k_norm"),
    "{attention}/indexer/k_norm/bias": ("self_attn.indexer.k_norm.bias", tensors.Form.FLAT),
}

FAMILY = dataclasses.replace(
    _V3,
    model_type="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    defaults={
        **_V3.defaults,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 2048,
        "max_position_embeddings": 163_840,
    },
    read=_read_v32,
    tensors=TENSORS,
    aliases=(),
    wrappers=(),
    maxtext=dataclasses.replace(
        _V3.maxtext,
        name_pattern=r"deepseek3\.2-.+",
        default_name="deepseek3.2-671b",
        example_names=(),
        hub_names={"deepseek3.2-671b": "deepseek-ai/DeepSeek-V3.2"},
        settings=_settings,
        inexpressible=_inexpressible,
        marker="indexer/wk",
        sizes=sizes,
        presets={ANY_NAME: {**_V3.maxtext.presets[ANY_NAME], "indexer_topk": 2048}},
        config_fields=_config_fields,
    ),
)

GLM_FAMILY = dataclasses.replace(
    FAMILY,
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    defaults={
        **FAMILY.defaults,
        **common.default_sizes(vocab=154_880, hidden=6144, mlp=12_288, layers=78, heads=64),
        "index_n_heads": 32,
        "max_position_embeddings": 202_752,
        "n_group": 1,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "rms_norm_eps": 1e-5,
        "topk_group": 1,
        "v_head_dim": 256,
    },
    read=lambda fields: _read(fields, borrowing_layers(fields), interleaved=True),
    maxtext=dataclasses.replace(
        FAMILY.maxtext,
        decoder_block="glm5",
        name_pattern=r"glm5\.[12]-.+",
        default_name="glm5.1-744b",
        name_for=lambda config: "glm5.2-744b" if config.vocab.selection_width else None,
        hub_names={"glm5.1-744b": "zai-org/GLM-5.1", "glm5.2-744b": "zai-org/GLM-5.2"},
        presets={
            ANY_NAME: {
                "indexer_topk": 2048,
                "num_experts_per_tok": 8,
                "rope_max_timescale": 1e6,
                "routed_scaling_factor": 2.5,
            },
            r"glm5\.2": {
                "index_share_pattern": "FF" + "FSSS" * 19,
                "rope_max_timescale": 8e6,
                "use_index_share": True,
            },
        },
    ),
)
