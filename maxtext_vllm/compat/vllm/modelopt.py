"""vLLM refuses most of ModelOpt's algorithms if it finds them in hf_quant_config.json alone.

It does so before any hook of ours, though we use none of its quantized layers. This can go when
`_normalize_quantization_config` knows every algorithm that vLLM's ModelOpt layers do.
"""

from typing import Any

from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks


def leave_algorithms_unchecked() -> None:
    @patch(ModelArchConfigConvertorBase, "get_quantization_config")
    def get(original: Any, self: Any) -> Any:
        try:
            return original(self)
        except ValueError:
            if not hooks.is_active():
                raise
            return None
