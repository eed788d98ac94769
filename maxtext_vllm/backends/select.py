"""Which back end a device gets. Each is imported only then, since Pallas is slow to import."""

import functools
import logging
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from maxtext_vllm.backends.base import GPU_SETTING, TPU_SETTING, Backend
from maxtext_vllm.backends.cpu import library, matmul
from maxtext_vllm.backends.cpu.backend import CpuBackend, CpuTrainingBackend
from maxtext_vllm.utils import host

logger = logging.getLogger(__name__)


def training_backend(device: jax.Device) -> Backend:
    if device.platform == "cpu":
        return CpuTrainingBackend()
    if device.platform == "tpu" and _wants_tpu_kernels():
        from maxtext_vllm.backends.tpu.backend import TpuBackend

        return TpuBackend()
    if device.platform == "gpu":
        kernels: Any = host.choice(GPU_SETTING, "auto", "triton", "pallas", "xla")
        if kernels != "xla" and _runs_gpu_kernels(device):
            from maxtext_vllm.backends.gpu.backend import GpuBackend

            return GpuBackend.on(device, kernels)
    return Backend(device.platform)


def serving_backend(mesh: Mesh, dtype: jnp.dtype) -> Backend:
    device = mesh.devices.flat[0]
    one_cpu = device.platform == "cpu" and mesh.size == 1
    if one_cpu and dtype in matmul.DTYPES and library.available():
        return CpuBackend()
    if device.platform == "tpu" and _wants_tpu_kernels() and _runs_tpu_kernels(device):
        from maxtext_vllm.backends.tpu.backend import TpuServingBackend

        return TpuServingBackend.on(device)
    return training_backend(device)


def _wants_tpu_kernels() -> bool:
    return host.choice(TPU_SETTING, "pallas", "xla") == "pallas"


@functools.cache
def _runs_tpu_kernels(device: jax.Device) -> bool:
    if not re.match(r"TPU v[234]\b", device.device_kind):
        return True
    logger.warning(
        "tpu-inference's kernels need a TPU from v5 on, so plain XLA serves on this %s.",
        device.device_kind,
    )
    return False


@functools.cache
def _runs_gpu_kernels(device: jax.Device) -> bool:
    version = re.fullmatch(r"(\d+)\.\d+", device.compute_capability)  # AMD's is a name.
    if version and int(version[1]) >= 8:
        return True
    logger.warning(
        "The GPU kernels need an NVIDIA GPU from Ampere on, so plain XLA runs on this %s.",
        device.device_kind,
    )
    return False
