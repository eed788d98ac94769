"""How a model is served: its layout, the paged step, and the sampler."""
