"""Reads and writes configs and checkpoints."""
