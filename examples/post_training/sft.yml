# The first stage of docs/tutorial.md.
hf_model_name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: data/sft.jsonl
base_output_directory: runs
run_name: sft

batch_size: 16
steps: 12
learning_rate: 1e-4
eval_steps: 4
