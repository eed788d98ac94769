"""A back end for each kind of device: its kernels, and how a step is cut into programs."""
