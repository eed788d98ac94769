"""The worker, which runs the steps that vLLM schedules."""
