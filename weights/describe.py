"""What a checkpoint's names and shapes say about its model, with no config.json."""

import dataclasses
import re

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.source import Shapes
from maxtext_vllm.transformer import EMBEDDING, HEAD
from maxtext_vllm.weights.stacking import SCAN_AXIS, is_scanned

# The first mark that a tree has names its family. Mistral's tree is Llama's.
_MARKS = {
    "GptOssAttention": "gpt_oss",
    "wkv_a": "deepseek_v3",
    "self_attention_local": "gemma2",
    "pre_ffw_norm": "gemma3_text",
    "moe_block": "qwen3_moe",
    "MoeBlock_0": "mixtral",
    "query_norm": "qwen3",
    "query/bias": "qwen2",
    "self_attention/query": "llama",
}
_IN_LAYER = re.compile(r"decoder/(\w*layers(?:_\d+|_remainder)?(?:/layers_\d+)?)/(.*)")


@dataclasses.dataclass(frozen=True)
class Description:
    """`sizes` are under config.json's names. `scan_axis` is None for an unscanned tree."""

    family: str
    scan_axis: int | None
    sizes: dict[str, int | bool | None]


def describe(shapes: Shapes, scan_axis: int | None = None) -> Description:
    family = next(
        (family for mark, family in _MARKS.items() if any(mark in p for p in shapes)), None
    )
    if family is None or EMBEDDING not in shapes:
        raise WeightsError(
            f"This is no supported MaxText model. It holds: {', '.join(list(shapes)[:6])}."
        )
    vocab, embed = shapes[EMBEDDING]
    axis = _scan_axis(shapes, embed) if scan_axis is None else scan_axis
    parts: dict[str, tuple[int, ...]] = {}
    groups: dict[str, int] = {}
    for path, shape in shapes.items():
        if (match := _IN_LAYER.fullmatch(path)) and path.endswith(("kernel", "scale", "wi_0")):
            stacked = is_scanned([path]) and "remainder" not in path
            groups[match[1]] = shape[axis] if stacked else 1
            parts[match[2].replace("_local", "")] = (
                shape[:axis] + shape[axis + 1 :] if stacked else shape
            )
    sizes: dict[str, int | bool | None] = {
        "vocab_size": vocab,
        "hidden_size": embed,
        "num_hidden_layers": sum(groups.values()) * (2 if family == "gemma2" else 1),
        "tie_word_embeddings": HEAD not in shapes,
    }
    if family == "deepseek_v3":
        sizes["first_k_dense_replace"] = sum(n for name, n in groups.items() if "dense" in name)
    try:
        sizes |= _layer_sizes(family, parts)
    except KeyError as error:
        raise WeightsError(
            f"This looks like a {family} model, but its layers have no {error}."
        ) from None
    return Description(family, axis if is_scanned(shapes) else None, sizes)


def _scan_axis(shapes: Shapes, embed: int) -> int:
    """A stack of norms is [embed, layers] or [layers, embed]. A tie goes to MaxText's default."""
    norms = (s for path, s in shapes.items() if "pre_self_attention" in path and len(s) == 2)
    return SCAN_AXIS if next(norms, (embed,))[0] == embed else 0


def _layer_sizes(family: str, parts: Shapes) -> dict[str, int | None]:
    def find(suffix: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        shape = next((s for path, s in parts.items() if f"/{path}".endswith(f"/{suffix}")), default)
        if shape is None:
            raise KeyError(suffix)
        return shape

    heads, head_dim, _ = find("out/kernel")
    sizes: dict[str, int | None] = {"num_attention_heads": heads}
    if experts := find("wi_0", ()):
        own_width = family in ("qwen3_moe", "deepseek_v3")
        sizes["n_routed_experts" if family == "deepseek_v3" else "num_local_experts"] = experts[0]
        sizes["moe_intermediate_size" if own_width else "intermediate_size"] = experts[2]
    sizes.setdefault("intermediate_size", find("mlp/wi_0/kernel", experts or None)[-1])
    if family != "deepseek_v3":
        return sizes | {"num_key_value_heads": find("key/kernel")[1], "head_dim": head_dim}
    rank, _, expanded = find("wkv_b/kernel")
    return sizes | {
        "num_key_value_heads": heads,
        "q_lora_rank": find("q_norm/scale", (0,))[0] or None,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": expanded - head_dim,
        "qk_rope_head_dim": find("wkv_a/kernel")[1] - rank,
        "v_head_dim": head_dim,
        "n_shared_experts": find("shared_experts/wi_0/kernel")[1] // find("wi_0")[2],
    }
