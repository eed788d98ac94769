"""The model as Tunix's trainer, and vLLM as its rollout."""

from maxtext_vllm.utils.versions import warn_if_untested

warn_if_untested("google-tunix")
