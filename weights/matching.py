"""Checks a checkpoint's names and shapes against a model's."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import Shapes

logger = logging.getLogger(__name__)


def with_own_head(config: ModelConfig, where: object) -> ModelConfig:
    logger.info(
        "config.json ties the head to the embedding, but %s stores another. As in transformers, "
        "the stored head is used.",
        where,
    )
    return replace(config, vocab=replace(config.vocab, tied=False))


def require_match(found: Shapes, expected: Shapes, what: str) -> None:
    """Raises unless the shapes match. One error names what is missing, extra and misshapen."""
    misshapen = (
        f"{name} is {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in found and tuple(found[name]) != shape
    )
    faults = [
        _listed("Missing", expected.keys() - found.keys()),
        _listed("Unexpected", found.keys() - expected.keys()),
        _listed("Misshapen", misshapen),
    ]
    if not any(faults):
        return
    if _kinds(found) - _kinds(expected):
        advice = (
            "The unexpected names are not this family's, or are of a layout that maxtext-vllm does "
            "not read."
        )
    else:
        advice = "Check that the weights are whole, and of the model that config.json describes."
    raise WeightsError(f"{what} does not fit the model.{''.join(faults)}\n{advice}")


def _kinds(names: Iterable[str]) -> set[str]:
    """Returns the names without layer and expert numbers, which a wrong config.json changes."""
    return {re.sub(r"\d+", "", name) for name in names}


def _listed(title: str, names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f"; and {len(ordered) - most} more" if len(ordered) > most else ""
    return f"\n  {title}: {'; '.join(ordered[:most])}{more}" if ordered else ""
