"""Kimi's delta attention on a TPU: tokamax's kernel for prompts, and plain XLA for one token."""

import dataclasses

from jaxtyping import Array

from maxtext_vllm.backends.recurrence import DeltaTokens
from maxtext_vllm.backends.xla.recurrence import XlaRecurrence
from maxtext_vllm.compat.tokamax import delta_attention as kernel
from maxtext_vllm.model.architecture import DeltaNetConfig

_LANES = 128
_MOST_TOKENS = 256  # Of one call. A prompt's last call is padded to that.


def serves(config: DeltaNetConfig, generation: int) -> bool:
    bounded = config.decay_floor is not None and config.decay_floor >= kernel.LEAST_LOG_DECAY
    fits = config.key_dim % _LANES == config.value_dim % _LANES == 0
    fits &= config.key_dim <= kernel.MOST_KEY_DIM
    return config.decays_by_row and bounded and fits and generation >= kernel.LEAST_GENERATION


@dataclasses.dataclass(frozen=True)
class TpuDeltaAttention(XlaRecurrence):
    name = "tokamax's Pallas kernel"

    def run_length(self, config: DeltaNetConfig, most: int) -> int:
        return min(max(most, kernel.CHUNK), _MOST_TOKENS)

    def run(self, states: Array, tokens: DeltaTokens) -> tuple[Array, Array]:
        return kernel.delta_attention(states, *tokens)
