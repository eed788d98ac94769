"""tpu-inference's gated delta rule, behind our interface."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array
from tpu_inference.kernels.gdn.v3.wrapper import fused_conv1d_gdn

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights, StatePages
from maxtext_vllm.backends.tpu.attention import distribution, exact_products
from maxtext_vllm.backends.xla.recurrence import states_shape
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch

_LANES = 128


def serves(config: DeltaNetConfig) -> bool:
    return config.key_dim % _LANES == config.value_dim % _LANES == 0 and not config.decays_by_row


@dataclasses.dataclass(frozen=True)
class TpuRecurrence:
    """The cache's `keys` are the convolution's last inputs, and its `values` the states."""

    page_size: int
    name = "tpu-inference's Pallas kernel"
    borrows_pages = False

    def page(self, config: DeltaNetConfig, dtype: jnp.dtype) -> KVPages:
        # In the shape and dtype that the kernel works in, or it would copy every page to get them.
        recent = jax.ShapeDtypeStruct((config.conv_width - 1, 1, config.channels), jnp.float32)
        return KVPages(recent, jax.ShapeDtypeStruct(states_shape(config), jnp.float32))

    def fits(self, config: DeltaNetConfig, page: KVPages) -> bool:
        return False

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
        with exact_products(inputs.qkv.dtype):
            (recent, states), output = fused_conv1d_gdn(
                qkv=inputs.qkv,
                b=inputs.beta_logits,
                a=inputs.step_logits,
                conv_state=cache.keys,
                recurrent_state=cache.values,
                conv_weight=weights.taps.astype(jnp.float32).T[:, None],
                conv_bias=None,
                a_log=weights.log_rates,
                dt_bias=weights.step_bias,
                query_start_loc=batch.query_start_loc,
                state_indices=pages.target,
                distribution=distribution(batch),
                seq_lens=batch.seq_lens,
                read_state_indices=pages.source,
                n_kq=config.key_heads,
                n_v=config.value_heads,
                d_k=config.key_dim,
                d_v=config.value_dim,
                kernel_size=config.conv_width,
            )
        return output.reshape(len(output), config.value_heads, -1), KVPages(recent, states)
