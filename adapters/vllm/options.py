"""The one rule for flags, sampling options and bodies: an option is never ignored."""

import dataclasses
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple, NoReturn

from vllm.exceptions import VLLMValidationError


class Refusal(NamedTuple):
    name: str
    remedy: str


@dataclasses.dataclass(frozen=True)
class Options:
    """Options that are honoured, harmless, or refused with a remedy. Others get `otherwise`."""

    honoured: Set[str]
    harmless: Set[str]
    refused: Mapping[str, str]
    otherwise: str

    def unheeded(self, names: Iterable[str]) -> list[Refusal]:
        """Returns those of the options that would have no effect, and so must not be set."""
        return [
            Refusal(name, self.refused.get(name, self.otherwise))
            for name in names
            if name not in self.honoured and name not in self.harmless
        ]


def refuse(name: str, reason: str) -> NoReturn:
    raise VLLMValidationError(f"{name} {reason}.", parameter=name)
