"""Gemma 4's text model: dense, with experts, or small, with per-layer embeddings and shared KV."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from maxtext_vllm.families import common, gemma2
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import (
    ANY_NAME,
    Family,
    MaxTextModel,
    ScanFolders,
    TrainingRun,
)
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import read_rope, rope_fields, ropes_by_layer_type
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    LayerNames,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    Rope,
)

_PERIOD = 6
_SHORTER_PERIOD = "gemma4-e2b"
_FRACTION = "partial_rotary_factor"
_NAMES = LayerNames(
    attention_norm="pre_self_attention_norm",
    mlp_norm="pre_ffw_norm",
    attention_output_norm="post_self_attention_norm",
    mlp_output_norm="post_ffw_norm",
    output_scale="layer_scalar",
)


def _rope(fields: Fields, slides: bool) -> Rope:
    fields.only("rope_scaling", None)
    layer_type = "sliding_attention" if slides else "full_attention"
    rope = rope_fields(fields, ropes_by_layer_type(fields).mapping(layer_type))
    if rope.get("rope_type") != "proportional":
        return read_rope(rope)
    turning = rope.number(_FRACTION, 1.0)
    if turning > 1:
        rope.refuse(_FRACTION, "it must be at most 1")
    return Rope(rope.number("rope_theta"), rope.number("factor", 1.0), turning=turning)


def _layer_fields(fields: Fields, index: int, slides: bool) -> Fields:
    """Returns the fields with one layer's head sizes, which transformers has saved in two ways."""
    own: dict[str, Any] = {}
    if "per_layer_config" in fields.values:
        layers = Fields(fields.mapping("per_layer_config"), prefix="per_layer_config.")
        for key in layers.values:
            if not str(key).isdecimal():
                layers.refuse(key, "only a layer's number can be a key here")
            if layers.mapping(key).keys() - {"head_dim", "num_key_value_heads"}:
                layers.refuse(key, "only head_dim and num_key_value_heads can differ by layer")
            own |= layers.mapping(key) if int(key) == index else {}
    elif not slides:
        own["head_dim"] = fields.count("global_head_dim", 512)
        if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.count("num_global_key_value_heads")
    return Fields(fields.values | own)


def _attentions(fields: Fields) -> list[AttentionConfig]:
    sliding = common.sliding_layers(fields, lambda index: (index + 1) % _PERIOD != 0)
    sliding[-1] = False  # As transformers insists.
    first_shared = len(sliding) - fields.count("num_kv_shared_layers", 0, least=0)
    attentions = [
        common.attention(
            _layer_fields(fields, index, slides),
            rope=_rope(fields, slides),
            query_scale=1.0,
            window=fields.count("sliding_window") if slides else None,
            qk_norm=True,
            unit_values=True,
            two_way=slides and fields.get("use_bidirectional_attention") == "vision",
            values_from_keys=not slides and fields.flag("attention_k_eq_v"),
            **common.biases(fields),
        )
        for index, slides in enumerate(sliding)
    ]
    lenders = {slides: index for index, slides in enumerate(sliding) if index < first_shared}
    for index in range(max(first_shared, 0), len(sliding)):
        lender = lenders.get(sliding[index])
        if lender is None or attentions[lender].head_dim != attentions[index].head_dim:
            fields.refuse("num_kv_shared_layers", f"layer {index} has no earlier one like it")
        attentions[index] = dataclasses.replace(attentions[lender], shared_kv="borrows")
        attentions[lender] = dataclasses.replace(attentions[lender], shared_kv="lends")
    return attentions


def _mlp(fields: Fields, attention: AttentionConfig) -> MlpConfig | MoeConfig:
    dense = common.mlp(fields, activation="hidden_activation")
    if attention.shared_kv == "borrows" and fields.flag("use_double_wide_mlp"):
        dense = dataclasses.replace(dense, width=2 * dense.width)
    if not fields.flag("enable_moe_block"):
        return dense
    expert = common.mlp(fields, "moe_intermediate_size", "hidden_activation")
    return common.moe(
        fields, expert, "num_experts", top_k="top_k_experts", shared=dense, sharing="normed"
    )


def _read(fields: Fields) -> ModelConfig:
    if fields.get("use_bidirectional_attention") != "vision":  # That leaves text causal.
        fields.only("use_bidirectional_attention", None)
    width = fields.count("hidden_size_per_layer_input", least=0)
    if width and fields.count("vocab_size_per_layer_input") != fields.count("vocab_size"):
        fields.refuse("vocab_size_per_layer_input", "it must equal vocab_size")
    layers = [
        common.layer(fields, attention, _mlp(fields, attention), names=_NAMES, input_width=width)
        for attention in _attentions(fields)
    ]
    config = gemma2.model(fields, layers)
    vocab = dataclasses.replace(config.vocab, layer_inputs=(len(layers), width) if width else None)
    return dataclasses.replace(config, vocab=vocab)


def _borrowers(config: ModelConfig) -> list[int]:
    return [index for index, each in enumerate(config.attentions) if each.shared_kv == "borrows"]


def _unread_tensors(config: ModelConfig, names: Collection[str]) -> list[str]:
    towers = r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio)\..*"
    return [towers, *(rf"model\.layers\.{i}\.self_attn\.[kv]_.*" for i in _borrowers(config))]


def _is_small(config: ModelConfig) -> bool:
    return bool(config.vocab.layer_inputs or _borrowers(config))


def _name_for(config: ModelConfig) -> str | None:
    if _is_small(config):
        period = [each.window for each in config.attentions].index(None) + 1
        return "gemma4-e4b" if period == _PERIOD else _SHORTER_PERIOD
    return "gemma4-26b" if isinstance(config.layers[0].mlp, MoeConfig) else None


def _settings(config: ModelConfig) -> dict[str, Any]:
    first = config.layers[0]
    local = config.attentions[0]
    full = next(each for each in config.attentions if not each.window)
    dense = first.mlp.shared if isinstance(first.mlp, MoeConfig) else first.mlp
    assert dense is not None
    return {
        "decoder_block": "gemma4_small" if _is_small(config) else "gemma4",
        "base_mlp_dim": dense.width,
        "base_num_kv_heads": local.kv_heads,
        "head_dim": local.head_dim,
        "global_head_dim": full.head_dim,
        "global_num_kv_heads": full.kv_heads,
        "global_rope_max_timescale": full.rope.theta,
        "global_rope_proportion": full.rope.turning,
        "local_rope_proportion": local.rope.turning,
        "share_kv_projections": full.values_from_keys,
        "v_norm_with_scale": False,
        "hidden_size_per_layer_input": first.input_width,
        "vocab_size_per_layer_input": config.vocab.size if first.input_width else 0,
        "num_kv_shared_layers": len(_borrowers(config)),
        "use_double_wide_mlp": config.layers[-1].mlp != first.mlp,
        "shared_experts": None,
    }


def _inexpressible(config: ModelConfig) -> dict[str, bool]:
    has_experts = isinstance(config.layers[0].mlp, MoeConfig)
    shapes = {(each.window, each.kv_heads, each.head_dim) for each in config.attentions}
    return {
        "experts beside per-layer embeddings or shared KV": has_experts and _is_small(config),
        "heads that differ among the layers of one type": len(shapes) > 2,
        "scaled RoPE": any(a.rope.scaling or a.rope.linear_factor != 1 for a in config.attentions),
    }


def _sizes(shapes: LayerShapes) -> Sizes:
    """Returns config.json's sizes. The first layer slides, and the last has full attention."""
    names = sorted(shapes.stacks, key=_layer_order)
    keyed = [name for name in names if shapes.only(name).find("key/kernel", ())]
    first = shapes.only(names[0])
    last = shapes.only(names[-1])
    heads, head_dim, _ = first.find("out/kernel")
    global_dim = last.find("out/kernel")[1]
    alike = [name for name in keyed if shapes.only(name).find("key/kernel")[2] == global_dim]
    full = shapes.only(alike[-1])
    sizes: Sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": first.find("key/kernel")[1],
        "head_dim": head_dim,
        "global_head_dim": global_dim,
        "num_global_key_value_heads": full.find("key/kernel")[1],
        "attention_k_eq_v": not full.find("value/kernel", ()),
        "intermediate_size": first.find("wi_0/kernel")[1],
        "num_kv_shared_layers": len(names) - len(keyed),
        "use_double_wide_mlp": last.find("wi_0/kernel") != first.find("wi_0/kernel"),
        "hidden_size_per_layer_input": first.find("per_layer_projection/kernel", (0,))[0],
    }
    if experts := first.find("wi_0", ()):
        sizes["enable_moe_block"] = True
        sizes["num_experts"] = experts[0]
        sizes["moe_intermediate_size"] = experts[2]
    return sizes


def _layer_order(name: str) -> tuple[bool, list[int]]:
    return name.endswith("global_layer"), [int(number) for number in re.findall(r"\d+", name)]


def _period(model_name: str) -> int:
    return _PERIOD - 1 if model_name == _SHORTER_PERIOD else _PERIOD


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    def rope(kind: str) -> dict[str, Any]:
        theta = run.settings[f"{kind}_rope_max_timescale"]
        return {
            "rope_type": "proportional",
            "rope_theta": theta if theta > 0 else run.settings["rope_max_timescale"],
            _FRACTION: run.settings[f"{kind}_rope_proportion"],
        }

    numbers = range(1, run.sizes["num_hidden_layers"] + 1)
    period = _period(run.model_name)
    return {
        "layer_types": ["sliding_attention" if n % period else "full_attention" for n in numbers],
        "rope_parameters": {"sliding_attention": rope("local"), "full_attention": rope("global")},
        "top_k_experts": run.settings["num_experts_per_tok"],
        "vocab_size_per_layer_input": run.sizes["vocab_size"],
    }


_EXPERTS = "{mlp}/moe_block/MoeBlock_0"
_TENSORS: tensors.Table = {
    **gemma2.TENSORS,
    **tensors.QK_NORMS,
    "layer_scalar": ("layer_scalar", Form.FLAT),
    **tensors.linear("per_layer_input_gate", "per_layer_input_gate"),
    **tensors.linear("per_layer_projection", "per_layer_projection"),
    **tensors.norm("post_per_layer_input_norm", "post_per_layer_input_norm"),
    **tensors.mlp("{mlp}/moe_block/shared_experts", "mlp"),
    **tensors.experts(_EXPERTS, "", router="router.proj"),
    f"{_EXPERTS}/per_expert_scale": ("router.per_expert_scale", Form.FLAT),
    "{mlp}/pre_forward_scale_2": ("router.scale", Form.FLAT),
    **tensors.norm("{mlp}/pre_feedforward_layernorm_2", "pre_feedforward_layernorm_2"),
    **tensors.norm("{mlp}/post_feedforward_layernorm_1", "post_feedforward_layernorm_1"),
    **tensors.norm("{mlp}/post_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
}
_EMBEDDER = "decoder/per_layer_embedder"

FAMILY = Family(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    wrappers=(Wrapper("gemma4"),),
    defaults={
        **common.default_sizes(vocab=262_144, hidden=2304, mlp=9216, layers=30, heads=8),
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 4,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, _FRACTION: 0.25},
        },
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size_per_layer_input": 262_144,
    },
    read=_read,
    own_fields=("per_layer_config", "use_bidirectional_attention"),
    tensors=_TENSORS,
    outer_tensors={
        f"{_EMBEDDER}/embed_tokens_per_layer": ("model.embed_tokens_per_layer.weight", Form.SAME),
        **tensors.linear(
            f"{_EMBEDDER}/per_layer_model_projection", "model.per_layer_model_projection"
        ),
        **tensors.norm(f"{_EMBEDDER}/per_layer_projection_norm", "model.per_layer_projection_norm"),
    },
    stacked_experts="outputs first",
    unread_tensors=_unread_tensors,
    maxtext=MaxTextModel(
        decoder_block="gemma4",
        name_pattern=r"gemma4-.+",
        default_name="gemma4-31b",
        hub_names={
            "gemma4-26b": "google/gemma-4-26b-a4b-it",
            "gemma4-31b": "google/gemma-4-31b-it",
            "gemma4-e2b": "google/gemma-4-E2B-it",
            "gemma4-e4b": "google/gemma-4-E4B-it",
        },
        name_for=_name_for,
        settings=_settings,
        normalizes_tied_logits=True,
        scan_period=_PERIOD,
        scan_folders=ScanFolders("scanned_blocks", stacks_remainder=False),
        scans=lambda config: not _is_small(config),
        window_period=_period,
        inexpressible=_inexpressible,
        marker="layer_scalar",
        sizes=_sizes,
        presets={
            ANY_NAME: {
                "normalization_layer_epsilon": 1e-6,
                "sliding_window_size": 1024,
                "final_logits_soft_cap": 30.0,
                "num_experts_per_tok": 8,
                "rope_max_timescale": 1e6,
                "local_rope_max_timescale": 1e4,
                "local_rope_proportion": 1.0,
                "global_rope_max_timescale": 1e6,
                "global_rope_proportion": 0.25,
            },
            "gemma4-e": {"sliding_window_size": 512},
        },
        config_fields=_config_fields,
    ),
)
