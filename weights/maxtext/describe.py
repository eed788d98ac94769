"""What a checkpoint's names and shapes say about its model, with no config.json."""

import dataclasses
import math
import re

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import FAMILIES
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.shapes import LayerShapes, Shape, Sizes
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.source import Shapes
from maxtext_vllm.weights.maxtext import fusion
from maxtext_vllm.weights.maxtext.pipelines import FOLDER, Pipeline
from maxtext_vllm.weights.maxtext.stacking import SCAN_AXIS, is_scanned

_IN_LAYER = re.compile(
    rf"decoder/((?:{FOLDER}|\w*layers\w*|scanned_blocks)"
    r"(?:/layers_\d+|/scanned_layers|/local_layers|/global_layer)?)/(.*)"
)
_FIRST_NORM = re.compile(r"(pre|post)_self_attention|input_layernorm")


@dataclasses.dataclass(frozen=True)
class Description:
    """What a checkpoint's names and shapes show of its model.

    `sizes` are under config.json's names. `scan_axis` is None for an unscanned tree. There are
    several `families` where they store the same tree, as a look-alike does.
    """

    families: tuple[Family, ...]
    scan_axis: int | None
    sizes: Sizes


def describe(shapes: Shapes, scan_axis: int | None = None) -> Description:
    families = _matching_families(shapes)
    if not families or EMBEDDING not in shapes:
        raise WeightsError(
            f"This is no supported MaxText model. It holds: {', '.join(list(shapes)[:6])}."
        )
    family = families[0]
    suffixes = family.maxtext.layer_suffixes
    vocab_size, embed_dim = shapes[EMBEDDING]
    axis = _scan_axis(shapes, embed_dim) if scan_axis is None else scan_axis
    try:
        layer_shapes = _layer_shapes(shapes, axis, suffixes[0])
        own_sizes = family.maxtext.sizes(layer_shapes)
    except KeyError as error:
        raise WeightsError(
            f"This looks like a {family.model_type} model, but its layers have no {error}."
        ) from None
    sizes: Sizes = {
        "vocab_size": vocab_size,
        "hidden_size": embed_dim,
        "num_hidden_layers": sum(layer_shapes.layer_counts.values()) * len(suffixes),
        "tie_word_embeddings": HEAD not in shapes,
        **own_sizes,
    }
    return Description(families, axis if is_scanned(shapes) else None, sizes)


def _matching_families(shapes: Shapes) -> tuple[Family, ...]:
    """Returns the families with the last registered marker that the tree has.

    A tree may also have the markers of the families that its own builds on, which come first.
    """
    marked: dict[tuple[str, str], list[Family]] = {}
    for family in FAMILIES.values():
        marked.setdefault((family.maxtext.marker, family.maxtext.second_marker), []).append(family)
    paths = [part for path in shapes for part in fusion.parts(path)]
    for markers, families in reversed(marked.items()):
        if all(any(marker in path for path in paths) for marker in markers):
            return tuple(families)
    return ()


def _scan_axis(shapes: Shapes, embed: int) -> int:
    """Returns the scan axis, from whether a stack of norms is [embed, layers] or [layers, embed].

    A tie goes to MaxText's default.
    """
    norms = (
        shape[-2:]
        for path, shape in shapes.items()
        if _FIRST_NORM.search(path) and _scan_axes(path) == 1
    )
    return SCAN_AXIS if next(norms, (embed,))[0] == embed else 0


def _layer_shapes(shapes: Shapes, scan_axis: int, suffix: str) -> LayerShapes:
    """Returns the shapes of a layer of each stack, without the scan axis or the names' `suffix`."""
    stacks: dict[str, dict[str, Shape]] = {}
    layer_counts: dict[str, int] = {}
    pipeline = Pipeline.of(shapes, scan_axis)
    for path, shape in shapes.items():
        match = _IN_LAYER.fullmatch(path)
        if not match or not path.endswith(
            ("kernel", "scale", "wi_0", "wi", "A_log", "fn", "alpha")
        ):
            continue
        stages = pipeline.stages if pipeline and FOLDER in path else ()
        count = math.prod(stages)
        shape = shape[len(stages) :]
        after = scan_axis + _scan_axes(path)
        layer_counts[match[1]] = count * math.prod(shape[scan_axis:after])
        weights = stacks.setdefault(match[1], {})
        weights[match[2].replace(suffix, "")] = shape[:scan_axis] + shape[after:]
    unfused = {name: fusion.unfused_shapes(weights) for name, weights in stacks.items()}
    return LayerShapes(unfused, layer_counts)


def _scan_axes(path: str) -> int:
    in_blocks = is_scanned([path]) and "remainder" not in path
    return in_blocks + ("/local_layers/" in path) or int("/scanned_layers/" in path)
