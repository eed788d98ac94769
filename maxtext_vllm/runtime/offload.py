"""A runner's weights, moved to the host while it sleeps."""

import jax
import numpy as np

from maxtext_vllm.runtime.model_runner import ModelRunner


def free_devices(runner: ModelRunner) -> None:
    runner.kv_cache.free()
    runner.weights.free(runner.preparer.specs)
    if runner.lora:
        runner.lora.free()


class OffloadedWeights:
    """They keep their serving form, so waking only copies them back."""

    def __init__(self, runner: ModelRunner) -> None:
        arrays, self._tree = jax.tree.flatten(runner.weights.by_name())
        self._shardings = [array.sharding for array in arrays]
        self._arrays = [np.asarray(array) for array in arrays]

    def restore(self, runner: ModelRunner) -> None:
        arrays = jax.block_until_ready(jax.device_put(self._arrays, self._shardings))
        runner.weights.update(jax.tree.unflatten(self._tree, arrays))
        runner.backend.weights_loaded(arrays)
