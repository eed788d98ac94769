"""Kernels in Triton, each with the JAX function that launches it.

A kernel's last parameter, `c`, is a dataclass of its constants. Triton keys its cache of compiled
kernels by their source and `repr(c)`, so these have fields and no methods.
"""
