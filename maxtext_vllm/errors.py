"""The errors that bad input gets. Each names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting or a field of config.json is wrong, or asks for something not implemented."""


class WeightsError(ValueError):
    """A checkpoint or a trainer's state is damaged, or does not fit the model."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
