"""Records checkpoints that a release's own code writes.

With the release checked out in RELEASE, and from a folder outside this checkout:

    PYTHONPATH=RELEASE CHECKOUT/run python CHECKOUT/tests/release/record.py RELEASE
"""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
DATA = HERE.parent / "data" / "release"

# Tied, and with Llama 3.1's RoPE, so that a reader needs all that `convert` notes.
CONFIG = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def record_checkpoints(scratch):
    import numpy as np
    import training

    from maxtext_vllm import load_model
    from maxtext_vllm.adapters.cli.main import main
    from tests.helpers.models import random_model

    def convert(*arguments):
        assert main(["convert", *map(str, arguments)]) == 0

    def load(source, checkpoint=None):
        return load_model(DATA / source, load_parameters_path=checkpoint, dtype="float32")

    for folder in DATA.glob("*/"):
        shutil.rmtree(folder)
    original = random_model(scratch / "original", "llama", **CONFIG)
    convert(original, DATA / "scanned")
    convert(original, DATA / "unscanned", "--unscanned")
    convert(DATA / "scanned", DATA / "huggingface", "--load-parameters-path", DATA / "scanned")
    logits = {"huggingface": load("huggingface")(training.TOKENS)}
    for name in "scanned", "unscanned":
        logits[name] = load(name, DATA / name)(training.TOKENS)
    for name, start in ("tunix-huggingface", None), ("tunix-maxtext", DATA / "scanned"):
        model = load("huggingface", start)
        training.train(model, DATA / name, training.SAVED_STEPS)
        logits[name] = model(training.TOKENS)
        unbroken = load("huggingface", start)
        training.train(unbroken, scratch / name, training.SAVED_STEPS + 1)
        logits[f"{name}-resumed"] = unbroken(training.TOKENS)
    np.savez(DATA / "logits.npz", tokens=training.TOKENS, **logits)
    for marker in DATA.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax writes the folder's absolute path there, and never reads it.


if __name__ == "__main__":
    runpy.run_path(HERE.parent / "offline.py")["apply"]()
    os.environ["JAX_PLATFORMS"] = "cpu"
    import maxtext_vllm

    if not Path(maxtext_vllm.__file__).is_relative_to(Path(sys.argv[1]).resolve()):
        sys.exit(f"This would record {maxtext_vllm.__file__}. Put the release on PYTHONPATH.")
    with tempfile.TemporaryDirectory() as folder:
        record_checkpoints(Path(folder))
