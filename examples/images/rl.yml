# SmolVLM-256M-Instruct learns which parts pass inspection. From the top of the repository:
#
#   ./run python examples/images/parts.py parts
#   ./run maxtext-vllm train-rl examples/images/rl.yml

hf_model_name: HuggingFaceTB/SmolVLM-256M-Instruct
base_output_directory: runs
run_name: parts

dataset_name: parts/train.jsonl
eval_dataset_name: parts/test.jsonl
mm_processor_kwargs:
  do_image_splitting: false  # One tile for each image, and not 17.
reward_functions_path: examples/images/parts.py
reward_functions: correct

batch_size: 8
num_batches: 4
num_epoch: 3
rl:
  num_generations: 8
  grpo_beta: 0.0
learning_rate: 5e-6
gradient_clipping_threshold: 1.0

max_prefill_predict_length: 96
max_target_length: 97  # An answer is one token.
decode_sampling_temperature: 1.0

eval_batch_size: 32
num_test_batches: 1
eval_interval: -1
eval_make_lst: true
max_num_checkpoints_to_keep: 1
