"""tokamax's TPU kernel for Kimi's delta attention, for a run of one sequence. Slow to import.

Its public function looks at the default device, which need not be the one that is compiled for.
"""

import jax
from jaxtyping import Array, Float
from tokamax._src.ops.experimental.kda.pallas_mosaic_tpu_fwd_kernel import chunk_kda_fwd_custom

CHUNK = 64
MOST_KEY_DIM = 256
LEAST_GENERATION = 6
# It takes exp(-log_decay) of 8 tokens together, which overflows for decays much faster than this.
LEAST_LOG_DECAY = -5.0


def delta_attention(
    state: Float[Array, "heads key_dim value_dim"],
    q: Float[Array, "tokens heads key_dim"],
    k: Float[Array, "tokens heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    beta: Float[Array, "tokens heads"],
    log_decay: Float[Array, "tokens heads key_dim"],
) -> tuple[Array, Float[Array, "tokens heads value_dim"]]:
    """Returns the new state, and the outputs. The tokens are whole chunks."""
    operands = (x.swapaxes(0, 1)[:, None] for x in (q, k, v, log_decay, beta))
    # It sums the decays in a product that asks for no precision.
    with jax.default_matmul_precision("highest"):
        (output, states), _ = chunk_kda_fwd_custom(
            *operands,
            scale=1.0,
            initial_state=state[None],
            output_final_state=True,
            disable_recompute=False,
            chunk_size=CHUNK,
        )
    return states[0], output[:, 0].swapaxes(0, 1)
