# SmolLM2-135M-Instruct learns to use a calculator. From the top of the repository:
#
#   ./run python examples/agent/calculator.py products.jsonl
#   ./run maxtext-vllm train-rl examples/agent/rl.yml

hf_model_name: HuggingFaceTB/SmolLM2-135M-Instruct
base_output_directory: runs
run_name: calculator

dataset_name: products.jsonl
use_chat_template: false
stop_strings: ["\n"]  # It ends a turn.

batch_size: 4
num_batches: 8
rl:
  env_class: examples/agent/calculator.py:Calculator
  num_generations: 8
  grpo_beta: 0.0
learning_rate: 2e-5
gradient_clipping_threshold: 1.0

max_prefill_predict_length: 56
max_target_length: 88
decode_sampling_temperature: 1.0

eval_sampling_strategy: as_in_training
generation_configs:
  as_in_training: {eval_temperature: 1.0, eval_top_k: 50}
eval_batch_size: 64
num_test_batches: 2
