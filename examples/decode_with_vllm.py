"""Completes one prompt through vLLM. Arguments are keywords of `decode_with_vllm`:

./run python examples/decode_with_vllm.py prompt="The capital of France is" max_target_length=32
"""

import sys

from maxtext_vllm import decode_with_vllm

if __name__ == "__main__":
    keywords = dict(argument.split("=", 1) for argument in sys.argv[1:])
    print(decode_with_vllm(**{"hf_model_name": "HuggingFaceTB/SmolLM2-135M-Instruct", **keywords}))
