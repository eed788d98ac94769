"""`maxtext-vllm train-rl`: from MaxText's RL settings to a run of Tunix's learner."""
