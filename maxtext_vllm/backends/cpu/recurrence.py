"""The gated delta rule, on states where they lie.

Each key head has a record of float32 numbers: the states of its value heads, then its channels'
last inputs. The records fill a page's first array and go on in its second, whatever their types.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import (
    DeltaProjections,
    DeltaWeights,
    StatePages,
    gates,
)
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch

_STRIP = 16


def _record_size(config: DeltaNetConfig) -> int:
    states = config.group * config.key_dim * (config.value_dim + -config.value_dim % _STRIP)
    return states + (config.conv_width - 1) * config.channels // config.key_heads


@dataclasses.dataclass(frozen=True)
class CpuRecurrence:
    page_size: int
    name = "the CPU kernel"
    borrows_pages = True

    def page(self, config: DeltaNetConfig, dtype: jnp.dtype) -> KVPages:
        return KVPages(jax.ShapeDtypeStruct((config.key_heads, _record_size(config)), jnp.float32))

    def fits(self, config: DeltaNetConfig, page: KVPages) -> bool:
        spans = jax.tree.leaves((page.keys, page.values))
        sizes = (math.prod(span.shape) * span.dtype.itemsize // 4 for span in spans)
        return sum(size // _record_size(config) for size in sizes) >= config.key_heads

    def by_head(self, config: DeltaNetConfig, page: KVPages) -> list[np.ndarray]:
        size, heads, dim = 4 * _record_size(config), config.key_heads, config.value_dim
        spans = jax.tree.leaves((page.keys, page.values))
        records = np.vstack([x[: len(x) // size * size].reshape(-1, size) for x in spans])[:heads]
        row = 4 * (dim + -dim % _STRIP)
        states, recent = np.split(records, [config.group * config.key_dim * row], axis=1)
        return [states.reshape(heads, -1, row)[..., : 4 * dim], recent]

    def __call__(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages]:
        inputs = projections.inputs(config)
        pages = StatePages.of(batch, self.page_size)
        beta, log_decay = gates(config, inputs, weights)
        has_values = cache.values is not None
        spans = cache.keys, cache.values if has_values else jnp.zeros(0)
        shape = len(beta), config.value_heads, config.value_dim
        results = [jax.ShapeDtypeStruct(shape, jnp.float32)]
        results += [jax.ShapeDtypeStruct(span.shape, span.dtype) for span in spans]
        aliases = {7: 1, 8: 2} if has_values else {7: 1}
        call = jax.ffi.ffi_call("maxtext_recurrence", results, input_output_aliases=aliases)
        output, keys, values = call(
            inputs.qkv.astype(jnp.float32),
            beta,
            jnp.exp(log_decay),
            weights.taps.astype(jnp.float32),
            batch.query_start_loc,
            jnp.where(pages.continues, pages.source, -1),
            pages.target,
            *spans,
            key_heads=np.int64(config.key_heads),
            key_dim=np.int64(config.key_dim),
        )
        return output, cache._replace(keys=keys, values=values if has_values else None)
