"""The `maxtext-vllm` command."""
