"""Lets `--enable-return-routed-experts` pass for a model that tells vLLM of no experts.

With experts, vLLM would keep replicas in lock step. This can go when it asks the platform instead.
"""

from typing import Any

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks


def leave_check_to_worker() -> None:
    from vllm.config import VllmConfig

    @patch(VllmConfig, "_verify_aux_output_compatibility")
    def verifying(verify: Any, self: Any) -> None:
        if not (self.aux_output_config.enabled and hooks.is_active()):
            verify(self)
            return
        sizes = self.model_config.model_arch_config
        told = sizes.num_experts
        sizes.num_experts = 1
        try:
            verify(self)
        finally:
            sizes.num_experts = told
