"""LoRA on the device: adapters for each token, and the projections that a trainer adapts."""
