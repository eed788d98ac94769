"""Latent attention in a step that is bound by arithmetic.

New tokens attend to each other in the expanded form, and to their cached past in the absorbed one.
Each part gives the logarithm of its softmax's denominator, by which the two are weighed.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.gpu.attention import GpuAttention
from maxtext_vllm.backends.gpu.kernels.tree_attention import GpuTreeAttention
from maxtext_vllm.backends.paged import KVPages, quarantine, sequences_of_tokens
from maxtext_vllm.backends.tree_attention import Reach
from maxtext_vllm.backends.xla.latent import LatentHeads, UpKernel
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch

TOKEN_MULTIPLE = 128


def latent_prefill(
    config: AttentionConfig,
    heads: LatentHeads,
    up: UpKernel,
    kernel: GpuAttention,
    cache: KVPages,
    batch: ForwardBatch,
) -> tuple[Array, KVPages]:
    heads = heads._replace(key=quarantine(config, heads.key, None)[0])
    cache = kernel.write(heads.key, None, cache, batch)
    past, past_log_total = kernel.attend_to_past(config, heads.absorbed_queries(up), cache, batch)
    past = heads.expanded_output(up, past)

    sequences = sequences_of_tokens(batch)
    ends = batch.query_start_loc[sequences + 1]
    reach = Reach(ends[None], *[jnp.zeros_like(ends)[None]] * 2)
    qkv = heads.expanded(lambda x: einsum("tr,rhd->thd", x, up).astype(x.dtype))
    attended = GpuTreeAttention(kernel.gpu).forward(config, reach, *(x[None] for x in qkv))
    new, new_log_total = (each[0] for each in attended)

    share = jax.nn.sigmoid(past_log_total - new_log_total)[..., None]
    both = (share * past + (1 - share) * new).astype(new.dtype)
    has_past = (batch.seq_lens > jnp.diff(batch.query_start_loc))[sequences]
    return jnp.where(has_past[:, None, None], both, new), cache
