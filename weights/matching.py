"""Checks a checkpoint's names and shapes against a model's."""

from collections.abc import Iterable

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.source import Shapes


def require_match(found: Shapes, expected: Shapes, what: str) -> None:
    """One error that names what is missing, extra and misshapen."""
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
    if any(faults):
        raise WeightsError(
            f"{what} does not fit the model.{''.join(faults)}\n"
            "Check that the weights and config.json are of the same model."
        )


def _listed(title: str, names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f"; and {len(ordered) - most} more" if len(ordered) > most else ""
    return f"\n  {title}: {'; '.join(ordered[:most])}{more}" if ordered else ""
