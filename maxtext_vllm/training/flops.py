"""Counts the arithmetic of a pack's passes from the model's shapes: two for each multiply-add.

Products with weights count on every token of the pack, padding too. Attention counts on the pairs
of tokens that see each other. Norms, activations and LoRA's own products do not count.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from maxtext_vllm.backends import paged
from maxtext_vllm.backends.xla.dense_recurrence import chunk_size
from maxtext_vllm.model.architecture import AttentionConfig, LayerConfig, ModelConfig, MoeConfig
from maxtext_vllm.model.batch import TREE_LEVELS
from maxtext_vllm.model.blocks import make_block
from maxtext_vllm.model.layers.parameters import weights


class Flops(NamedTuple):
    """Those of one forward pass."""

    layers: float  # Their products with weights, but for the routed experts'.
    experts: float
    mixers: float
    head: float

    def backward(self, *, frozen: bool, recomputed: float, experts_again: bool) -> float:
        """Returns the backward pass's, if it computes that share of the layers again.

        A product's backward pass is two products, or one if its weight is frozen. Attention's is
        five, for the forward pass's two, and the head is always computed again.
        """
        products = (1 if frozen else 2) * (self.layers + self.experts + self.head)
        again = recomputed * (self.layers + self.mixers) + self.head
        return products + 2.5 * self.mixers + again + max(recomputed, experts_again) * self.experts


def forward_flops(config: ModelConfig, positions: np.ndarray, size: int, targets: int) -> Flops:
    """`positions` are those of the pack's real tokens, and `size` counts its padding too."""
    plain, routed = np.sum([active_weights(layer) for layer in config.layers], axis=0)
    mixers = sum(_mixer_flops(layer, positions) for layer in config.layers)
    head = 2 * targets * config.vocab.size * config.vocab.embed_dim
    return Flops(2.0 * size * plain, 2.0 * len(positions) * routed, mixers, head)


@functools.cache
def active_weights(layer: LayerConfig) -> tuple[float, float]:
    """Returns how many weights multiply a token: outside the routed experts, and in them."""
    declared = weights(make_block(layer)).items()
    tables = "embedding", "tid2eid"
    matrices = [
        each for path, each in declared if len(each.shape) > 1 and not path.endswith(tables)
    ]
    routed = sum(math.prod(each.shape) for each in matrices if "exp" in each.logical_axes)
    share = layer.mlp.top_k / layer.mlp.experts if isinstance(layer.mlp, MoeConfig) else 0
    return sum(math.prod(each.shape) for each in matrices) - routed, routed * share


def _mixer_flops(layer: LayerConfig, positions: np.ndarray) -> float:
    if net := layer.delta_net:
        with_state = 3 * TREE_LEVELS * net.key_dim * net.value_dim
        chunk = chunk_size(net)
        in_chunk = chunk * (3 * net.key_dim + 2 * net.value_dim + (10 + net.decays) * chunk)
        return 2.0 * len(positions) * net.value_heads * (with_state + in_chunk)
    attention = layer.softmax_attention
    assert attention is not None
    if attention.is_sparse:
        return _sparse_flops(attention, positions + 1)
    seen = 1 + (positions % attention.chunk if attention.chunk else positions)
    pairs = np.minimum(seen, attention.window or math.inf).sum()
    value_dim = attention.latent.value_dim if attention.latent else attention.head_dim
    return 2.0 * float(pairs) * attention.heads * (attention.head_dim + value_dim)


def _sparse_flops(attention: AttentionConfig, seen: np.ndarray) -> float:
    keys, indexing = seen, 0.0
    if indexer := attention.indexer:
        indexing = float((seen // indexer.stride).sum()) * indexer.heads * indexer.dim
        keys = np.minimum(seen, indexer.top_k * indexer.stride)
    if compressed := attention.compressed:
        entries = keys // compressed.pooling.stride if compressed.pooling else 0
        keys = np.minimum(seen, attention.window or 0) + entries
    width = paged.token_shape(attention)[2] + paged.value_dim(attention)
    return 2.0 * (float(keys.sum()) * attention.heads * width + indexing)
