"""Write tiny checkpoints and logits of the models that only MaxText 0.2.7 has in this form.

  python make_own.py OUT [NAME ...]

The tree that MaxText's model asks for is filled with random numbers, saved by its converter's
writer, loaded back by its from_pretrained, and run.
"""

import contextlib
import functools
import re
import sys
import zlib
from pathlib import Path
from unittest import mock

import jax
import make
import numpy as np
from flax import nnx, traverse_util
from maxtext.checkpoint_conversion import to_maxtext
from maxtext.configs import pyconfig
from maxtext.utils import maxtext_utils, model_creation_utils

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
LATENT = {
    "base_num_kv_heads": 4,
    "base_mlp_dim": 20,
    "first_num_dense_layers": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
}
INDEXER = {"indexer_n_heads": 16, "indexer_head_dim": 8, "indexer_topk": 8}
MODELS = {
    "deepseek3.2-671b": LATENT | INDEXER | {"base_num_decoder_layers": 3},
    "glm5.1-744b": LATENT | INDEXER | {"base_num_decoder_layers": 3},
    "glm5.2-744b": LATENT
    | INDEXER
    | {"base_num_decoder_layers": 6, "index_share_pattern": "FFSSFS"},
    "glm5.3-flash": LATENT
    | INDEXER
    | {"base_num_decoder_layers": 10, "mlp_activations_limit": 1.0, "qk_rope_head_dim": 0},
    "hy4-preview": LATENT | INDEXER | {"base_num_decoder_layers": 10, "mlp_activations_limit": 1.0},
    "deepseek4-284b": INDEXER
    | {
        "base_num_decoder_layers": 7,
        "base_num_kv_heads": 1,
        "compress_ratios": [0, 0, 4, 128, 4, 128, 4],
        "head_dim": 12,
        "indexer_topk": 3,
        "mlp_activations_limit": 1.0,
        "o_groups": 2,
        "o_lora_rank": 6,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "sliding_window_size": 6,
    },
    "qwen3.8-flash-next-mini": {
        "base_num_decoder_layers": 8,
        "gdn_key_head_dim": 8,
        "gdn_value_head_dim": 8,
        "hc_lowrank": 6,
        "head_dim": 24,
        "index_head_dim": 8,
        "index_n_heads": 16,
        "index_select_budget": 8,
        "mrope_section": [1, 1, 1],
        "ngram_vocab_size_base": 50,
        "ple_embed_dim": 16,
    },
    "granite-3.0-1b-a400m": {"head_dim": 6},
    "envy-test": {"base_num_decoder_layers": 4, "base_mlp_dim": 20},
    "qwen3-custom-30b-a3b": {"attention_output_dim": 16, "moe_expert_input_dim": 16},
}


def random_weight(name, shape, projections):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith("tid2eid"):
        return np.argsort(random.random((shape[0], 4)))[:, : shape[1]].astype(np.float32)
    x = random.standard_normal(shape, np.float32)
    return 1 + 0.2 * x if "norm" in name else (projections if "_proj-" in name else 0.25) * x


def shrink_glm5_flash():
    """No setting reaches its delta attention's sizes, and it seeks tokamax's at another path."""
    from maxtext.m3.configs.glm5_3_flash_config import Glm5Config
    from tokamax._src.ops.experimental import kda

    sys.modules["tokamax._src.ops.kda"] = kda
    sys.modules["tokamax._src.ops.kda.pallas_mosaic_tpu"] = kda
    sizes = {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    sizes |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    Glm5Config.from_maxtext_config = functools.partial(
        Glm5Config.from_maxtext_config, kda_implementation="xla", **sizes
    )


def with_lists(tree):
    """GLM 5.3's model keeps some layers in lists, which the converter's tree has flattened."""
    flat = traverse_util.flatten_dict(tree, sep="/")
    named = {re.sub(r"(fix_layers)_", r"\1/", path): x for path, x in flat.items()}
    return traverse_util.unflatten_dict(named, sep="/")


def filled_from(tree):
    """MaxText cannot restore the router biases in those lists, so the model is given the arrays."""
    flat = {k: x for kind in tree.values() for k, x in traverse_util.flatten_dict(kind).items()}

    def filled(config):
        mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config), config.mesh_axes)
        with jax.set_mesh(mesh):
            model = model_creation_utils.from_config(config, mesh=mesh, rngs=nnx.Rngs(0))
        for path, variable in nnx.to_flat_state(nnx.state(model)):
            variable.set_value(flat.pop(tuple(map(str, path))))
        assert not flat
        return model, mesh

    return mock.patch.object(model_creation_utils, "from_pretrained", filled)


def write(model_name, folder):
    if model_name == "glm5.3-flash":
        shrink_glm5_flash()
    checkpoint = {"load_parameters_path": "0/items", "scan_layers": True}
    meta = {
        "model_name": model_name,
        "overrides": SIZES | MODELS[model_name],
        "run_overrides": make.RUN,
    }
    argv = make.maxtext_argv(meta, base_output_directory=folder, scan_layers=True)
    config = pyconfig.initialize(argv)
    wanted, tree = to_maxtext.get_maxtext_model_info(config)
    # With more, GLM 5.3's ten layers are chaotic, and rounding alone moves its logits by 1e-2.
    projections = 0.12 if model_name == "glm5.3-flash" else 0.8
    weights = [random_weight(name, shape, projections) for name, (_, shape) in wanted.items()]
    tree = with_lists(jax.tree.unflatten(tree, weights))
    to_maxtext.save_weights_to_checkpoint(
        config.base_output_directory,
        tree,
        1,
        config.checkpoint_storage_use_ocdbt,
        config.checkpoint_storage_use_zarr3,
        config=config,
    )
    make.drop_local_paths(folder, folder)
    tokens = np.load(Path(__file__).with_name("llama3.1") / "expected.npz")["tokens"]
    with filled_from(tree) if model_name == "glm5.3-flash" else contextlib.nullcontext():
        logits, _ = make.maxtext_logits(meta, folder, checkpoint, tokens)
    np.save(folder / "logits.npy", logits[0])


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        write(name, Path(sys.argv[1], name).resolve())
