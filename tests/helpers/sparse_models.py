"""Tiny models with an indexer, compressed attention, several streams or Kimi's delta attention."""

import json
import shutil

import pytest

from maxtext_vllm.adapters.cli.main import main
from tests.helpers.models import TOKENS, slow_unless

V32, GLM, HY, V4 = "deepseek_v32", "glm_moe_dsa", "hy_v4", "deepseek_v4"
KIMI, GLM_FLASH, QWEN = "kimi_linear", "glm5_next_text", "qwen4_exp_text"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
KINDS = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
FIELDS = {
    V32: {
        "first_k_dense_replace": 1,
        "max_position_embeddings": 256,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e3},
    },
    GLM: {"first_k_dense_replace": 1, "index_topk_pattern": "FSFS", "num_hidden_layers": 4},
    HY: {"eos_token_id": 2, "num_hidden_layers": 3},
    V4: {
        "layer_types": KINDS,
        "max_position_embeddings": 256,
        "num_hash_layers": 1,
        "num_hidden_layers": 3,
        "rope_scaling": YARN,
    },
    KIMI: {
        "eos_token_id": 2,
        "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3]},
        "num_hidden_layers": 3,
    },
    GLM_FLASH: {
        "indexer_types": ["full", "full", "shared"],
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "num_hidden_layers": 3,
    },
    # It occurs within `TOKENS`.
    QWEN: {
        "eos_token_id": int(TOKENS[0, 20]),
        "full_attention_interval": 3,
        "num_hidden_layers": 3,
    },
}


def families(*quick, in_ci=FIELDS, among=FIELDS):
    names = [slow_unless(name in quick, name, name in in_ci) for name in among]
    return pytest.mark.parametrize("name", names)


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def with_fields(source, folder, **fields):
    shutil.copytree(source, folder)
    values = json.loads((folder / "config.json").read_text())
    values.get("text_config", values).update(fields)
    (folder / "config.json").write_text(json.dumps(values))
    return folder
