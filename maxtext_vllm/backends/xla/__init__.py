"""Every kernel's plain twin, in JAX alone. They run on any device."""
