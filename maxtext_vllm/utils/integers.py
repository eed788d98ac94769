"""Integer arithmetic on sizes, for Python's integers and for arrays."""

from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """Divides `a` by `b`, and rounds up."""
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
