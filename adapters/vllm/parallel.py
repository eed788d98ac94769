"""From vLLM's parallelism flags, and the `sharding_strategy` that Tunix sends, to a mesh."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.settings import additional, section
from maxtext_vllm.errors import ConfigError

if TYPE_CHECKING:
    from jax.sharding import Mesh

_AXES = ("data", "expert", "tensor")
_KEYS = (*(f"{axis}_parallelism" for axis in _AXES), "device_indexes", "enable_dp_attention")


def _strategy(vllm_config: VllmConfig) -> Mapping[str, Any]:
    sharding = additional(vllm_config).get("sharding") or {}
    strategy = section(sharding, "sharding", ("sharding_strategy",)).get("sharding_strategy") or {}
    return section(strategy, "sharding_strategy", _KEYS)


def mesh_sizes(vllm_config: VllmConfig) -> dict[str, int]:
    """Of one engine. vLLM's `--data-parallel-size` counts engines."""
    strategy, parallel = _strategy(vllm_config), vllm_config.parallel_config
    if strategy.get("enable_dp_attention"):
        raise ConfigError("maxtext-vllm does not implement enable_dp_attention. Drop it.")
    flag = parallel.tensor_parallel_size
    sizes = {axis: strategy.get(f"{axis}_parallelism", 1) for axis in _AXES}
    for axis, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ConfigError(f"{axis}_parallelism must be a whole number from 1, not {size!r}.")
    if flag > 1 and strategy.get("tensor_parallelism", flag) != flag:
        raise ConfigError("--tensor-parallel-size and tensor_parallelism differ. Drop one.")
    sizes["tensor"] = max(flag, sizes["tensor"])
    if parallel.enable_expert_parallel and sizes["expert"] == 1:
        # As in vLLM: the same devices hold whole experts, and still share the heads.
        sizes["expert"], sizes["tensor"] = sizes["tensor"], 1
    return sizes


def engine_mesh(vllm_config: VllmConfig) -> "Mesh":
    import jax

    from maxtext_vllm.sharding import serving_mesh

    sizes, devices = mesh_sizes(vllm_config), jax.local_devices()
    if (ids := _strategy(vllm_config).get("device_indexes")) is not None:
        by_id = {device.id: device for device in devices}
        if not ids or len(set(ids)) != len(ids) or not set(ids) <= by_id.keys():
            raise ConfigError(f"device_indexes {ids} must be distinct ids among {sorted(by_id)}.")
        # Devices beyond the sizes share the tokens.
        data = -1 if sizes["data"] == 1 else sizes["data"]
        return serving_mesh([by_id[id_] for id_ in ids], **sizes | {"data": data})
    count = sizes["data"] * sizes["expert"] * sizes["tensor"]
    first = count * (vllm_config.parallel_config.data_parallel_rank_local or 0)
    if devices[0].platform == "cpu" or len(devices) == count:  # Each replica sees only its own.
        first = 0
    if first and first + count > len(devices):
        raise ConfigError(
            f"This host's {len(devices)} devices are too few for its replicas of {count} each. "
            "Lower --data-parallel-size-local."
        )
    return serving_mesh(devices[first:], **sizes)
