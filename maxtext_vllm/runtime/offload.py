"""A runner's weights, moved to the host while it sleeps."""

import jax
import numpy as np

from maxtext_vllm.runtime.media.tower_runner import TowerRunner
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.utils.lazy_tensor import Box, box_of
from maxtext_vllm.utils.placement import from_boxes


def free_devices(runner: ModelRunner) -> None:
    runner.kv_cache.free()
    runner.weights.free(runner.preparer.specs)
    if runner.lora:
        runner.lora.free()
    if runner.tower:
        runner.tower.weights.free(runner.tower.preparer.specs)
    if runner.encoder_cache is not None:
        runner.encoder_cache.free()


class OffloadedWeights:
    """A copy of the weights on the host. They keep their serving form, so waking only copies."""

    def __init__(self, runner: ModelRunner | TowerRunner) -> None:
        arrays, self._tree = jax.tree.flatten(runner.weights.by_name())
        self._arrays = [(array.shape, array.sharding, _own_shards(array)) for array in arrays]

    def restore(self, runner: ModelRunner | TowerRunner) -> None:
        arrays = jax.block_until_ready([from_boxes(*array) for array in self._arrays])
        runner.weights.update(jax.tree.unflatten(self._tree, arrays))
        runner.backend.weights_loaded(arrays)


def _own_shards(array: jax.Array) -> dict[Box, np.ndarray]:
    distinct = {box_of(shard.index, array.shape): shard for shard in array.addressable_shards}
    return {box: np.asarray(shard.data) for box, shard in distinct.items()}
