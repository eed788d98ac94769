"""Which projections a Qwix rule adapts. Its pattern may use MaxText's names or Tunix's."""

import logging
import re
from typing import Any

from flax import nnx

from maxtext_vllm.compat.qwix import quantized as qwix_quantized
from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import LayerConfig, ModelConfig, gets_no_gradient

logger = logging.getLogger(__name__)

_ATTENTION = {
    "query": ("q_proj", "q_einsum"),
    "key": ("k_proj", "kv_einsum"),
    "value": ("v_proj", "kv_einsum"),
    "out": ("o_proj", "attn_vec_einsum"),
}
_MLP = {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj", "gate": "router"}
_TUNIX_WORD = re.compile(r"_proj|_einsum|lm_head|router|attn|layers/")


def aim_rules(model: nnx.Module, config: ModelConfig, kinds: tuple[type, ...]) -> None:
    """Gives each projection the name by which a rule asks for it, while Qwix is being applied.

    The projections are the modules of these `kinds`.
    """
    qwix_quantized.complete_boxes()
    rules = qwix_rules.active_rules()
    if not any(hasattr(rule, "rank") for rule in rules):
        return
    projections = []
    for path, module in nnx.iter_modules(model):
        if isinstance(module, kinds) and not gets_no_gradient(path):
            names = [qwix_rules.name_of(module), *_tunix_names(config, tuple(map(str, path)))]
            projections.append((module, names))
        else:  # Or Qwix would take over attention's products, the experts' and a tied head's.
            qwix_rules.rename(module, qwix_rules.NO_NAME)
    all_names = [names for _, names in projections]
    for rule in reversed(rules):  # The first rule that matches is the one that counts.
        matched = _matched(rule, all_names)
        if hasattr(rule, "rank"):
            _check(rule, matched, all_names)
        for (module, _), name in zip(projections, matched, strict=True):
            if name is not None:
                qwix_rules.rename(module, name)


def _matched(rule: Any, all_names: list[list[str]]) -> list[str | None]:
    """Returns each projection's first name that the rule matches. MaxText's name comes first."""
    in_maxtexts = any(qwix_rules.matches(rule, names[0]) for names in all_names)
    # Or a pattern that leaves a projection out by MaxText's name would find it by Tunix's.
    count = 1 if in_maxtexts and not _TUNIX_WORD.search(rule.module_path) else None
    return [
        next((name for name in names[:count] if qwix_rules.matches(rule, name)), None)
        for names in all_names
    ]


def _check(rule: Any, matched: list[str | None], all_names: list[list[str]]) -> None:
    known = sorted({name.rpartition("/")[2] for names in all_names for name in names})
    if not any(matched):
        operations = f" and op_names {list(rule.op_names)}" if rule.op_names else ""
        raise ConfigError(
            f"The LoRA rule with module_path {rule.module_path!r}{operations} matches no "
            "projection, so it would adapt nothing. The pattern must match a whole path, as "
            f"'.*q_proj' does. Each projection is a dot_general, and its path ends in one of: "
            f"{', '.join(known)}. Routed experts, indexers and the embedding cannot be adapted."
        )
    tunix_names = {"lm_head", *_MLP.values(), *(n for each in _ATTENTION.values() for n in each)}
    asked = tunix_names & set(re.findall(r"\w+", rule.module_path))
    if absent := sorted(asked - set(known)):
        logger.warning(
            "The LoRA pattern names %s, which this model has no projection for. Routed experts "
            "and a tied head cannot be adapted.",
            " and ".join(absent),
        )


def _tunix_names(config: ModelConfig, path: tuple[str, ...]) -> list[str]:
    """Returns the paths that the projection would have in Tunix's models."""
    if path == ("decoder", "logits_dense"):
        return ["lm_head"]
    return [
        f"layers/{index}/{name}"
        for index, (block, layer) in enumerate(zip(config.blocks, config.layers, strict=True))
        if block == path[1]
        for name in _names_in_layer(layer, path[2], path[-1])
    ]


def _names_in_layer(layer: LayerConfig, part: str, projection: str) -> list[str]:
    if part == layer.names.mlp and projection in _MLP:
        return [f"mlp/{_MLP[projection]}"]
    attention = layer.softmax_attention
    if part != layer.names.attention or not attention:
        return []
    names = [*_ATTENTION.get(projection, ())]
    # Only then does Tunix fuse the three, and `.*kv_einsum` match the queries too.
    if names and projection != "out" and attention.heads == attention.kv_heads:
        names.append("qkv_einsum")
    return [f"attn/{name}" for name in names]
