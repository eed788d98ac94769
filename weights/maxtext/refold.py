"""The same model's weights under another convention."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maxtext_vllm.model.architecture import LayerConfig, ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, FINAL_NORM
from maxtext_vllm.source import Source, model_shapes


class Fold(NamedTuple):
    """The change to a weight between two conventions: `weight * scale + shift`.

    `interleave` makes RoPE's pairs adjacent (True) or halves (False), or leaves them (None).
    With `columns`, only the first so many of the last axis are scaled.
    """

    scale: float = 1.0
    shift: float = 0.0
    interleave: bool | None = None
    columns: int | None = None

    def apply(self, weight: Any) -> Any:
        """Folds a NumPy or JAX array. A 16-bit weight is widened rather than rounded again."""
        if self.interleave is not None:
            halves = (2, -1) if self.interleave else (-1, 2)
            weight = (
                weight.reshape(*weight.shape[:-1], *halves).swapaxes(-1, -2).reshape(weight.shape)
            )
        if self.scale == 1 and not self.shift:
            return weight
        scaled = np.arange(weight.shape[-1]) < (self.columns or math.inf)
        scale = np.where(scaled, self.scale, 1).astype(np.float32)
        folded = weight.astype(np.float32) * scale + np.float32(self.shift)
        exact = not self.shift and math.log2(self.scale).is_integer() and weight.dtype != np.float16
        return folded.astype(weight.dtype) if exact else folded


def folds(old: ModelConfig, new: ModelConfig) -> dict[str, Fold]:
    """Returns the fold of each weight that differs between the two conventions, by its path."""
    a = old.vocab
    b = new.vocab
    table = a.embedding_scale / b.embedding_scale
    head = round(a.logits_scale / (b.logits_scale * (table if a.tied else 1)), 12)
    result = {EMBEDDING: Fold(table), FINAL_NORM: Fold(head, a.norm.offset * head - b.norm.offset)}
    for block, before, after in zip(old.blocks, old.layers, new.layers, strict=True):
        result |= {f"decoder/{block}/{path}": fold for path, fold in _layer(before, after).items()}
    shapes = model_shapes(old)
    return {
        path: fold
        for path, fold in result.items()
        if fold._replace(columns=None) != Fold() and path in shapes
    }


def _layer(old: LayerConfig, new: LayerConfig) -> dict[str, Fold]:
    names = old.names
    a = old.softmax_attention
    b = new.softmax_attention
    if not (a and b):
        assert old.norm == new.norm, "such a layer is stored alike in both conventions"
        return {}
    scale = a.query_scale / b.query_scale
    order = None if a.rope.interleaved == b.rope.interleaved else b.rope.interleaved

    def norm(scale: float = 1.0, order: bool | None = None) -> Fold:
        return Fold(scale, old.norm.offset * scale - new.norm.offset, order)

    norms = names.attention_norm, names.mlp_norm, names.attention_output_norm, names.mlp_output_norm
    # A norm after the projection would undo a scale put before it.
    query = Fold(1.0 if a.qk_norm else scale, interleave=order)
    latent = {}
    if a.latent and b.latent:  # A norm's epsilon counts as the square of its input does.
        factor = math.sqrt(b.latent.norm.epsilon / a.latent.norm.epsilon)
        latent[f"{names.attention}/wq_a/kernel"] = Fold(factor)
        latent[f"{names.attention}/wkv_a/kernel"] = Fold(factor, columns=a.latent.kv_rank)
    return {
        **latent,
        **{f"{name}/scale": norm() for name in norms if name},
        **{f"{names.attention}/query/{leaf}": query for leaf in ("kernel", "bias")},
        **{f"{names.attention}/key/{leaf}": Fold(interleave=order) for leaf in ("kernel", "bias")},
        f"{names.attention}/query_norm/scale": norm(scale, order),
        f"{names.attention}/key_norm/scale": norm(order=order),
    }


class Refolded:
    """A source, rewritten for `config`."""

    def __init__(self, source: Source, config: ModelConfig) -> None:
        self.config = config
        self._source = source
        self._folds = folds(source.config, config)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        for path, tensor in self._source.tensors():
            yield path, self._folds.get(path, Fold()).apply(tensor)
