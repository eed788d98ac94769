"""Configs and checkpoints, in and out."""
