"""Views a checkpoint of one of MaxText's `m3` models under the usual names, and in their shapes.

Such a model stacks its layers on the first axis, and keeps its heads flat.
"""

import dataclasses
import json

import tensorstore as ts

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import family_of
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint


def in_usual_layout(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    preset = family_of(config).maxtext.m3
    if not preset or checkpoint.arrays.keys().isdisjoint(preset.paths):
        return checkpoint
    values = json.loads(config.config_json)
    for name, value in preset.constants.items():
        if values.get(name) != value:
            raise ConfigError(
                f"MaxText runs this checkpoint with {name} {value}, and config.json has "
                f"{values.get(name)}. Use the preset's own config.json."
            )
    shapes = model_shapes(config)
    arrays: dict[str, ts.TensorStore] = {}
    for name, array in checkpoint.arrays.items():
        paths = preset.paths.get(name, (name,))
        if len(paths) > 1 and array.shape[-2:-1] == (len(paths),):
            arrays |= {path: array[..., index, :] for index, path in enumerate(paths)}
        else:
            in_first_layer = paths[0].replace("/layers/", "/layers_0/")
            arrays[paths[0]] = _with_heads(array, shapes.get(in_first_layer, ()))
    return dataclasses.replace(checkpoint, arrays=arrays)


def _with_heads(stack: ts.TensorStore, shape: tuple[int, ...]) -> ts.TensorStore:
    """Cuts one axis of a stack in two, if that gives each layer this `shape`."""
    for axis in range(len(shape) - 1):
        heads, size = shape[axis : axis + 2]
        if stack.shape[1:] == (*shape[:axis], heads * size, *shape[axis + 2 :]):
            flat = ts.d[axis + 1]
            each = [stack[flat[i * size : (i + 1) * size].translate_to[0]] for i in range(heads)]
            return ts.stack(each, axis=axis + 1)
    return stack
