"""Checks vLLM's flags, and turns them into our settings, devices and weights."""
