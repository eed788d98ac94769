"""Patches of how vLLM starts and ends its processes."""
