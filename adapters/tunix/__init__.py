"""The model as Tunix's trainer, and vLLM as its rollout."""

from maxtext_vllm.utils.versions import require_tested

require_tested("google-tunix")
