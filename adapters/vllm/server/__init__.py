"""vLLM's front ends, `vllm serve` and `vllm run-batch`: who may ask, and what is refused."""
