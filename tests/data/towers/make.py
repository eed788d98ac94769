"""Has the real MaxText 0.2.7 load, run and save tiny vision models that `convert` wrote.

    ./run python -m tests.data.towers.make MAXTEXT_PYTHON [NAME ...]

Each folder here has a checkpoint that MaxText saved, with config.json and MaxText's name for the
model. expected.npz has pixels as transformers' processor would give them, and what MaxText's tower
computed from them. MAXTEXT_PYTHON is the interpreter of MaxText's own environment.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
# MaxText's Gemma 3 always pools to 256 tokens, and its Gemma 4 takes images of one size.
CHANGES = {"gemma3": {"vision": {"image_size": 64, "patch_size": 2}, "mm_tokens_per_image": 256}}
KEYS = {"gemma4": {"image_size_for_vit": [16, 24], "vision_output_length": 6}}
NAMES = "qwen3-vl", "qwen3.5-moe", "gemma3", "gemma4", "llama4"


def pixels(name):
    """MaxText's input, and the same image by the names of transformers' processor."""
    rng = np.random.default_rng(0)
    if name.startswith("qwen"):
        patches = rng.standard_normal((24, 96), np.float32)
        return patches.reshape(1, 3, 2, 16, 24), {
            "pixel_values": patches,
            "image_grid_thw": [1, 4, 6],
        }
    if name == "gemma4":
        image = rng.random((16, 24, 3), np.float32)
        patches = image.reshape(4, 4, 6, 4, 3).swapaxes(1, 2).reshape(24, -1)
        places = np.indices((4, 6)).reshape(2, -1).T[:, ::-1]
        return image[None], {"pixel_values": patches, "image_position_ids": places}
    side = 64 if name == "gemma3" else 16
    tile = rng.standard_normal((1, 3, side, side), np.float32)
    return tile.transpose(0, 2, 3, 1) if name == "gemma3" else tile[None], {"pixel_values": tile}


def in_maxtext(root, *names):
    import jax
    from flax import linen, nnx
    from maxtext.checkpoint_conversion import to_maxtext
    from maxtext.configs import pyconfig
    from maxtext.utils import model_creation_utils

    from tests.data.checkpoints import make

    for name in names:
        keys = json.loads(Path(root, name, "keys.json").read_text()) | KEYS.get(name, {})
        run = make.RUN | {"dtype_mm": "float32", "attention_for_vit": "dot_product"}
        meta = {"model_name": keys.pop("model_name"), "overrides": keys, "run_overrides": run}
        config = pyconfig.initialize(make.maxtext_argv(meta))
        model, mesh = model_creation_utils.from_pretrained(config)
        if name.startswith("qwen"):  # Or it rounds the learned positions to bfloat16, in any dtype.
            encoder = getattr(model.vision_encoder, model.vision_encoder.encoder_name)
            encoder.pos_embed_interpolate.cast_as_fprop_dtype = False
        given, fields = pixels(name)
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            main, deepstack = model.vision_encoder(given, deterministic=True)
        parts = [np.reshape(each, (-1, main.shape[-1])) for each in (main, *(deepstack or ()))]
        out = HERE / name
        shutil.rmtree(out, ignore_errors=True)
        weights = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(model, nnx.Param)))
        to_maxtext.save_weights_to_checkpoint(str(out), weights, 1, True, True, config=config)
        make.drop_local_paths(out, out)
        shutil.copyfile(Path(root, name, "config.json"), out / "config.json")
        make.write_json(out / "maxtext.json", {"model_name": meta["model_name"]})
        np.savez_compressed(out / "expected.npz", embeddings=np.hstack(parts), **fields)


def main(python, *names):
    from maxtext_vllm import initialize
    from maxtext_vllm.weights.export.convert import to_maxtext
    from maxtext_vllm.weights.hub import ModelFiles
    from tests.helpers import vision_models

    names = names or NAMES
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            source = vision_models.write(name, Path(root, f"hf-{name}"), **CHANGES.get(name, {}))
            out = Path(root, name)
            options = {"scanned": False, "allow_other_logits": True}
            keys = to_maxtext(ModelFiles(source), initialize(), out, **options)
            (out / "keys.json").write_text(json.dumps(keys))
        command = [python, "-m", __spec__.name, "--in-maxtext", root, *names]
        subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


if __name__ == "__main__":
    from tests.helpers import offline

    offline.apply()
    in_maxtext(*sys.argv[2:]) if sys.argv[1] == "--in-maxtext" else main(*sys.argv[1:])
