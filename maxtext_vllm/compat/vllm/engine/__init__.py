"""Patches of vLLM's engine and scheduler."""
