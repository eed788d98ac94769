"""Where each weight lies in one of MaxText's trees: scanned or not, in a checkpoint or live."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import FAMILIES, family_of
from maxtext_vllm.families.common.family import ScanFolders
from maxtext_vllm.model.architecture import AttentionConfig, ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.source import Shapes, model_shapes
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext import fusion
from maxtext_vllm.weights.maxtext.pipelines import Pipeline

SCAN_AXIS = 1
VOCAB_AXES = {EMBEDDING: 0, HEAD: 1}

TOWER = "vision_encoder"

_ROOTS = ("decoder", "token_embedder", TOWER)
_LAYER = re.compile(r"decoder/(\w*layers)_(\d+)/(.*)")
_STACK = re.compile(
    r"decoder/(\w*layers|scanned_blocks|layers_remainder|\w*layers_outside_pipeline)/"
)
_UNUSED = ("opt_state", "outer_opt_state", "optimizer", "step", "audio_encoder", "mtp_block")
_ROUTER_BIASES = tuple(path for each in FAMILIES.values() for path in each.maxtext.router_bias)


class Stack(NamedTuple):
    """A stored array: the weights at `paths`, stacked on `axis`; or one weight, with no axis.

    In a pipeline the array has `stages` axes before those. With `inner`, a second scan axis of that
    size follows the first. A path may be that of a fused weight.
    """

    paths: tuple[str, ...]
    axis: int | None
    stages: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()

    @property
    def axes(self) -> tuple[int, ...]:
        """Returns the axes that count layers. `paths` runs through them in row-major order."""
        first = len(self.stages)
        if self.axis is None:
            return tuple(range(first))
        return (*range(first), *range(first + self.axis, first + self.axis + 1 + len(self.inner)))

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        one = shapes[self.paths[0]]
        if self.axis is None:
            return (*self.stages, *one)
        count = len(self.paths) // math.prod(self.stages + self.inner)
        return (*self.stages, *one[: self.axis], count, *self.inner, *one[self.axis :])


def tree_path(keys: Sequence[str], *, of_tower: bool = False) -> str | None:
    """Returns a leaf's path without the wrappers that writers add, or None if it is no weight.

    The optimizer, step counts and random-number state get None. So does the vision tower, or with
    `of_tower` everything else.
    """
    if keys[0] == "nnx_aux":  # The training loop's place for what is no parameter.
        is_weight = "/".join(keys).removesuffix("/value").endswith(_ROUTER_BIASES)
        return tree_path(keys[1:], of_tower=of_tower) if is_weight else None
    if keys[0] == "params" and len(keys) > 2 and keys[1] not in _ROOTS:
        keys = keys[2:]  # A training state's parameters, then a collection's name.
    elif keys[0] in ("params", "model", "MoEBiasVar", "Tid2EidVar"):
        keys = keys[1:]
    if keys and keys[0] == "base":
        keys = keys[1:]
    if len(keys) > 1 and keys[-1] in ("value", ".value"):
        keys = keys[:-1]
    if not keys or keys[0] in _UNUSED or "rngs" in keys or (keys[0] == TOWER) != of_tower:
        return None
    return re.sub(r"^(decoder/\w*layers)/(\d+)/", r"\1_\2/", "/".join(keys))


def is_scanned(paths: Iterable[str]) -> bool:
    return any(_STACK.match(path) for path in paths)


def is_router_bias(config: ModelConfig, path: str) -> bool:
    """Returns whether this bias or table only picks experts, and so is no `Param` in MaxText."""
    return path.endswith(family_of(config).maxtext.router_bias)


def with_idle_indexers(config: ModelConfig) -> ModelConfig:
    """Returns the model that a scan stores. Like layers have an indexer even if they borrow."""
    if family_of(config).maxtext.scan_period:
        return config
    return config.with_attentions(AttentionConfig.with_own_indexer)


def stacks(config: ModelConfig, axis: int | None, bias_axis: int = 0) -> dict[str, Stack]:
    """Returns the tree that MaxText keeps, scanned on `axis` or unscanned, largest arrays first."""
    return _stacks(config, model_shapes(config), axis is not None, axis or 0, bias_axis, None)


def _stacks(
    config: ModelConfig,
    shapes: Shapes,
    scanned: bool,
    axis: int,
    bias_axis: int,
    pipeline: Pipeline | None,
) -> dict[str, Stack]:
    places = _places(config, scanned, pipeline)
    members: dict[str, dict[int, str]] = collections.defaultdict(dict)
    empty: dict[str, Stack] = {}
    for path in shapes:
        if not (match := _LAYER.fullmatch(path)):
            members[path][0] = path
            empty[path] = Stack((), None)
            continue
        place = places[match[1], int(match[2])]
        name = f"decoder/{place.folder}/{match[3]}"
        members[name][int(match[2])] = path
        own_axis = bias_axis if is_router_bias(config, name) else axis
        empty[name] = Stack((), own_axis if place.scanned else None, place.stages, place.inner)
    return {
        name: empty[name]._replace(paths=tuple(paths[index] for index in sorted(paths)))
        for name, paths in members.items()
    }


class _Place(NamedTuple):
    folder: str
    scanned: bool
    stages: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()


def _places(
    config: ModelConfig, scanned: bool, pipeline: Pipeline | None
) -> dict[tuple[str, int], _Place]:
    """Returns where each layer is stored, by the name of its group of like layers and its index."""
    counts = collections.Counter(block.rpartition("_")[0] for block in dict.fromkeys(config.blocks))
    maxtext = family_of(config).maxtext
    period = maxtext.scan_period
    places = {}
    for group, count in counts.items():
        outside = list(range(count))
        folder = group
        if pipeline and group == list(counts)[-1]:
            inside = pipeline.indexes(config, count)
            for position, index in enumerate(inside):
                stage_folder = pipeline.folders[position % len(pipeline.folders)]
                places[group, index] = _Place(stage_folder, pipeline.scanned, pipeline.stages)
            outside = [index for index in outside if index not in inside]
            folder = f"{group}_outside_pipeline"
        for position, index in enumerate(outside):
            if not scanned:
                place = _Place(f"{folder}_{position}", False)
            elif not period or pipeline:
                place = _Place(folder, True)
            elif maxtext.scan_prefix:
                place = _place_after_prefix(index, count, period, maxtext.scan_prefix(config))
            else:
                place = _place_in_blocks(index, count, period, maxtext.scan_folders)
            places[group, index] = place
    return places


def _place_after_prefix(index: int, count: int, period: int, prefix: int) -> _Place:
    block, position = divmod(index - prefix, period)
    if 0 <= block < (count - prefix) // period:
        return _Place(f"scanned_blocks/layers_{position}", True)
    return _Place(f"layers_{index}", False)


def _place_in_blocks(index: int, count: int, period: int, folders: ScanFolders | None) -> _Place:
    block, position = divmod(index, period)
    if block == count // period:
        if folders and folders.stacks_remainder:
            return _Place(f"layers_remainder/{folders.local}", True)
        return _Place(f"layers_remainder/layers_{position}", False)
    if not folders:
        return _Place(f"layers/layers_{position}", True)
    if position == period - 1:
        return _Place(f"{folders.parent}/{folders.last}", True)
    return _Place(f"{folders.parent}/{folders.local}", True, inner=(period - 1,))


def match_tree(
    config: ModelConfig,
    found: Shapes,
    what: str,
    *,
    scan_axis: int | None = None,
    bias_is_param: bool = False,
    bias_optional: bool = False,
) -> dict[str, Stack]:
    """Detects the layout of a stored tree, and checks all of it. Its vocabulary may be padded.

    MaxText stacks a router bias on axis 0, unless it is an ordinary parameter.
    """
    found = {name: shape for name, shape in found.items() if 0 not in shape}
    idle = model_shapes(with_idle_indexers(config)).keys() - model_shapes(config).keys()
    if is_scanned(found) or idle & found.keys():
        config = with_idle_indexers(config)
    shapes = fusion.stored_shapes(model_shapes(config), found)
    for name, axis in VOCAB_AXES.items():
        if len(shape := found.get(name, ())) == 2 and shape[axis] >= (
            config.vocab.stored or config.vocab.size
        ):
            found[name] = (*shape[:axis], config.vocab.size, *shape[axis + 1 :])
    scanned = is_scanned(found)
    layouts = [
        _stacks(
            config, shapes, scanned, axis, axis if bias_is_param else 0, Pipeline.of(found, axis)
        )
        for axis in _scan_axes(config, found, scan_axis)
    ]
    if bias_optional and not any(is_router_bias(config, name) for name in found):
        layouts = [
            {name: stack for name, stack in layout.items() if not is_router_bias(config, name)}
            for layout in layouts
        ]
    expected = [{name: stack.shape(shapes) for name, stack in each.items()} for each in layouts]
    if len(layouts) == 2 and layouts[0] != layouts[1] and expected[0] == expected[1] == found:
        raise WeightsError(f"{what} fits a scan on axis 0 and on axis 1. Set param_scan_axis.")
    best = max(range(len(layouts)), key=lambda i: len(expected[i].items() & found.items()))
    require_match(found, expected[best], what)
    return layouts[best]


def _scan_axes(config: ModelConfig, found: Shapes, given: int | None) -> list[int]:
    """Returns the scan axes worth trying. On a wrong one, a stage seems to have `embed` layers."""
    if given not in (None, 0, 1):
        raise ConfigError(f"param_scan_axis={given} is not implemented. Only 0 and 1 are.")
    if given is not None:
        return [given]
    pipelines = {axis: Pipeline.of(found, axis) for axis in (SCAN_AXIS, 0)}
    fitting = [
        axis
        for axis, pipeline in pipelines.items()
        if not pipeline or pipeline.num_layers <= len(config.layers)
    ]
    return fitting or [SCAN_AXIS]
