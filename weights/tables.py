"""A family's tensor table, applied to one model. Loading and export both read the result."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.families import family_of
from maxtext_vllm.families.tensors import Form, Table
from maxtext_vllm.transformer import EMBEDDING, FINAL_NORM, HEAD

_EMBEDDING_AND_HEAD: Table = {
    EMBEDDING: ("model.embed_tokens.weight", Form.SAME),
    FINAL_NORM: ("model.norm.weight", Form.FLAT),
    HEAD: ("lm_head.weight", Form.LINEAR),
}


@dataclasses.dataclass(frozen=True)
class Link:
    """One of our weights, and the tensors of transformers' that hold it."""

    shape: tuple[int, ...]
    name: str
    form: Form

    @property
    def names(self) -> list[str]:
        count = self.shape[0] if self.form is Form.EXPERTS else 1
        return [self.name.format(expert=expert) for expert in range(count)]

    @property
    def their_shape(self) -> tuple[int, ...]:
        match self.form:
            case Form.FLAT:
                return (math.prod(self.shape),)
            case Form.SAME:
                return self.shape
            case Form.LINEAR:
                return math.prod(self.shape[1:]), self.shape[0]
            case Form.MERGING:
                return self.shape[-1], math.prod(self.shape[:-1])
            case Form.EXPERTS:
                return self.shape[2], self.shape[1]
            case Form.EVEN | Form.ODD:
                return *self.shape[:-1], 2 * self.shape[-1]

    def view(self, tensor: np.ndarray) -> np.ndarray:
        """One of their tensors, arranged as our weight (or one expert of it), with no copy.

        Reading the view loads a checkpoint and writing to it exports one, so the two agree.
        """
        match self.form:
            case Form.FLAT | Form.SAME:
                return tensor.reshape(self.shape, copy=False)
            case Form.LINEAR | Form.MERGING:
                return tensor.T.reshape(self.shape, copy=False)
            case Form.EXPERTS:
                return tensor.T
            case Form.EVEN | Form.ODD:
                return tensor[..., int(self.form is Form.ODD) :: 2]


def links(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Link]:
    table = dict(_EMBEDDING_AND_HEAD)
    for index, (block, layer) in enumerate(zip(config.blocks, config.layers, strict=True)):
        names = dataclasses.asdict(layer.names)
        for ours, (theirs, form) in family_of(config).tensors.items():
            path = f"decoder/{block}/{ours.format(**names)}"
            table[path] = (f"model.layers.{index}.{theirs}", form)
    return {path: Link(shape, *table[path]) for path, shape in shapes.items()}
