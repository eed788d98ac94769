"""Datasets, from their files to prompts and tokens."""
