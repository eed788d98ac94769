"""The two entry points. vLLM calls them while it is being imported, so this imports little."""

import os
from importlib.metadata import entry_points
from pathlib import Path

PLATFORM = "maxtext_vllm.adapters.vllm.platform.MaxTextPlatform"

# VLLM_PLUGINS filters all of these. Endpoint plugins are left out, since naming one turns it on.
_GROUPS = ("general", "platform", "io_processor", "stat_logger")
_TPU_PCI_IDS = {
    "0x0027",
    "0x0056",
    "0x005e",
    "0x0062",
    "0x0063",
    "0x006f",
    "0x0076",
    "0x007c",
    "0x0083",
}


def on_tpu() -> bool:
    """From the PCI bus, since starting JAX here would claim the chips."""
    platforms = os.environ.get("JAX_PLATFORMS", "").lower()
    if "proxy" in platforms:
        return True
    if platforms and "tpu" not in platforms:
        return False
    return any(
        vendor.read_text().strip() == "0x1ae0"
        and vendor.with_name("device").read_text().strip() in _TPU_PCI_IDS
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


def prepare_environment() -> None:
    """Off TPU: keeps tpu-inference out, and settles how vLLM talks to our worker."""
    if on_tpu():
        return
    plugins = [point for group in _GROUPS for point in entry_points(group=f"vllm.{group}_plugins")]
    listed = os.environ.get("VLLM_PLUGINS")
    names = {point.name for point in plugins} if listed is None else {*listed.split(","), "maxtext"}
    names -= {point.name for point in plugins if point.module.startswith("tpu_inference")}
    os.environ["VLLM_PLUGINS"] = ",".join(sorted(filter(None, names)))
    for name, value in {
        # Should tpu-inference be imported anyway, it asks a cloud metadata server for each of
        # these that is unset, with no time-out.
        "TPU_NAME": "none",
        "TPU_ACCELERATOR_TYPE": "none",
        "TPU_WORKER_ID": "0",
        "TPU_SKIP_MDS_QUERY": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork hangs if the parent has used JAX.
    }.items():
        if not os.environ.get(name):
            os.environ[name] = value


def platform() -> str | None:
    """Claims every machine that has no TPU."""
    prepare_environment()
    return None if on_tpu() else PLATFORM


def register() -> None:
    """Makes `MaxTextForCausalLM` known to vLLM."""
    prepare_environment()
    if not on_tpu():
        from maxtext_vllm.adapters.vllm import model

        model.register()
