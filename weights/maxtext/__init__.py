"""Reads MaxText's checkpoints, and knows what MaxText computes from them."""
