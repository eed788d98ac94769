"""Kernels for NVIDIA GPUs, from Ampere on."""
