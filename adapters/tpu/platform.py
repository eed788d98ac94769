"""The vLLM platform on a TPU, which hands each model to our worker or to tpu-inference's.

vLLM chooses its platform before it knows the model, so this one is tpu-inference's. A model that we
lack is left to that, as if this package were not installed.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from tpu_inference import envs
from tpu_inference.platforms.tpu_platform import TpuPlatform

from maxtext_vllm.adapters.tpu import runner_flags
from maxtext_vllm.adapters.vllm.environment import uses_tpu_inference
from maxtext_vllm.adapters.vllm.platform import MaxTextPlatform, check_model, use_scheduler
from maxtext_vllm.backends import tpu
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class MaxTextTpuPlatform(TpuPlatform):
    serves_maxtext = True
    scores_prompts = True

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """Returns the dtypes that `--dtype auto` may choose. The kernels have no float16."""
        return [torch.bfloat16, torch.float32] if _our_worker() else list(super().supported_dtypes)

    def is_sleep_mode_available(self) -> bool:
        return hooks.is_active()

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        """Returns the id unchanged for our worker, and otherwise as tpu-inference maps it.

        vLLM takes each entry of TPU_VISIBLE_CHIPS for one device. Our replicas read it again.
        """
        return (
            device_id if _our_worker() else int(super().device_id_to_physical_device_id(device_id))
        )

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        super().pre_register_and_update(parser)
        MaxTextPlatform.pre_register_and_update(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from maxtext_vllm.adapters.vllm.config.model import is_ours

        if vllm_config.model_config is None:
            return
        if not is_ours(vllm_config):
            hooks.set_active(False)  # An engine's own process learns it only here.
            super().check_and_update_config(vllm_config)
            return
        if envs.MODEL_IMPL_TYPE not in ("auto", "flax_nnx"):
            raise ConfigError("MODEL_IMPL_TYPE would serve another model than MaxText's. Unset it.")
        if not uses_tpu_inference():
            _fit_our_worker(vllm_config)
            MaxTextPlatform.check_and_update_config(vllm_config)
            return
        check_model(vllm_config)
        runner_flags.check_flags(vllm_config)
        runner_flags.name_our_model(vllm_config.model_config)
        use_scheduler(vllm_config, "tpu.scheduler")
        cls.scores_prompts = runner_flags.can_score_prompts(vllm_config)
        super().check_and_update_config(vllm_config)
        runner_flags.check_sharding(vllm_config.sharding_config)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if not _runs_in_our_worker(vllm_config):
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        if _our_worker():
            MaxTextPlatform.validate_request(processed_inputs, params)
        elif hooks.is_active():
            runner_flags.check_request(params, cls.scores_prompts)
        else:
            super().validate_request(processed_inputs, params)


@functools.cache
def register() -> None:
    from maxtext_vllm.adapters.tpu import model

    model.register()


def _our_worker() -> bool:
    """Returns whether our worker runs the engine that was configured last.

    It serves the hooks that are given no config.
    """
    return hooks.is_active() and not uses_tpu_inference()


def _runs_in_our_worker(vllm_config: "VllmConfig") -> bool:
    from maxtext_vllm.adapters.vllm.config.model import is_ours

    return is_ours(vllm_config) and not uses_tpu_inference()


def _fit_our_worker(vllm_config: "VllmConfig") -> None:
    parallel = vllm_config.parallel_config
    if envs.TPU_MULTIHOST_BACKEND:
        raise ConfigError(
            "TPU_MULTIHOST_BACKEND is for tpu-inference's worker. Unset it, and use --nnodes or "
            "--distributed-executor-backend ray."
        )
    if parallel.nnodes > 1 and parallel.data_parallel_size_local > 1:
        raise ConfigError(
            "With --nnodes a process takes all of its host's TPU chips, so a host has at most one "
            "replica. Lower --data-parallel-size, and raise --tensor-parallel-size."
        )
    if not vllm_config.cache_config.user_specified_block_size:
        vllm_config.cache_config.block_size = tpu.page_size(
            vllm_config.model_config.max_model_len, vllm_config.scheduler_config.max_num_seqs
        )
