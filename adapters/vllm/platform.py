"""The vLLM platform for our own worker: on a CPU or a GPU. A TPU's platform calls its hooks."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from maxtext_vllm.adapters.vllm.config.gpus import expects_gpu
from maxtext_vllm.adapters.vllm.log import share_log
from maxtext_vllm.adapters.vllm.server import command_line
from maxtext_vllm.compat.vllm import gpu_ids
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import nvidia

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_PACKAGE = "maxtext_vllm.adapters"


class MaxTextPlatform(Platform):
    _enum = PlatformEnum.OOT
    # These tell vLLM where torch's tensors live. The model's devices are JAX's affair.
    device_name = "cpu"
    device_type = "cpu"
    simple_compile_backend = "eager"
    ray_device_key = "GPU" if expects_gpu() else "CPU"
    device_control_env_var = "CUDA_VISIBLE_DEVICES" if expects_gpu() else "MAXTEXT_VLLM_NO_DEVICES"
    serves_maxtext = True

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """Returns what `--dtype auto` may choose. On a CPU 16 bits are slower, and less exact."""
        return [torch.bfloat16, torch.float16, torch.float32] if expects_gpu() else [torch.float32]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        if nvidia.expected():
            return nvidia.device_name(device_id)
        return "JAX GPU" if expects_gpu() else "JAX CPU"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """Returns an NVIDIA GPU's memory in bytes, by which vLLM chooses its batch sizes.

        On any other device it raises, and vLLM takes its smallest.
        """
        if not nvidia.expected():
            raise NotImplementedError
        return nvidia.total_memory(device_id)

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id: str) -> int:
        return gpu_ids.to_id(device_id)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Does nothing: vLLM's torch kernels are not used."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Does nothing: any block size is served."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser:
            command_line.adapt(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Checks the config, and names our executor, worker and scheduler in it.

        vLLM calls this again in the engine's process, on the config that the first call left.
        """
        # Not at the top: vLLM resolves its platform before its config module is whole.
        from vllm.config import CompilationMode

        from maxtext_vllm.adapters.vllm.config.host_flags import choose_executor
        from maxtext_vllm.adapters.vllm.kv_transfer.settings import choose_connector

        if (model_config := vllm_config.model_config) is None:
            return
        nvidia.require_plugin_installed()
        check_model(vllm_config)
        if model_config.original_max_model_len is None:
            # As with `--max-model-len auto`: a context too long for this machine is cut to fit.
            model_config.original_max_model_len = -1

        parallel = vllm_config.parallel_config
        choose_executor(vllm_config)
        choose_connector(vllm_config)
        parallel.worker_cls = _ours(
            "--worker-cls", parallel.worker_cls, "vllm.worker.worker.MaxTextWorker"
        )
        use_scheduler(vllm_config, "vllm.scheduler")
        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from maxtext_vllm.adapters.vllm.server import refusals

        refusals.check_options(params)


def check_model(vllm_config: "VllmConfig") -> None:
    """Checks the flags, the model and the MaxText settings, whichever worker is to run them."""
    from maxtext_vllm.adapters.vllm.config import (
        engine_flags,
        model,
        pooling_models,
        settings,
        speculative_flags,
    )
    from maxtext_vllm.weights.maxtext.overrides import checked_config

    share_log()
    engine_flags.check_flags(vllm_config)
    pooling_models.check_pooler(vllm_config)
    speculative_flags.check(vllm_config)
    engine = settings.engine_settings(vllm_config)
    checked_config(model.config_values(vllm_config.model_config), engine)
    if engine.dtype:
        vllm_config.model_config.dtype = getattr(torch, engine.dtype)


def use_scheduler(vllm_config: "VllmConfig", module: str) -> None:
    config = vllm_config.scheduler_config
    kind = "AsyncScheduler" if config.async_scheduling else "Scheduler"
    config.scheduler_cls = _ours("--scheduler-cls", config.scheduler_cls, f"{module}.{kind}")


def _ours(flag: str, given: object, name: str) -> str:
    if given not in (None, "auto") and not str(given).startswith(_PACKAGE):
        raise ConfigError(f"maxtext-vllm does not implement {flag}. Drop it.")
    return f"{_PACKAGE}.{name}"
