"""Completes one prompt through a Tunix rollout. Arguments are settings (docs/settings.md):

./run python examples/decode_with_tunix.py prompt="What is the capital of France?"
"""

import sys

from maxtext_vllm import decode_with_tunix, initialize, load_model

DEFAULTS = ["hf_model_name=HuggingFaceTB/SmolLM2-135M-Instruct", "use_chat_template=true"]

if __name__ == "__main__":
    config = initialize([sys.argv[0], *DEFAULTS, *sys.argv[1:]])
    model = load_model(
        config.source,
        load_parameters_path=config.load_parameters_path,
        model_name=config.model_name,
        dtype=config.dtype,
    )
    print(decode_with_tunix(config, model, mesh=None))
