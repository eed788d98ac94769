"""Checked reading of config.json, as transformers 4 or 5 writes it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from maxtext_vllm.errors import ConfigError

_REQUIRED: Any = object()


class Fields:
    """A mapping whose getters check types. `defaults` stand in for absent fields."""

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        prefix: str = "",
    ) -> None:
        self.values = {**(defaults or {}), **values}
        self._defaults = defaults or {}
        self._prefix = prefix

    def without(self, *names: str) -> "Fields":
        kept = {name: value for name, value in self.values.items() if name not in names}
        return Fields(kept, self._defaults, self._prefix)

    def within(self, name: str, /, **defaults: Any) -> "Fields":
        """Returns the fields of the object under `name`."""
        return Fields(self.mapping(name), defaults, f"{self._prefix}{name}.")

    def refuse(self, name: str, reason: str) -> NoReturn:
        value = f"is {self.values[name]!r}" if name in self.values else "is missing"
        raise ConfigError(f"config.json: {self._prefix}{name} {value}, but {reason}.")

    def get(self, name: str, default: Any = None) -> Any:
        """Returns a field's value, or its default. A null reads as an absent field."""
        candidates = (self.values.get(name), self._defaults.get(name))
        return next((value for value in candidates if value is not None), default)

    def count(self, name: str, default: int = _REQUIRED, *, least: int = 1) -> int:
        value = self.get(name, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 2**31:
            self.refuse(name, f"it must be a whole number from {least} to 2**31")
        return value

    def number(self, name: str, default: float = _REQUIRED) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(name, "it must be a positive number")
        return float(value)

    def optional_count(self, name: str) -> int | None:
        """Returns a count, or None. Here a null turns the feature off, whatever the default."""
        return self.count(name) if self.values.get(name) else None

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if self.values.get(name) else None

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            self.refuse(name, "it must be true or false")
        return value

    def mapping(self, name: str) -> Mapping[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, Mapping):
            self.refuse(name, "it must be an object")
        return value

    def choice[T](self, name: str, choices: Mapping[str, T], default: str = _REQUIRED) -> T:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, f"only these are implemented: {', '.join(choices)}")
        return choices[value]

    def only(self, name: str, value: object) -> None:
        """Refuses a field that would change the maths in a way that is not implemented."""
        if self.get(name, value) != value:
            self.refuse(name, f"that is not implemented: only {value!r} is")
