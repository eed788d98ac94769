"""Native CPU kernels, called from inside the jitted step."""
