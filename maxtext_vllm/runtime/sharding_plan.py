"""How a served model is sharded over a mesh.

Heads, MLP columns and the vocabulary are split over the expert and model axes together, and the
experts themselves over the first. So a layer sums its shards' results twice, and moves nothing
else. The data axis splits a step's tokens.

With data-parallel attention, devices that would hold copies of one KV cache form *attention
groups*, each with its own sequences. The weights are sharded as they are without it.
"""

import dataclasses
import math
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.mesh_axes import DATA, EXPERT, MODEL
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    LayerConfig,
    ModelConfig,
    MoeConfig,
)
from maxtext_vllm.model.layers.parameters import Axes

WIDE = (EXPERT, MODEL)


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """Maps the logical axes of weights and activations to the mesh's axes.

    `head_axes` leaves the expert axis out where there are too few heads for both it and the model
    axis.

    Attention groups lie along `group_axes`, whose devices have the same heads, and among each
    `head_copies` neighbours along `head_axes`, which have the same KV heads and other queries.
    """

    mesh: Mesh
    head_axes: tuple[str, ...]
    group_axes: tuple[str, ...] = ()
    head_copies: int = 1
    mlp_axes: tuple[str, ...] = WIDE  # Fewer only for a tower whose MLP they do not divide.

    @classmethod
    def of(cls, config: ModelConfig, mesh: Mesh, dp_attention: bool = False) -> "ShardingPlan":
        expert = mesh.shape[EXPERT]
        tensor = mesh.shape[MODEL]
        check_sharding(config, expert, tensor)
        wide = not any(layer.attention.indivisible_by(expert * tensor) for layer in config.layers)
        plan = cls(mesh, WIDE if wide else (MODEL,))
        if not dp_attention or config.delta_net:  # A state's heads are split, and never repeated.
            return plan
        shards = plan.size(*plan.head_axes)
        others = (axis for axis in mesh.axis_names if axis not in plan.head_axes)
        return replace(
            plan,
            group_axes=tuple(axis for axis in others if plan.size(axis) > 1),
            head_copies=math.gcd(*(_copies(each, shards) for each in config.attentions)),
        )

    @property
    def attention_groups(self) -> int:
        return self.size(*self.group_axes) * self.head_copies

    @property
    def on_cpu(self) -> bool:
        return bool(self.mesh.devices.flat[0].platform == "cpu")

    def size(self, *axes: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def spec(self, axes: Axes) -> PartitionSpec:
        rules = {
            **dict.fromkeys(("heads", "q_heads", "kv_heads"), self.head_axes),
            "mlp": self.mlp_axes,
            "vocab": WIDE,
            "exp": EXPERT,
            "mlp_moe": MODEL,
            "tokens": DATA,
            "devices": self.mesh.axis_names,
        }
        return PartitionSpec(*(rules.get(axis or "") for axis in axes))

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(axes))

    def shape(self, axes: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a weight's shape as served.

        KV heads are repeated, and the vocabulary is padded, so that the devices divide them.
        """
        shards = {"kv_heads": self.size(*self.head_axes), "vocab": self.size(*WIDE)}
        return tuple(
            n + -n % shards.get(axis or "", 1) for axis, n in zip(axes, shape, strict=True)
        )

    def resized(self, value: Any, axes: Axes, xp: Any) -> Any:
        """Returns the array in the shape that it is served in. `xp` is `numpy` or `jax.numpy`."""
        shape = self.shape(axes, value.shape)
        for index, (axis, now, then) in enumerate(zip(axes, value.shape, shape, strict=True)):
            if now != then and axis == "kv_heads":
                value = xp.repeat(value, then // now, axis=index)
        padding = [(0, then - now) for now, then in zip(value.shape, shape, strict=True)]
        return value if value.shape == shape else xp.pad(value, padding)

    def local(self, layer: LayerConfig) -> LayerConfig:
        """Returns the part of a layer that one device computes. Its router sees all experts."""
        head_shards = self.size(*self.head_axes)
        wide = self.size(*self.mlp_axes)
        attention = layer.attention.shard(head_shards)
        mlp = layer.mlp
        if isinstance(mlp, MoeConfig):
            expert = replace(mlp.expert, width=mlp.expert.width // self.size(MODEL))
            shared = mlp.shared and replace(mlp.shared, width=mlp.shared.width // wide)
            mlp = replace(mlp, expert=expert, shared=shared)
        else:
            mlp = replace(mlp, width=mlp.width // wide)
        return replace(layer, attention=attention, mlp=mlp)

    def head_shares(self, layer: LayerConfig) -> np.ndarray:
        """Returns which share of the layer's KV heads each device has. Some may have the same."""
        places = dict(zip(self.mesh.axis_names, np.indices(self.mesh.devices.shape), strict=True))
        sizes = [self.size(axis) for axis in self.head_axes]
        shards = np.ravel_multi_index([places[axis].ravel() for axis in self.head_axes], sizes)
        mixer = layer.attention
        copies = _copies(mixer, math.prod(sizes)) if isinstance(mixer, AttentionConfig) else 1
        return np.asarray(shards // copies)

    def in_group(self, local: AttentionConfig) -> AttentionConfig:
        """Returns a device's attention config under data-parallel attention.

        The device attends for its neighbours' queries too, on its own group's sequences.
        """
        heads = local.heads * self.head_copies
        return replace(local, heads=heads, kv_heads=heads if local.latent else local.kv_heads)

    def cached(self, layer: LayerConfig) -> LayerConfig:
        """Returns one device's part of a layer, like `local`, as the attention kernel sees it."""
        local = self.local(layer)
        return local if self.head_copies == 1 else local.with_attention(self.in_group)


def _copies(attention: AttentionConfig, shards: int) -> int:
    return shards if attention.latent else max(shards // attention.kv_heads, 1)


def check_sharding(config: ModelConfig, expert: int, tensor: int) -> None:
    if fault := _fault(config, expert, tensor):
        tensors = [n for n in range(1, 257) if not _fault(config, 1, n)]
        experts = [n for n in range(1, 1025) if not _fault(config, n, 1)]
        raise ConfigError(
            f"Tensor parallelism {tensor} with expert parallelism {expert} cannot split {fault}. "
            f"Alone, these sizes work: tensor {tensors}, expert {experts}."
        )


def _fault(config: ModelConfig, expert: int, tensor: int) -> str | None:
    layers = dict.fromkeys(config.layers)
    if expert > 1 and not any(isinstance(layer.mlp, MoeConfig) for layer in layers):
        return "a model that has no experts"
    for layer in layers:
        mlp = layer.mlp
        if heads := layer.attention.indivisible_by(tensor):
            return heads
        if isinstance(mlp, MoeConfig) and (mlp.experts % expert or mlp.expert.width % tensor):
            return f"{mlp.experts} experts of width {mlp.expert.width}"
        dense = mlp.shared if isinstance(mlp, MoeConfig) else mlp
        if dense and dense.width % (expert * tensor):
            return f"an MLP of width {dense.width}"
    return None
