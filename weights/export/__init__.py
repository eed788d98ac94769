"""Writes checkpoints and adapters."""
