"""Makes a mesh from vLLM's parallelism flags, and the `sharding_strategy` that Tunix sends."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.config import gpus, tpus
from maxtext_vllm.adapters.vllm.config.settings import additional, section
from maxtext_vllm.config.schema import whole_experts
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from maxtext_vllm.adapters.vllm.distributed.meeting import Hosts

_AXES = ("data", "expert", "tensor")
_WHOLE_EXPERTS = "enable_expert_parallel"
_KEYS = (
    *(f"{axis}_parallelism" for axis in _AXES),
    "device_indexes",
    "enable_dp_attention",
    _WHOLE_EXPERTS,
)


def _strategy(vllm_config: VllmConfig) -> Mapping[str, Any]:
    sharding = additional(vllm_config).get("sharding") or {}
    strategy = section(sharding, "sharding", ("sharding_strategy",)).get("sharding_strategy") or {}
    return section(strategy, "sharding_strategy", _KEYS)


def asks_for_dp_attention(vllm_config: VllmConfig) -> bool:
    return bool(_strategy(vllm_config).get("enable_dp_attention"))


def mesh_sizes(vllm_config: VllmConfig) -> dict[str, int]:
    """Returns the sizes of one engine's mesh. vLLM's `--data-parallel-size` counts engines."""
    strategy = _strategy(vllm_config)
    flag = vllm_config.parallel_config.tensor_parallel_size
    sizes = {axis: strategy.get(f"{axis}_parallelism", 1) for axis in _AXES}
    for axis, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ConfigError(f"{axis}_parallelism must be a whole number from 1, not {size!r}.")
    if flag > 1 and strategy.get("tensor_parallelism", flag) != flag:
        raise ConfigError("--tensor-parallel-size and tensor_parallelism differ. Drop one.")
    sizes["tensor"] = max(flag, sizes["tensor"])
    if strategy.get(_WHOLE_EXPERTS):
        sizes["expert"], sizes["tensor"] = whole_experts(sizes["expert"], sizes["tensor"])
    return sizes


def fold_expert_flag(vllm_config: VllmConfig) -> dict[str, int]:
    """Moves `--enable-expert-parallel` into the sharding strategy, and returns the mesh's sizes.

    vLLM is told of no experts, so it must not see the flag.
    """
    if vllm_config.parallel_config.enable_expert_parallel:
        vllm_config.parallel_config.enable_expert_parallel = False
        sharding = {"sharding_strategy": {**_strategy(vllm_config), _WHOLE_EXPERTS: True}}
        vllm_config.additional_config = {**additional(vllm_config), "sharding": sharding}
    sizes = mesh_sizes(vllm_config)
    parallel = vllm_config.parallel_config
    uncounted = math.prod(sizes.values()) > parallel.tensor_parallel_size
    if uncounted and parallel.data_parallel_size > 1 and gpus.expects_gpu():
        raise ConfigError(
            "vLLM gives each replica --tensor-parallel-size GPUs. Use that flag, with "
            "--enable-expert-parallel for experts, in place of the sharding_strategy."
        )
    return sizes


def engine_mesh(vllm_config: VllmConfig) -> "Mesh":
    import jax

    from maxtext_vllm.sharding import serving_mesh

    sizes = mesh_sizes(vllm_config)
    count = math.prod(sizes.values())
    ids = _strategy(vllm_config).get("device_indexes")
    parallel = vllm_config.parallel_config
    # vLLM assigns ids only to replicas, whose own config says that they are alone.
    if host.on_tpu() and parallel.assigned_physical_gpu_ids is not None:
        tpus.select_chips(parallel.data_parallel_rank_local or 0, count)
    if gpus.select_gpus(parallel.assigned_physical_gpu_ids, count, ids):
        ids = list(range(len(ids or ())))
    gpus.start_jax(vllm_config.cache_config.gpu_memory_utilization, len(ids) if ids else count)
    if ids is None:
        return serving_mesh(jax.local_devices(), **sizes)
    by_id = {device.id: device for device in jax.local_devices()}
    gpus.check_indexes(ids, list(by_id))
    data = -1 if sizes["data"] == 1 else sizes["data"]  # Devices left over share the tokens.
    return serving_mesh([by_id[id_] for id_ in ids], **sizes | {"data": data})


def mesh_over_hosts(vllm_config: VllmConfig, hosts: "Hosts") -> "Mesh":
    from maxtext_vllm.sharding import serving_mesh

    if "device_indexes" in _strategy(vllm_config):
        raise ConfigError("device_indexes are one host's. Use --device-ids on each host.")
    sizes = mesh_sizes(vllm_config)
    count = math.prod(sizes.values())
    per_host = count // hosts.place.hosts_per_engine
    assigned = vllm_config.parallel_config.assigned_physical_gpu_ids
    gpus.select_gpus(assigned, per_host, None, dedicated=True)
    hosts.join_jax()
    gpus.start_jax(vllm_config.cache_config.gpu_memory_utilization, count)
    return serving_mesh(hosts.devices(per_host), **sizes)
