"""The variables that vLLM must find set before it is imported."""

import os
from importlib.metadata import entry_points

from maxtext_vllm.compat.vllm.processes.forking import choose_start_method
from maxtext_vllm.compat.vllm.processes.orphans import end_children_with_their_parent
from maxtext_vllm.utils import host

TPU_WORKER = "MAXTEXT_VLLM_TPU_WORKER"

# VLLM_PLUGINS filters all of these. Endpoint plugins are left out, since naming one turns it on.
_GROUPS = ("general", "platform", "io_processor", "stat_logger")
_MEDIA_LIMITS = {
    "VLLM_MAX_IMAGE_PIXELS": 8192 * 8192,
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": 64,
    "VLLM_MEDIA_FETCH_MAX_RETRIES": 1,  # It counts the first try. Each further one waits longer.
}


def uses_tpu_inference() -> bool:
    """Returns whether tpu-inference's worker has been chosen to run our model, in place of ours."""
    return host.on_tpu() and os.environ.get(TPU_WORKER) == "tpu-inference"


def check_worker_choice() -> None:
    host.choice(TPU_WORKER, "maxtext", "tpu-inference")


def prepare_environment() -> None:
    """Keeps tpu-inference's plugin out unless there is a TPU, and settles how vLLM talks to us."""
    host.stay_off_the_network()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_MAX_N_SEQUENCES", "1024")  # Each is made before any is scheduled.
    for name, value in _MEDIA_LIMITS.items():
        os.environ.setdefault(name, str(value))
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") or "0"
    end_children_with_their_parent()
    if uses_tpu_inference():
        return
    if host.on_tpu():
        # The model may turn out to be one of tpu-inference's, which its plugin registers.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        return
    plugins = [point for group in _GROUPS for point in entry_points(group=f"vllm.{group}_plugins")]
    listed = os.environ.get("VLLM_PLUGINS")
    names = {point.name for point in plugins} if listed is None else {*listed.split(","), "maxtext"}
    names -= {point.name for point in plugins if point.module.startswith("tpu_inference")}
    os.environ["VLLM_PLUGINS"] = ",".join(sorted(filter(None, names)))
    choose_start_method()
