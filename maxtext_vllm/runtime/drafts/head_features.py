"""The programs that make a draft head's features: from the target's pass, or from its own last."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.runtime.batching import padded
from maxtext_vllm.runtime.forward import Program, embedding_and_head
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.paged_layer import Activations
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.runtime.weights.serving_weights import Weights


def from_target(head: ModelRunner, target: ModelRunner, output: PassOutput) -> Activations:
    """Returns the draft head's features for each token of the target's pass."""
    owner = head if target.limits.taps else target
    program = features_program(owner.config, owner.plan)
    features: Activations = program(owner.weights.outer, output.taps or [output.hidden])
    return features


def from_head(head: ModelRunner, output: PassOutput, rows: Sequence[int], size: int) -> Activations:
    """Returns features from the head's own last pass, for its next pass of `size` tokens.

    That pass has one token for each of these `rows` of `output.selected`.
    """
    indices = padded(rows, size)
    program = recycling_program(head.config, head.plan)
    features: Activations = program(head.weights.outer, output.selected, indices)
    return features


@functools.cache
def features_program(owner: ModelConfig, plan: ShardingPlan) -> Program:
    """Returns the program that turns the target's hidden states into a head's features.

    An EAGLE-3 head projects the target's layers itself. MTP takes the target's last norm.
    """

    def features(weights: Weights, hidden: Sequence[Activations]) -> Activations:
        decoder = embedding_and_head(owner, plan, weights).decoder
        x = jnp.concatenate(hidden, axis=-1)
        if not (head := owner.vocab.draft_head):
            return decoder.decoder_norm(x)
        if head.normed_taps:
            x = decoder.tap_norm(x)
        if head.normed_each_tap:
            taps = enumerate(jnp.split(x, len(head.taps), axis=-1))
            x = jnp.concatenate([getattr(decoder, f"tap_norm_{i}")(t) for i, t in taps], axis=-1)
        return decoder.tap_projection(x)

    return jax.jit(features, out_shardings=plan.sharding())


@functools.cache
def recycling_program(config: ModelConfig, plan: ShardingPlan) -> Program:
    def recycle(weights: Weights, selected: Array, rows: Int[Array, " tokens"]) -> Activations:
        assert config.vocab.draft_head is not None
        norm = embedding_and_head(config, plan, weights).decoder.decoder_norm
        return norm(selected[rows]) if config.vocab.draft_head.normed_features else selected[rows]

    return jax.jit(recycle, out_shardings=plan.sharding())
