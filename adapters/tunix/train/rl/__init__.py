"""`train-rl` and `evaluate`."""
