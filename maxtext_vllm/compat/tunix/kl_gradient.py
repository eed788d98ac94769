"""Gives Tunix's default KL penalty the gradient of the divergence that it estimates.

Its estimate is log p - log q at the sampled token. Differentiating that alone drops the reference,
and gives a gradient whose mean is 0, so the penalty is noise. The divergence's own gradient is the
estimate times the gradient of log p. This can go when Tunix's losses have that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from maxtext_vllm.compat.patch import patch


@functools.cache
def pull_towards_reference() -> None:
    from tunix.rl import common

    @patch(common, "compute_kl_divergence")
    def estimate(
        original: Callable[..., Any],
        per_token_logps: Any,
        ref_per_token_logps: Any,
        method: str = "low_var_kl",
        clamp_value: float | None = None,
    ) -> Any:
        value = original(per_token_logps, ref_per_token_logps, method, clamp_value)
        if method != "kl":
            return value
        fixed = jax.lax.stop_gradient(value)
        return fixed + fixed * (value - fixed)
