"""Mistral's own format: params.json and consolidated.safetensors, in transformers' terms."""

from collections.abc import Mapping
from typing import Any

from maxtext_vllm.errors import ConfigError

VLLM_NAME = "mistral"  # Of `--config-format` and `--load-format`.
CONFIG = "params.json"
WEIGHTS = "consolidated.safetensors"
EMBEDDING = "tok_embeddings.weight"

_FIELDS = {
    "dim": "hidden_size",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_layers": "num_hidden_layers",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "tied_embeddings": "tie_word_embeddings",
    "vocab_size": "vocab_size",
}
_READ_APART = {"max_seq_len", "moe", "sliding_window"}
_NAMES = {
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "output": "lm_head",
    "tok_embeddings": "embed_tokens",
    **{f"w{letter}": f"{letter}_proj" for letter in "qkvo"},
}
_DENSE_NAMES = {"feed_forward": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def config_json(params: Mapping[str, Any]) -> dict[str, Any]:
    moe = dict(params.get("moe") or {})
    values = {
        "model_type": "mixtral" if moe else "mistral",
        "max_position_embeddings": params.get("max_seq_len") or 128_000,
        "sliding_window": params.get("sliding_window"),
        **{theirs: params[ours] for ours, theirs in _FIELDS.items() if ours in params},
        **{key: moe.pop(key) for key in ("num_experts", "num_experts_per_tok") if key in moe},
    }
    unknown = {key for key in params.keys() - _FIELDS.keys() - _READ_APART if params[key]}
    if unknown := unknown | moe.keys():
        raise ConfigError(
            f"{CONFIG} has {min(unknown)}, which is not implemented. If the model has a "
            "config.json too, use that: drop --config-format."
        )
    if isinstance(windows := values["sliding_window"], list):  # A pattern, which the layers repeat.
        sizes = set(filter(None, windows))
        if len(sizes) != 1:
            raise ConfigError(f"{CONFIG}: sliding_window must hold one size, not {windows}.")
        layers = (windows[index % len(windows)] for index in range(params.get("n_layers", 0)))
        values["layer_types"] = ["sliding_attention" if w else "full_attention" for w in layers]
        values["sliding_window"] = sizes.pop()
    return values


def tensor_name(name: str) -> str:
    """Returns the name as transformers' base model has it, with no `model.` before it."""
    parts = name.split(".")
    has_experts = "experts" in parts or "gate" in parts
    names = _NAMES | ({"feed_forward": "block_sparse_moe"} if has_experts else _DENSE_NAMES)
    return ".".join(names.get(part, part) for part in parts)
