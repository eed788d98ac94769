"""Draft heads as models of one layer: a checkpoint's own MTP layer, or an EAGLE-3 head.

A head reads the target's hidden states at one position, which are its *features*, and the token at
the next. It predicts the token after that.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES, family_of, read_config
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.wrappers import for_text
from maxtext_vllm.model.architecture import AttentionConfig, DraftHead, ModelConfig

_TAPS = "eagle_aux_hidden_state_layer_ids"
# The family of a head's layer, by its architecture's name without "Eagle3". So vLLM chooses it.
_LAYERS = {
    "LlamaForCausalLM": "llama",
    "MiniMaxM2ForCausalLM": "llama",
    "Qwen2_5vlForCausalLM": "llama",
    "Qwen3vlForCausalLM": "llama",
    "Qwen3ForCausalLM": "qwen3",
}


def mtp_config(model: ModelConfig, target: ModelConfig) -> ModelConfig:
    """Returns the config of `model`'s MTP layer, with the `target`'s embedding and output head."""
    if not family_of(model).mtp_tensors:
        able = ", ".join(name for name, family in FAMILIES.items() if family.mtp_tensors)
        raise ConfigError(
            f"A {model.family} model has no MTP layer; only these do: {able}. Use another method, "
            'or name the Hugging Face model that has the layer with "model".'
        )
    _require_same("vocab_size", model.vocab.size, target.vocab.size)
    _require_same("hidden_size", model.vocab.embed_dim, target.vocab.hidden_width)
    pairs = zip(model.blocks, model.layers, strict=True)
    block, layer = [pair for pair in pairs if pair[1].attention in model.attentions][-1]
    layer = layer.with_attention(AttentionConfig.with_own_indexer)
    head = DraftHead("mtp", normed_features=True)
    vocab = replace(target.vocab, norm=model.vocab.norm, draft_head=head, selection_width=0)
    return replace(model, vocab=vocab, layers=(replace(layer, draft_head=head),), blocks=(block,))


def eagle3_config(values: Mapping[str, Any], target: ModelConfig) -> ModelConfig:
    """Reads a head's config.json, as EAGLE, SpecForge or the speculators library writes it."""
    if target.vocab.streams:
        raise ConfigError(
            f"An EAGLE-3 head cannot read a {target.family} model's several residual streams. Use "
            "ngram or a draft model."
        )
    nested = Fields(values).mapping("transformer_layer_config")
    fields = Fields({**nested, **values, **Fields(values).mapping("eagle_config")})
    fields.only("use_aux_hidden_state", True)
    fields.only("speculators_model_type", "eagle3")
    fields.only("logit_scale", 1.0)
    fields.only("num_hidden_layers", 1)
    model = _one_layer(Fields(nested or values), by_architecture=not nested)
    vocab = model.vocab
    target_width = fields.count("target_hidden_size", vocab.embed_dim)
    _require_same("vocab_size", vocab.size, target.vocab.size)
    _require_same("target_hidden_size", target_width, target.vocab.embed_dim)
    predicted = fields.count("draft_vocab_size", vocab.size)
    head = DraftHead(
        "eagle3",
        taps=_taps(fields, len(target.layers)),
        tap_width=target_width,
        normed_taps=fields.flag("norm_before_fc"),
        normed_each_tap=fields.flag("fc_norm"),
        normed_residual=fields.flag("norm_before_residual", bool(nested)),
        normed_features=fields.flag("norm_output"),
        vocab_size=None if predicted == vocab.size else predicted,
    )
    layer = replace(model.layers[0], draft_head=head)
    return replace(model, vocab=replace(vocab, draft_head=head), layers=(layer,))


def _one_layer(fields: Fields, by_architecture: bool) -> ModelConfig:
    """Reads a head's layer, whose config often began as a copy of its target's.

    So `model_type` gives only defaults, and only `layer_types` turns a window on.
    """
    named = FAMILIES.get(str(fields.get("model_type")))
    family = "qwen3" if fields.get("model_type") == "qwen3" else "llama"
    if by_architecture and (names := fields.get("architectures")):
        name = str(names[0] if isinstance(names, list) else names).replace("Eagle3", "")
        if name not in _LAYERS:
            fields.refuse("architectures", "only EAGLE-3 heads with Llama's or Qwen 3's layer run")
        family = _LAYERS[name]
    values = {
        **(named.defaults if named else {}),
        **for_text(fields.values),
        **dict.fromkeys(("sliding_window", "layer_types", "attention_chunk_size")),
        "model_type": family,
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
    }
    model = read_config(values)
    kinds = fields.get("layer_types")
    slides = isinstance(kinds, list) and kinds[:1] == ["sliding_attention"]
    if not (slides and fields.flag("use_sliding_window", True)):
        return model
    attention = replace(model.attentions[0], window=fields.optional_count("sliding_window"))
    return replace(model, layers=(replace(model.layers[0], attention=attention),))


def _taps(fields: Fields, depth: int) -> tuple[int, ...]:
    taps = fields.get(_TAPS) or [2, depth // 2, depth - 3]
    if not isinstance(taps, list) or not all(tap in range(depth + 1) for tap in taps):
        fields.refuse(_TAPS, f"the head must read layers of the target, which has {depth}")
    return tuple(sorted(map(int, taps)))


def _require_same(name: str, ours: int, targets: int) -> None:
    if ours != targets:
        raise ConfigError(
            f"The draft head has a {name} of {ours}, and the target of {targets}. Use a head that "
            "was trained for this model."
        )
