"""Tunix's own models as the actor: what they compute, and which of their weights is which."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.tunix_configs import READERS
from maxtext_vllm.model.architecture import LayerConfig, ModelConfig, MoeConfig
from maxtext_vllm.model.transformer import EMBEDDING, FINAL_NORM, HEAD
from maxtext_vllm.source import model_shapes
from maxtext_vllm.utils import versions


def class_name(actor: Any) -> str | None:
    """Returns the full name of the actor's class if it is a model of Tunix's, with LoRA or not."""
    kind = qwix_rules.original_class(actor)
    name = f"{kind.__module__}.{kind.__name__}"
    return name if name.startswith("tunix.models.") else None


def described(actor: Any) -> tuple[ModelConfig, jnp.dtype] | None:
    """Returns the actor's config and its activations' dtype, or None if it is not Tunix's model."""
    if (name := class_name(actor)) is None:
        return None
    if name not in READERS:
        known = ", ".join(each.rpartition(".")[2] for each in READERS)
        raise ConfigError(
            f"{name} cannot be the actor. Of Tunix's own models, these can: {known}. Use "
            "TunixMaxTextAdapter(load_model(...)) instead."
        )
    versions.require_tested("google-tunix")
    dtype = getattr(actor.config, "dtype", actor.embedder.input_embedding.dtype)
    return READERS[name](actor.config), jnp.dtype(dtype)


class Link(NamedTuple):
    """One of Tunix's arrays. If it holds several of our weights, its first axis counts them."""

    paths: tuple[str, ...]
    shape: tuple[int, ...]  # Of each of our weights.
    heads_first: bool = False  # [heads, embed, head_dim], where ours have embed first.
    flat: bool = False

    @property
    def their_shape(self) -> tuple[int, ...]:
        shape = self.shape
        if self.heads_first:
            shape = (shape[1], shape[0], shape[2])
        if self.flat:
            shape = (shape[0] * shape[1],)
        return shape if len(self.paths) == 1 else (len(self.paths), *shape)

    def split(self, array: jax.Array) -> list[tuple[str, jax.Array]]:
        if self.their_shape == self.shape and not self.heads_first:
            return [(self.paths[0], array)]
        parts = _split(array, len(self.paths), self.shape, self.heads_first)
        return list(zip(self.paths, parts, strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _split(
    array: jax.Array, count: int, shape: tuple[int, ...], heads_first: bool
) -> list[jax.Array]:
    if heads_first:
        array = array.swapaxes(-3, -2)
    return list(jnp.unstack(array.reshape(count, *shape)))


def links(config: ModelConfig) -> dict[str, Link]:
    """Returns the links by their paths in Tunix's state. Every weight is in exactly one."""
    einsums = bool(config.vocab.norm.offset)  # The models that are named as DeepMind's are.
    table: dict[str, tuple[str, ...]] = {
        "embedder/input_embedding": (EMBEDDING,),
        "final_norm/scale" if einsums else "final_norm/w": (FINAL_NORM,),
        "lm_head/w": (HEAD,),
    }
    for index, (block, layer) in enumerate(zip(config.blocks, config.layers, strict=True)):
        for theirs, ours in (_einsum_layer(layer) if einsums else _proj_layer(layer)).items():
            paths = tuple(f"decoder/{block}/{path}" for path in ours.split("|"))
            table[f"layers/{index}/{theirs}"] = paths
    shapes = model_shapes(config)
    return {
        name: Link(
            paths,
            shapes[paths[0]],
            heads_first=name.endswith(("q_einsum/w", "kv_einsum/w")),
            flat=name.endswith("_bias"),
        )
        for name, paths in table.items()
        if paths[0] in shapes
    }


def _mlp(layer: LayerConfig) -> dict[str, str]:
    mlp = layer.names.mlp
    kernel = "" if isinstance(layer.mlp, MoeConfig) else "/kernel"
    return {
        "mlp/router/kernel": f"{mlp}/gate/kernel",
        f"mlp/gate_proj{kernel}": f"{mlp}/wi_0{kernel}",
        f"mlp/up_proj{kernel}": f"{mlp}/wi_1{kernel}",
        f"mlp/down_proj{kernel}": f"{mlp}/wo{kernel}",
    }


def _proj_layer(layer: LayerConfig) -> dict[str, str]:
    names = layer.names
    attention = names.attention
    return {
        "input_layernorm/w": f"{names.attention_norm}/scale",
        "post_attention_layernorm/w": f"{names.mlp_norm}/scale",
        "attn/q_proj/w": f"{attention}/query/kernel",
        "attn/k_proj/w": f"{attention}/key/kernel",
        "attn/v_proj/w": f"{attention}/value/kernel",
        "attn/o_proj/w": f"{attention}/out/kernel",
        "attn/q_bias": f"{attention}/query/bias",
        "attn/k_bias": f"{attention}/key/bias",
        "attn/v_bias": f"{attention}/value/bias",
        "attn/q_norm/w": f"{attention}/query_norm/scale",
        "attn/k_norm/w": f"{attention}/key_norm/scale",
        **_mlp(layer),
    }


def _einsum_layer(layer: LayerConfig) -> dict[str, str]:
    sizes = layer.softmax_attention
    assert sizes
    names = layer.names
    attention = names.attention
    query = f"{attention}/query/kernel"
    key_and_value = f"{attention}/key/kernel|{attention}/value/kernel"
    if sizes.heads == sizes.kv_heads:
        projections = {"attn/qkv_einsum/w": f"{query}|{key_and_value}"}
    else:
        projections = {"attn/q_einsum/w": query, "attn/kv_einsum/w": key_and_value}
    # The generation that has norms on queries and keys also spells this one out.
    output_norm = "post_attention_norm" if sizes.qk_norm else "post_attn_norm"
    return {
        "pre_attention_norm/scale": f"{names.attention_norm}/scale",
        f"{output_norm}/scale": f"{names.attention_output_norm}/scale",
        "pre_ffw_norm/scale": f"{names.mlp_norm}/scale",
        "post_ffw_norm/scale": f"{names.mlp_output_norm}/scale",
        **projections,
        "attn/attn_vec_einsum/w": f"{attention}/out/kernel",
        "attn/_query_norm/scale": f"{attention}/query_norm/scale",
        "attn/_key_norm/scale": f"{attention}/key_norm/scale",
        **_mlp(layer),
    }
