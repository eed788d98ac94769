"""On a mesh that spans hosts, each host runs an engine of its own, and all must step alike."""

import hashlib
from typing import Any

import numpy as np
from jax.sharding import Mesh

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils.placement import from_every_host


def check_config(rollout_config: Any, mesh: Mesh) -> None:
    if not mesh.is_multi_process:
        return
    if rollout_config.seed is None and rollout_config.temperature:
        raise ConfigError(
            "The rollout's mesh spans hosts, and with no seed each would sample other tokens. Set "
            "RolloutConfig.seed, to the same value on every host."
        )
    if rollout_config.rollout_vllm_server_mode:
        raise ConfigError(
            "The rollout's mesh spans hosts, whose threads would not arrive in one order. Unset "
            "rollout_vllm_server_mode, and put the prompts in one call."
        )


def require_same_call(mesh: Mesh, rows: list[list[int]], options: list[dict[str, Any]]) -> None:
    """Raises on every host unless all were given the same prompts and options.

    Otherwise shards of different prompts would be summed, and nothing would show it.
    """
    if not mesh.is_multi_process:
        return
    # Greedy rows may have no seed in common.
    settings = [each if each.get("temperature") else each | {"seed": None} for each in options]
    text = repr((rows, [sorted(each.items()) for each in settings]))
    digest = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint32)
    if (from_every_host(mesh, digest) != digest).any():
        raise ValueError(
            "The hosts of the rollout's mesh were given different calls. Give each the same "
            "prompts and seed, in the same order, from one thread."
        )
