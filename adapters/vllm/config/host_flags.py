"""Which executor vLLM's flags ask for. This imports little, since the front end calls it."""

from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.config.settings import REPLICAS, STOPS_AT_ONCE
from maxtext_vllm.compat.vllm.processes import headless
from maxtext_vllm.errors import ConfigError

_NODES = "maxtext_vllm.adapters.vllm.distributed.executor.HeadExecutor"
_FOLLOWER = "maxtext_vllm.adapters.vllm.distributed.follower.follow"
_RAY = "maxtext_vllm.adapters.vllm.distributed.ray_executor.RayHeadExecutor"
_GOODBYE_SECONDS = 10  # Several API servers may use some of it first.


def choose_executor(vllm_config: VllmConfig) -> None:
    parallel = vllm_config.parallel_config
    backend = parallel.distributed_executor_backend
    if backend in (_NODES, _RAY):
        return
    if parallel.node_rank >= parallel.nnodes:
        raise ConfigError(f"--node-rank {parallel.node_rank} needs a larger --nnodes.")
    if backend not in ("uni", "mp", "ray"):
        raise ConfigError(
            f"maxtext-vllm does not implement --distributed-executor-backend {backend}. Use mp or "
            "ray."
        )
    chosen = "uni"  # One process drives all of a host's devices.
    if parallel.nnodes > 1:
        chosen = _NODES
        replicas = {REPLICAS: parallel.data_parallel_size}  # Each engine is told that it is alone.
        vllm_config.additional_config = {**vllm_config.additional_config, **replicas}
        if parallel.node_rank_within_dp:
            headless.run_on_followers(_FOLLOWER)
    elif backend == "ray" and parallel.data_parallel_backend != "ray":
        chosen = _RAY
        if parallel.data_parallel_size > 1:
            raise ConfigError(
                "For replicas under Ray, use --data-parallel-backend ray. For replicas that each "
                "span hosts, use --nnodes."
            )
    parallel.distributed_executor_backend = chosen
    if is_distributed(vllm_config):
        _leave_time_for_goodbye(vllm_config)


def _leave_time_for_goodbye(vllm_config: VllmConfig) -> None:
    """Gives the engine a shutdown timeout, in which to tell its other hosts that it stops.

    With no timeout vLLM kills an engine at once, which its other hosts would take for a crash. The
    engine's own copy goes back to 0, so that it does not spend the time on its requests.
    """
    if not vllm_config.shutdown_timeout:
        vllm_config.shutdown_timeout = _GOODBYE_SECONDS
        vllm_config.additional_config = {**vllm_config.additional_config, STOPS_AT_ONCE: True}


def is_distributed(vllm_config: VllmConfig) -> bool:
    return bool(vllm_config.parallel_config.distributed_executor_backend in (_NODES, _RAY))
