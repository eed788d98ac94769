"""Remembers, while a layer is traced, that an array is a sum whose terms can be had instead.

A product of few rows is split along its depth, and a token has a term from each of its experts. A
kernel that reads the terms saves the launch that would add them. XLA drops a sum that nothing uses.
"""

import weakref
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import sum_of_terms

type Terms = Float[Array, "rows terms width"]

_SOURCES: dict[int, Callable[[], Terms]] = {}


def remembered(total: Array, source: Callable[[], Terms]) -> Array:
    _SOURCES[id(total)] = source
    weakref.finalize(total, _SOURCES.pop, id(total), None)
    return total


def source_of(total: Array) -> Callable[[], Terms] | None:
    return _SOURCES.get(id(total))


def summed(terms: Terms, dtype: jnp.dtype) -> Float[Array, "rows width"]:
    total = sum_of_terms(terms, dtype)
    return remembered(total, lambda: terms) if terms.shape[1] > 1 else total
