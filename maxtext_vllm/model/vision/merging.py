"""Puts given rows in place of tokens' embeddings, in serving and in training."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.model.vision.architecture import MediaConfig


def merged(
    config: MediaConfig,
    x: Float[Array, "*tokens embed"],
    rows: Float[Array, "*tokens width"],
    is_given: Bool[Array, "*tokens"],
    depth: int,
) -> tuple[Float[Array, "*tokens embed"], list[Array | None]]:
    """Returns the embeddings, and with deepstack an input for each of `depth` layers."""
    first, *deepstack = jnp.split(rows.astype(x.dtype), 1 + config.deepstack, axis=-1)
    inputs: list[Array | None] = [jnp.where(is_given[..., None], each, 0) for each in deepstack]
    unused = [None] * (depth - len(inputs)) if inputs else []
    return jnp.where(is_given[..., None], first, x), [*inputs, *unused]


def by_pair(config: MediaConfig, positions: Int[Array, "*tokens 3"]) -> Int[Array, "*tokens pairs"]:
    """Returns the position by which each pair of RoPE's columns turns."""
    return positions[..., np.array(config.rope_axes)]
