"""The errors that bad input gets. Each names the cause and the remedy."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class ConfigError(ValueError):
    """A setting or a field of config.json is wrong, or asks for something not implemented."""


class WeightsError(ValueError):
    """A checkpoint or a trainer's state is damaged, or does not fit the model."""


class OutOfPagesError(RuntimeError):
    """MaxEngine's KV cache is full. Nothing changed: free a slot or a prefix, and call again."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest spelling, or an empty string."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def optional_import(name: str) -> Any:
    """Imports a module of this package. If it needs a missing Tunix, the error has the remedy."""
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "tunix":
            raise
        raise ModuleNotFoundError(
            'This needs Tunix. Install the extra, with `pip install ".[tunix]"` in a clone. Its '
            "package is google-tunix, not tunix.",
            name=error.name,
        ) from None
