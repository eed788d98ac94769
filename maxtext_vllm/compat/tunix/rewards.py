"""Gets rewards to Tunix's advantages as they were given.

Each part can go when Tunix mends its own:
- PPO adds the scores into zeros that have the dtype of the token ids, which drops their fractions.
- GRPO takes a group's mean in float32. Equal rewards then differ from it by a rounding error, and
  dividing by their deviation makes that error an advantage of up to 1.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxtext_vllm.compat.patch import patch, replace


@functools.cache
def keep_fractions() -> None:
    from tunix.rl.ppo import ppo_learner

    # The rewards are all that the module makes with `zeros_like`, in the middle of a long method.
    floating = {"zeros_like": functools.partial(jnp.zeros_like, dtype=jnp.float32)}
    replace(ppo_learner, "jnp", types.SimpleNamespace(**vars(jnp) | floating))


@functools.cache
def keep_ties() -> None:
    from tunix.rl import advantages

    @patch(advantages, "_grouped_valid_stats")
    def from_the_best(original: Callable[..., Any], rewards: Any, valid: Any, size: int) -> Any:
        """Subtracts each group's best reward, which changes no estimator's advantages."""
        groups = np.asarray(rewards, np.float64).reshape(-1, size)
        counted = np.asarray(valid, bool).reshape(groups.shape) & np.isfinite(groups)
        best = groups.max(axis=1, keepdims=True, where=counted, initial=np.finfo(np.float32).min)
        return original(np.where(counted, groups - best, np.nan), valid, size)
