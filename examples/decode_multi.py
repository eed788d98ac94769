"""Interleaved inference with MaxEngine. Arguments are settings (docs/settings.md):

./run python examples/decode_multi.py num_streams=4 decode_sampling_strategy=weighted

Some streams are prefilled and inserted at once, and one more joins at each later step. The loop is
in adapters/jetstream/decode.py, and is a good start for one of your own.
"""

import sys

from maxtext_vllm import decode_multi, initialize

DEFAULTS = ["hf_model_name=HuggingFaceTB/SmolLM2-135M-Instruct", "max_target_length=32"]

if __name__ == "__main__":
    config = initialize([sys.argv[0], *DEFAULTS, *sys.argv[1:]])
    for stream, text in enumerate(decode_multi(config)):
        print(f"Stream {stream}: {config.prompt!r} -> {text!r}")
