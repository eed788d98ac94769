"""Write tiny checkpoints and logits of the models that only MaxText 0.2.7 has in this form.

  python make_own.py OUT [NAME ...]

The tree that MaxText's model asks for is filled with random numbers, saved by its converter's
writer, loaded back by its from_pretrained, and run.
"""

import sys
import zlib
from pathlib import Path

import jax
import make
import numpy as np
from maxtext.checkpoint_conversion import to_maxtext
from maxtext.configs import pyconfig

SIZES = {
    "override_model_config": True,
    "vocab_size": make.VOCAB,
    "base_emb_dim": 24,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "base_mlp_dim": 12,
    "base_moe_mlp_dim": 12,
    "base_num_decoder_layers": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
MODELS = {
    "granite-3.0-1b-a400m": {"head_dim": 6},
    "envy-test": {"base_num_decoder_layers": 4, "base_mlp_dim": 20},
    "qwen3-custom-30b-a3b": {"attention_output_dim": 16, "moe_expert_input_dim": 16},
}


def random_weight(name, shape):
    x = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return 1 + 0.2 * x if "norm" in name else (0.8 if "_proj-" in name else 0.25) * x


def write(model_name, folder):
    checkpoint = {"load_parameters_path": "0/items", "scan_layers": True}
    meta = {
        "model_name": model_name,
        "overrides": SIZES | MODELS[model_name],
        "run_overrides": make.RUN,
    }
    argv = make.maxtext_argv(meta, base_output_directory=folder, scan_layers=True)
    config = pyconfig.initialize(argv)
    wanted, tree = to_maxtext.get_maxtext_model_info(config)
    weights = [random_weight(name, shape) for name, (_, shape) in wanted.items()]
    to_maxtext.save_weights_to_checkpoint(
        config.base_output_directory,
        jax.tree.unflatten(tree, weights),
        1,
        config.checkpoint_storage_use_ocdbt,
        config.checkpoint_storage_use_zarr3,
        config=config,
    )
    make.drop_local_paths(folder, folder)
    tokens = np.load(Path(__file__).with_name("llama3.1") / "expected.npz")["tokens"]
    logits, _ = make.maxtext_logits(meta, folder, checkpoint, tokens)
    np.save(folder / "logits.npy", logits[0])


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        write(name, Path(sys.argv[1], name).resolve())
