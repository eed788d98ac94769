"""`train-sft`, `train-dpo` and `train-distill`."""
