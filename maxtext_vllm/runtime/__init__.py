"""How a model is served: its weights, its KV cache, the forward pass and the sampler."""
