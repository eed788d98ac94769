"""Workarounds for JAX and XLA."""
