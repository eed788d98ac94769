"""Refuses to merge a trainer's LoRA into weights that the sampler rounds."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax.numpy as jnp

from maxtext_vllm.errors import ConfigError

if TYPE_CHECKING:
    from maxtext_vllm.runtime.weights.weight_preparer import WeightPreparer


def require_exact_merge(paths: Iterable[str], preparer: "WeightPreparer", remedy: str) -> None:
    """Raises unless the sampler keeps these kernels, and multiplies by them, in float32.

    The trainer adds LoRA's product to the kernel's, and so keeps an update that rounding loses.
    """
    is_narrow = {preparer.dtype, preparer.weight_dtype} != {jnp.dtype(jnp.float32)}
    for path in sorted(paths):
        in_8_bits = preparer.settings.quantization and preparer.specs[path].matrices
        if is_narrow or in_8_bits:
            raise ConfigError(
                f"The sampler would merge the LoRA of {path} into 16 bits or fewer, which rounds "
                f"small updates away. {remedy}, or sample with dtype and weight_dtype float32 and "
                "no quantization."
            )
