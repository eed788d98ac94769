"""The kernels that have been measured on a GPU, for Pallas's Triton back end.

JAX 0.12.2 has no such back end. Each has a port in `kernels/`, and this folder can go once those
have run as fast.
"""
