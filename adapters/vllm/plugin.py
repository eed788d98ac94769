"""The two entry points. vLLM calls them while it is being imported, so this imports little."""

import logging
import os
import re
from importlib.metadata import entry_points

from maxtext_vllm import host
from maxtext_vllm.adapters.vllm.forking import choose_start_method
from maxtext_vllm.versions import warn_if_untested

PLATFORM = "maxtext_vllm.adapters.vllm.platform.MaxTextPlatform"
TPU_PLATFORM = "maxtext_vllm.adapters.tpu.platform.MaxTextTpuPlatform"
TPU_WORKER = "MAXTEXT_VLLM_TPU_WORKER"

# VLLM_PLUGINS filters all of these. Endpoint plugins are left out, since naming one turns it on.
_GROUPS = ("general", "platform", "io_processor", "stat_logger")


def uses_tpu_inference() -> bool:
    """Whether tpu-inference's worker runs the model, rather than ours."""
    return host.on_tpu() and os.environ.get(TPU_WORKER) != "maxtext"


def prepare_environment() -> None:
    """For our worker: keeps tpu-inference's plugin out, and settles how vLLM talks to us."""
    host.stay_off_the_network()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_MAX_N_SEQUENCES", "1024")  # Each is made before any is scheduled.
    if uses_tpu_inference():
        return
    plugins = [point for group in _GROUPS for point in entry_points(group=f"vllm.{group}_plugins")]
    listed = os.environ.get("VLLM_PLUGINS")
    names = {point.name for point in plugins} if listed is None else {*listed.split(","), "maxtext"}
    names -= {point.name for point in plugins if point.module.startswith("tpu_inference")}
    os.environ["VLLM_PLUGINS"] = ",".join(sorted(filter(None, names)))
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") or "0"
    choose_start_method()


def platform() -> str:
    """Must not raise: vLLM would take that for a no, and fall back to the TPU."""
    prepare_environment()
    return TPU_PLATFORM if uses_tpu_inference() else PLATFORM


def register() -> None:
    """Makes `MaxTextForCausalLM` known to vLLM, and on a TPU to tpu-inference."""
    host.choice(TPU_WORKER, "tpu-inference", "maxtext")
    prepare_environment()
    warn_if_untested("vllm-tpu", "jax", "flax")
    logging.getLogger("vllm.entrypoints.serve.utils.api_utils").addFilter(_hide_token)
    if uses_tpu_inference():
        warn_if_untested("tpu-inference")
        from maxtext_vllm.adapters.tpu import model as tpu_model

        tpu_model.register()
    from maxtext_vllm.adapters.vllm import model

    model.register()


def _hide_token(record: logging.LogRecord) -> bool:
    """vLLM logs its arguments, and does not know of MaxText's key among them."""
    record.msg = re.sub(r"(?<='hf_access_token': ')[^']+", "***", record.getMessage())
    record.args = ()
    return True
