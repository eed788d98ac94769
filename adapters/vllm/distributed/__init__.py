"""One engine on several hosts, with a process on each. vLLM's scheduler runs in the first."""
