"""The model as Tunix's trainer, and vLLM as its rollout."""
