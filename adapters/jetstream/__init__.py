"""JetStream's prefill, insert and generate, on the paged step. No vLLM or torch is imported."""
