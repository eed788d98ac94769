"""config.json's sizes, from the shapes in a MaxText checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

type Shape = tuple[int, ...]
type Sizes = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class LayerShapes:
    """The shapes of a checkpoint's layers, and how many layers there are.

    Both fields are by the name of a layer or a stack of them. Shapes are by path within a layer.
    """

    stacks: Mapping[str, Mapping[str, Shape]]
    layer_counts: Mapping[str, int]

    def only(self, *names: str) -> "LayerShapes":
        return LayerShapes({name: self.stacks[name] for name in names}, self.layer_counts)

    def find(self, suffix: str, default: Shape | None = None) -> Shape:
        for weights in self.stacks.values():
            for path, shape in weights.items():
                if f"/{path}".endswith(f"/{suffix}"):
                    return shape
        if default is None:
            raise KeyError(suffix)
        return default


def mlp_sizes(
    shapes: LayerShapes, experts: str = "num_local_experts", expert_width: str = "intermediate_size"
) -> Sizes:
    """Returns the MLPs' sizes. `experts` and `expert_width` are the family's field names."""
    sizes: Sizes = {}
    if expert_kernel := shapes.find("wi_0", ()):
        sizes[experts] = expert_kernel[0]
        sizes[expert_width] = expert_kernel[2]
    sizes.setdefault("intermediate_size", shapes.find("mlp/wi_0/kernel", expert_kernel or None)[-1])
    return sizes


def layer_sizes(shapes: LayerShapes, expert_width: str = "intermediate_size") -> Sizes:
    heads, head_dim, _ = shapes.find("out/kernel")
    return {
        "num_attention_heads": heads,
        **mlp_sizes(shapes, expert_width=expert_width),
        "num_key_value_heads": shapes.find("key/kernel")[1],
        "head_dim": head_dim,
    }
