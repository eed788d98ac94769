# The third stage of docs/tutorial.md.
hf_model_name: runs/dpo
dataset_name: data/rl.jsonl
base_output_directory: runs
run_name: rl

reward_functions_path: examples/post_training/counting.py
reward_functions: correct
batch_size: 8
num_batches: 20
rl:
  num_generations: 8
  grpo_beta: 0.0
learning_rate: 1e-5
gradient_clipping_threshold: 1.0
decode_sampling_temperature: 1.0
max_prefill_predict_length: 48
max_target_length: 53

eval_batch_size: 64
num_test_batches: 4
eval_interval: 0
