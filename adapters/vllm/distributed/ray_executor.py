"""Has Ray reserve the hosts, and start a follower on each but the head's own."""

import math
import os
import pickle
from typing import Any

import jax
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.executor.ray_utils import WORKER_SPECIFIC_ENV_VARS

from maxtext_vllm.adapters.vllm.config import gpus, parallel
from maxtext_vllm.adapters.vllm.distributed.executor import HeadExecutor
from maxtext_vllm.adapters.vllm.distributed.follower import follow
from maxtext_vllm.adapters.vllm.distributed.meeting import Hosts, Place, free_port
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host
from maxtext_vllm.utils.integers import cdiv

_SECONDS_TO_RESERVE = 45
_SECONDS_TO_START = 600  # Ray says sooner if one has failed.
_OUR_VARIABLES = ("MAXTEXT_VLLM_", "JAX_", "XLA_", "LIBTPU_INIT_ARGS")


class RayHeadExecutor(HeadExecutor):
    def _meet(self) -> Hosts:
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(runtime_env=self.parallel_config.ray_runtime_env)
        address = ray.util.get_node_ip_address()
        bundle, count = _bundles(math.prod(parallel.mesh_sizes(self.vllm_config).values()))
        patience = self.parallel_config.distributed_timeout_seconds or _SECONDS_TO_RESERVE
        self._reserved = _reserve(bundle, count, address, patience)
        port = free_port(address)
        places = [Place(address, port, r, count, count, _SECONDS_TO_START) for r in range(count)]
        config = pickle.dumps(self.vllm_config)
        self._followers = [self._run_at(each.rank, _follow, config, each) for each in places[1:]]
        if "GPU" in bundle:
            os.environ["CUDA_VISIBLE_DEVICES"] = ray.get(self._run_at(0, _visible_gpus))
        return Hosts(places[0], self._require_followers)

    def shutdown(self) -> None:
        super().shutdown()
        if ray.is_initialized():
            ray.util.remove_placement_group(self._reserved)

    def _run_at(self, rank: int, function: Any, *arguments: Any) -> Any:
        bundle = self._reserved.bundle_specs[rank]
        task = ray.remote(max_calls=1, max_retries=0)(function).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            resources={"TPU": bundle["TPU"]} if "TPU" in bundle else {},
            runtime_env={"env_vars": _variables()},
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._reserved, rank),
        )
        return task.remote(*arguments)

    def _require_followers(self) -> None:
        ended, _ = ray.wait(self._followers, timeout=0)
        try:
            ray.get(ended)
        except ray.exceptions.RayError as error:
            raise ConfigError(f"A follower did not start under Ray. {error}") from None


def _bundles(devices: int) -> tuple[dict[str, float], int]:
    """Returns the resources that each host gives, and how many hosts `devices` takes.

    All hosts are taken to be like this one.
    """
    kind = "GPU" if gpus.expects_gpu() else "TPU" if host.on_tpu() else "CPU"
    here = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
    has = max(jax.config.jax_num_cpu_devices, 1) if kind == "CPU" else node["Resources"].get(kind)
    if not has:
        raise ConfigError(f"Ray has no {kind} on this host. Run `vllm serve` on one that has.")
    each = host.tpu_chips().devices_each if kind == "TPU" else 1  # Ray counts chips.
    per_host = min(int(has) * each, devices)
    if devices % per_host:
        raise ConfigError(
            f"{devices} devices are not a whole number of hosts with {per_host} each. Change "
            "--tensor-parallel-size."
        )
    return {kind: 1 if kind == "CPU" else cdiv(per_host, each)}, devices // per_host


def _reserve(bundle: dict[str, float], count: int, address: str, patience: int) -> PlacementGroup:
    bundles = [bundle | {f"node:{address}": 0.001}, *[bundle] * (count - 1)]
    reserved = ray.util.placement_group(bundles, strategy="SPREAD")
    if not reserved.wait(patience):
        ray.util.remove_placement_group(reserved)
        raise ConfigError(
            f"Waited {patience} s in vain for Ray to find {count} hosts with {bundle} free, this "
            "one among them. See `ray status`. To wait longer, raise --distributed-timeout-seconds."
        )
    return reserved


def _variables() -> dict[str, str]:
    ours = {name for name in os.environ if name.startswith(_OUR_VARIABLES)}
    names = get_env_vars_to_copy(WORKER_SPECIFIC_ENV_VARS, ours, destination="followers")
    return {name: os.environ[name] for name in names & os.environ.keys()}


def _visible_gpus() -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]


def _follow(config: bytes, place: Place) -> None:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    follow(pickle.loads(config), place)
