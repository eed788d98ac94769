"""Shards a tower's weights, and puts them in the form that they are served in."""

import dataclasses

from jax.sharding import Mesh

from maxtext_vllm.config import Config
from maxtext_vllm.mesh_axes import MODEL
from maxtext_vllm.model.architecture import MlpConfig
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.tower import Tower
from maxtext_vllm.runtime.sharding_plan import WIDE, ShardingPlan
from maxtext_vllm.runtime.weights.weight_preparer import ServingSpec, WeightPreparer


def tower_plan(config: TowerConfig, mesh: Mesh) -> ShardingPlan:
    """Splits heads and MLP columns over as many axes as divide them. The decoder chose the mesh."""
    plan = ShardingPlan(mesh, ())
    choices = [(axes, plan.size(*axes)) for axes in (WIDE, (MODEL,), ())]
    mlp = config.layer.mlp
    assert isinstance(mlp, MlpConfig)
    heads = next(axes for axes, size in choices if not config.attention.indivisible_by(size))
    columns = next(axes for axes, size in choices if mlp.width % size == 0)
    return dataclasses.replace(plan, head_axes=heads, mlp_axes=columns)


class TowerPreparer(WeightPreparer):
    """A tower is small, and stays in floats whatever the decoder's weights are."""

    def __init__(self, config: TowerConfig, mesh: Mesh, settings: Config) -> None:
        self._depth = config.depth
        plain = settings.model_copy(update={"quantization": None, "quantize_activations": None})
        self._set_module(Tower(config), tower_plan(config, mesh), plain)
        if settings.quantize_activations is not False:
            self.method = self.backend.tower_method()

    @property
    def depth(self) -> int:
        return self._depth

    def layer_specs(self, index: int) -> dict[str, ServingSpec]:
        prefix = f"layers_{index}/"
        own = (spec for spec in self.specs.values() if spec.name.startswith(prefix))
        return {spec.name.removeprefix(prefix): spec for spec in own}
