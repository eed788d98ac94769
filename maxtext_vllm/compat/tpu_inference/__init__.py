"""Workarounds for tpu-inference's kernels and runner."""
