"""Simulated NVIDIA GPUs: a device node, and a driver library for the real `pynvml` to call."""

import subprocess
from pathlib import Path

GIB = 2**30
H100 = "NVIDIA H100 80GB HBM3"
# Each is a UUID, a name and a size in GiB.
FOUR_H100S = [(f"GPU-{digit * 8}-0000", H100, 80) for digit in "abcd"]
MIG_INSTANCES = [(f"MIG-{digit * 8}-0000", f"{H100} MIG 3g.40gb", 40) for digit in "ef"]

_DRIVER = """
#include <string.h>
struct Gpu { const char *uuid, *name; unsigned long long bytes; };
static Gpu gpus[] = {%(gpus)s {}};
static const unsigned cards = %(cards)d, instances = %(instances)d;
enum { INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6 };
extern "C" {
int sessions = 0;
int nvmlInitWithFlags(unsigned) { return %(failure)d ?: (++sessions, 0); }
int nvmlShutdown() { return --sessions, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = cards, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Gpu **gpu) {
  return i < cards ? (*gpu = gpus + i, 0) : INVALID;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **gpu) {
  for (*gpu = gpus; (*gpu)->uuid; ++*gpu) if (!strcmp((*gpu)->uuid, uuid)) return 0;
  return NOT_FOUND;
}
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) {
  return *count = gpu == gpus ? instances : 0, 0;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *, unsigned i, Gpu **gpu) {
  return *gpu = gpus + cards + i, 0;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned) { return strcpy(text, gpu->uuid), 0; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned) { return strcpy(text, gpu->name), 0; }
int nvmlDeviceGetMemoryInfo(Gpu *gpu, unsigned long long *total) {
  return gpu->bytes ? (*total = gpu->bytes, 0) : UNSUPPORTED;
}
}
"""


def build_driver(folder, cards=FOUR_H100S, instances=(), failure=0):
    """`instances` partition the first card. `failure` is the NVML error that its start gives."""
    rows = [f'{{"{uuid}", "{name}", {size * GIB}}},' for uuid, name, size in (*cards, *instances)]
    counts = {"cards": len(cards), "instances": len(instances), "failure": failure}
    library = Path(folder) / "libnvidia-ml.so.1"
    source = _DRIVER % {"gpus": "".join(rows), **counts}
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def machine_variables(folder, **driver):
    """For a process that `watch` is watching. CUDA itself is not simulated, and fails."""
    build_driver(folder, **driver)
    return {"LD_LIBRARY_PATH": str(folder), "WATCH_GPU_NODE": "1", "JAX_PLATFORMS": ""}
