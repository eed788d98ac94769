"""Where each weight lies in one of MaxText's trees: scanned or not, in a checkpoint or live."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.source import Shapes, model_shapes
from maxtext_vllm.transformer import EMBEDDING, HEAD
from maxtext_vllm.weights.matching import require_match

SCAN_AXIS = 1
VOCAB_AXES = {EMBEDDING: 0, HEAD: 1}

_ROOTS = ("decoder", "token_embedder")
_LAYER = re.compile(r"decoder/(\w*layers)_(\d+)/(.*)")
_STACK = re.compile(r"decoder/(\w*layers|layers_remainder)/")


class Stack(NamedTuple):
    """A stored array: the weights at `paths`, stacked on `axis`; or one weight, with no axis."""

    paths: tuple[str, ...]
    axis: int | None

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        one = shapes[self.paths[0]]
        return one if self.axis is None else (*one[: self.axis], len(self.paths), *one[self.axis :])


def tree_path(keys: Sequence[str]) -> str | None:
    """A leaf's path without the wrappers that writers add. None for what is not the model's.

    That is the optimizer, step counts, random-number state, and towers that text does not use.
    """
    if keys[0] == "params" and len(keys) > 2 and keys[1] not in _ROOTS:
        keys = keys[2:]  # A training state's parameters, then a collection's name.
    elif keys[0] in ("params", "model", "MoEBiasVar"):
        keys = keys[1:]
    if keys and keys[0] == "base":
        keys = keys[1:]
    if len(keys) > 1 and keys[-1] in ("value", ".value"):
        keys = keys[:-1]
    unused = ("opt_state", "optimizer", "step", "nnx_aux", "vision_encoder", "mtp_block")
    if not keys or keys[0] in unused or "rngs" in keys:
        return None
    return re.sub(r"^(decoder/\w*layers)/(\d+)/", r"\1_\2/", "/".join(keys))


def is_scanned(paths: Iterable[str]) -> bool:
    return any(_STACK.match(path) for path in paths)


def is_router_bias(config: ModelConfig, path: str) -> bool:
    """Whether this is a bias that only picks experts, which MaxText keeps apart from `Param`s."""
    suffix = family_of(config).maxtext.router_bias
    return suffix is not None and path.endswith(suffix)


def stacks(config: ModelConfig, axis: int | None, bias_axis: int = 0) -> dict[str, Stack]:
    """The tree that MaxText keeps, scanned on `axis` or unscanned, largest arrays first."""
    shapes = model_shapes(config)
    if axis is None:
        return {path: Stack((path,), None) for path in shapes}
    period = family_of(config).maxtext.scan_period
    members: dict[str, dict[int | None, str]] = collections.defaultdict(dict)
    for path in shapes:
        if not (match := _LAYER.fullmatch(path)):
            members[path][None] = path
            continue
        group = match[1]
        index = int(match[2])
        rest = match[3]
        if not period:
            members[f"decoder/{group}/{rest}"][index] = path
        elif index // period < len(config.layers) // period:
            members[f"decoder/layers/layers_{index % period}/{rest}"][index] = path
        else:
            members[f"decoder/layers_remainder/layers_{index % period}/{rest}"][None] = path
    return {
        name: Stack(
            tuple(paths[index] for index in sorted(paths, key=lambda index: index or 0)),
            None if None in paths else bias_axis if is_router_bias(config, name) else axis,
        )
        for name, paths in members.items()
    }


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
    shapes = model_shapes(config)
    found = {name: shape for name, shape in found.items() if 0 not in shape}
    for name, axis in VOCAB_AXES.items():
        if len(shape := found.get(name, ())) == 2 and shape[axis] >= (
            config.vocab.stored or config.vocab.size
        ):
            found[name] = (*shape[:axis], config.vocab.size, *shape[axis + 1 :])
    axes: list[int | None] = [None]
    if is_scanned(found):
        axes = [SCAN_AXIS, 0] if scan_axis is None else [scan_axis]
    layouts = [stacks(config, axis, (axis or 0) if bias_is_param else 0) for axis in axes]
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
