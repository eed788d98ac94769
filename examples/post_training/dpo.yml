# The second stage of docs/tutorial.md.
hf_model_name: runs/sft
dataset_name: data/dpo.jsonl
base_output_directory: runs
run_name: dpo

batch_size: 8
steps: 8
learning_rate: 4e-6
eval_steps: 8
dpo:
  dpo_beta: 0.5
