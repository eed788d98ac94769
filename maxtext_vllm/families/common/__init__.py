"""The parts of config.json that every family reads alike."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import FRACTION, read_rope, rope_fields
from maxtext_vllm.model.architecture import (
    Activation,
    AttentionConfig,
    ClampedSwiglu,
    DeltaNetConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    Norm,
    VocabConfig,
)

MAX_LAYERS = 4096
MAX_EXPERTS = 2**18

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def default_sizes(vocab: int, hidden: int, mlp: int, layers: int, heads: int) -> dict[str, int]:
    """Returns these sizes under config.json's names, for a family's `defaults`."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def depth(fields: Fields) -> int:
    layers = fields.count("num_hidden_layers")
    if layers > MAX_LAYERS:
        fields.refuse("num_hidden_layers", f"at most {MAX_LAYERS} are supported")
    return layers


def attention(fields: Fields, **overrides: Any) -> AttentionConfig:
    heads = fields.count("num_attention_heads")
    kv_heads = fields.optional_count("num_key_value_heads") or heads
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
    head_dim = fields.count("head_dim", fields.count("hidden_size") // heads)
    if head_dim % 2:
        fields.refuse("head_dim", f"RoPE needs an even head size, not {head_dim}")
    if "rope" not in overrides:
        overrides["rope"] = read_rope(rope_fields(fields))
    fraction = overrides["rope"].fraction
    if fraction > 1 or int(head_dim * fraction) % 2:
        fields.refuse(FRACTION, f"it must leave an even number of {head_dim} columns")
    return AttentionConfig(
        heads, kv_heads, head_dim, **{"query_scale": head_dim**-0.5, **overrides}
    )


def biases(fields: Fields) -> dict[str, bool]:
    """Returns the attention's bias settings. `attention_bias` covers all four projections."""
    return dict.fromkeys(("qkv_bias", "out_bias"), fields.flag("attention_bias"))


def mlp(
    fields: Fields, width: str = "intermediate_size", activation: str = "hidden_act"
) -> MlpConfig:
    return MlpConfig(fields.count(width), fields.choice(activation, _ACTIVATIONS, "silu"))


def moe(
    fields: Fields,
    expert: MlpConfig,
    *spellings: str,
    top_k: str = "num_experts_per_tok",
    **settings: Any,
) -> MoeConfig:
    """Reads a layer's mixture of experts.

    `spellings` are the names under which the family may count its experts. The first that is
    present counts, so a default goes under the last.
    """
    name = next((name for name in spellings if fields.get(name) is not None), spellings[0])
    experts = fields.count(name)
    chosen = fields.count(top_k)
    if experts * depth(fields) > MAX_EXPERTS:
        fields.refuse(name, f"at most {MAX_EXPERTS} are supported, over all the layers")
    if chosen > experts:
        fields.refuse(top_k, f"there are only {experts} experts")
    return MoeConfig(expert, experts, chosen, **settings)


def sliding_layers(
    fields: Fields, by_default: Callable[[int], bool], kind: str = "sliding_attention"
) -> list[bool]:
    """Returns, for each layer, whether it is of that `kind` rather than one with full attention."""
    return by_layer(fields, "layer_types", {kind: True, "full_attention": False}, by_default)


def by_layer[T](
    fields: Fields, name: str, choices: Mapping[Any, T], by_default: Callable[[int], T]
) -> list[T]:
    """Reads a list that has one of the `choices` for each layer."""
    kinds = fields.get(name)
    if kinds is None:
        return [by_default(index) for index in range(depth(fields))]
    known = tuple(choices)
    if (
        not isinstance(kinds, list)
        or len(kinds) != depth(fields)
        or any(k not in known for k in kinds)
    ):
        fields.refuse(name, f"each of the {depth(fields)} layers must be one of {known}")
    return [choices[each] for each in kinds]


def expert_layers(fields: Fields, num_dense: int) -> list[bool]:
    """Returns, for each layer, whether it has experts. By default the first `num_dense` do not."""
    kinds = {"dense": False, "sparse": True}
    return by_layer(fields, "mlp_layer_types", kinds, lambda index: index >= num_dense)


def clamped(fields: Fields, config: MlpConfig) -> MlpConfig:
    """Returns the MLP with both factors of its SwiGLU held within `swiglu_limit`."""
    if config.activation != "silu":
        fields.refuse("hidden_act", "only silu is implemented with swiglu_limit")
    return replace(config, activation=ClampedSwiglu(1.0, fields.number("swiglu_limit"), shift=0.0))


def rope_layers(fields: Fields) -> list[bool]:
    """Returns, for each layer, whether it has RoPE. `no_rope_layers` has a 1 where it does."""
    layers = depth(fields)
    interval = fields.count("no_rope_layer_interval", 4)
    turns = fields.get("no_rope_layers") or [(index + 1) % interval for index in range(layers)]
    if not isinstance(turns, list) or len(turns) < layers:
        fields.refuse("no_rope_layers", f"it must have a 0 or a 1 for each of {layers} layers")
    return [bool(each) for each in turns[:layers]]


def layer_numbers(fields: Fields, name: str, default: Iterable[int] = ()) -> list[int]:
    numbers = fields.get(name, list(default))
    if not isinstance(numbers, list):
        fields.refuse(name, "it must be a list of layer numbers")
    return numbers


def layer(
    fields: Fields,
    attention: AttentionConfig | DeltaNetConfig,
    mlp: MlpConfig | MoeConfig,
    **settings: Any,
) -> LayerConfig:
    settings.setdefault("norm", Norm(fields.number("rms_norm_eps", 1e-6)))
    return LayerConfig(fields.count("hidden_size"), attention=attention, mlp=mlp, **settings)


def model(
    fields: Fields, layers: Iterable[LayerConfig], blocks: Iterable[str] = (), **vocab: Any
) -> ModelConfig:
    layers = tuple(layers)
    attentions = (layer.softmax_attention for layer in layers)
    indexers = (each.indexer for each in attentions if each and each.indexer)
    return ModelConfig(
        family=fields.get("model_type"),
        vocab=VocabConfig(
            size=fields.count("vocab_size"),
            embed_dim=layers[0].embed_dim,
            norm=layers[0].norm,
            tied=fields.flag("tie_word_embeddings"),
            streams=layers[0].streams,
            selection_width=next((each.top_k for each in indexers if each.borrowed), 0),
            **vocab,
        ),
        layers=layers,
        blocks=tuple(blocks) or tuple(f"layers_{index}" for index in range(len(layers))),
        max_positions=fields.count("max_position_embeddings"),
    )
