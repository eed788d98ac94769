"""KV offload, and prefill apart from decode, through vLLM's KV connectors."""
