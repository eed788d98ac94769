"""TPUs, through tpu-inference."""
