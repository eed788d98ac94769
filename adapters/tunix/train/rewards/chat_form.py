"""Learns whether a reward function takes texts, or messages as in TRL, from how it reads them.

Its signature cannot say. And a guess could be silently wrong: `len(completion)` runs on both.
"""

from collections.abc import Iterator
from typing import Any, NoReturn


class Watch:
    """Makes texts that behave as any other, but note when one is taken for a list of messages."""

    def __init__(self) -> None:
        self.wants_messages = False

    def text(self, value: str) -> str:
        text = _Text(value)
        text.watch = self
        return text


class _Text(str):
    watch: Watch

    def _mistaken(self) -> NoReturn:
        self.watch.wants_messages = True  # The function may catch the error.
        raise TypeError("This is a text, and not a message.")

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            self._mistaken()
        return self.watch.text(super().__getitem__(key))

    def __iter__(self) -> Iterator[str]:
        return map(self.watch.text, super().__iter__())

    def get(self, *key: Any) -> NoReturn:
        self._mistaken()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
