"""A pooling model's head, in place of the one that gives logits."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.matmul import matmul
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.runtime.forward import embedding_and_head
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.runtime.weights.serving_weights import Weights

type HeadLayers = Sequence[tuple[np.ndarray, np.ndarray]]
"""Float32 kernels `[inputs, outputs]` with their biases. A ReLU stands between two.

With none, the scores are the hidden states after the final norm.
"""


class Scorer:
    def __init__(self, runner: ModelRunner, head: HeadLayers) -> None:
        self._runner = runner
        self._head = jax.device_put(head, runner.plan.sharding())
        self._labels = len(head[-1][1]) if head else runner.config.vocab.embed_dim

    def scores(self, outputs: Sequence[PassOutput], indices: Sequence[int]) -> np.ndarray:
        """Returns the scores `[indices, labels]` of the step's tokens at `indices`."""
        runner = self._runner
        scores = np.zeros((len(indices), self._labels), np.float32)
        for block, hidden in runner.hidden_rows(outputs, indices):
            rows = _scores(runner.config, runner.plan, runner.weights.outer, self._head, hidden)
            scores[block] = np.asarray(rows)[: block.stop - block.start]
        return scores


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scores(
    config: ModelConfig,
    plan: ShardingPlan,
    weights: Weights,
    head: Sequence[tuple[Array, Array]],
    x: Float[Array, "rows width"],
) -> Float[Array, "rows labels"]:
    x = embedding_and_head(config, plan, weights).decoder.final_norm(x).astype(jnp.float32)
    for index, (kernel, bias) in enumerate(head):
        x = matmul(jax.nn.relu(x) if index else x, kernel) + bias
    return x
