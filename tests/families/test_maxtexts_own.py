"""Presets whose checkpoints MaxText wrote from random weights, against its logits for those."""

import json
import shlex
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

from maxtext_vllm import MaxTextRollout, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from tests.helpers import models, packed, rl
from tests.helpers.engines import engine, generate
from tests.helpers.models import TOKENS, assert_close, slow_unless
from tests.helpers.runners import in_two_chunks, runner_for
from tests.helpers.served_logits import RAW, as_array, served_logits

ENVY, CUSTOM, GRANITE = OWN = "envy-test", "qwen3-custom-30b-a3b", "granite-3.0-1b-a400m"
GLM_FLASH, QWEN_FLASH = "glm5.3-flash", "qwen3.8-flash-next-mini"
# What else the run set, that shapes do not show.
SPARSE = {
    "deepseek3.2-671b": "indexer_topk=8",
    "glm5.1-744b": "indexer_topk=8",
    "glm5.2-744b": "indexer_topk=8 index_share_pattern=FFSSFS",
    "hy4-preview": "indexer_topk=8 mlp_activations_limit=1.0",
    "deepseek4-284b": "indexer_topk=3 mlp_activations_limit=1.0 qk_rope_head_dim=4 "
    "sliding_window_size=6",
}
NAMES = *OWN, *SPARSE, GLM_FLASH, QWEN_FLASH
GRANITE_CONFIG = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "hidden_size": 24,
    "intermediate_size": 12,
    "logits_scaling": 6.0,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
    "vocab_size": 256,
}
FLASH_SIZES = {
    "hidden_size": 24,
    "moe_intermediate_size": 12,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
}
M3_CONFIGS = {
    GRANITE: GRANITE_CONFIG,
    GLM_FLASH: FLASH_SIZES
    | {
        "model_type": "glm5_next_text",
        "index_head_dim": 8,
        "index_kpool": 4,
        "index_n_heads": 16,
        "index_topk": 8,
        "intermediate_size": 20,
        "kv_lora_rank": 12,
        "linear_attn_config": {"head_dim": 8, "num_heads": 2},
        "mlp_layer_types": ["dense"] + ["sparse"] * 9,
        "n_routed_experts": 4,
        "num_hidden_layers": 10,
        "q_lora_rank": 16,
        "qk_nope_head_dim": 6,
        "swiglu_limit": 1.0,
        "v_head_dim": 10,
    },
    QWEN_FLASH: FLASH_SIZES
    | {
        "model_type": "qwen4_exp_text",
        "eos_token_id": 3,
        "hc_lowrank": 6,
        "head_dim": 24,
        "heads_per_ngram": 2,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 8,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 16,
        "linear_key_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 8,
        "make_ngram_vocab_size_divisible_by": 4,
        "ngram_vocab_size_base": 50,
        "num_experts": 4,
        "num_hidden_layers": 8,
        "num_key_value_heads": 2,
        "output_gate_type": "sigmoid",
        "partial_rotary_factor": 0.25,
        "ple_embed_dim": 16,
        "ple_layer_ids": [2],
        "rope_theta": 1e7,
        "shared_expert_intermediate_size": 12,
    },
}


def presets(*quick, names=OWN, in_ci=NAMES):
    cases = [slow_unless(name in quick, name, name in in_ci) for name in names]
    return pytest.mark.parametrize("name", cases)


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture
def folder(name, tmp_path):
    """The checkpoint with a config.json, which for a model that has none `inspect` writes."""
    folder = shutil.copytree(models.DATA / "own" / name, tmp_path / name)
    if name in M3_CONFIGS:
        (folder / "config.json").write_text(json.dumps(M3_CONFIGS[name]))
    else:
        settings = f"model_name={name}", "num_experts_per_tok=2", *SPARSE.get(name, "").split()
        run("inspect", folder, "--write-config", folder, *settings)
    return folder


@pytest.fixture
def expected(folder):
    return np.load(folder / "logits.npy")


@presets(*OWN, "glm5.2-744b", names=NAMES)
def test_a_checkpoint_gives_maxtexts_logits(name, folder, expected):
    assert_close(load_model(folder, model_name=name, dtype="float32")(TOKENS)[0], expected)


@presets()
def test_vllm_in_chunks_and_after_a_prefix_hit(folder, expected):
    with engine(folder, enable_prefix_caching=True, block_size=16, **RAW) as llm:
        assert_close(served_logits(llm)[0], expected)
        (result,) = generate(llm, [TOKENS[0, :33]], max_tokens=1, logprobs=-1)
    assert result.num_cached_tokens == 32
    assert_close(as_array(result.outputs[0].logprobs), expected[32:33])


@presets(in_ci=[CUSTOM])
def test_sharding_changes_nothing(folder, expected):
    runner = runner_for(folder, mesh=serving_mesh(jax.devices(), expert=2, tensor=2))
    assert_close(in_two_chunks(runner)[0], expected)


@presets(names=(ENVY, CUSTOM))
def test_convert_restores_maxtexts_tree(folder, tmp_path, capsys):
    run("convert", folder, tmp_path / "exported")
    run("verify", tmp_path / "exported", "--length", 24)
    capsys.readouterr()
    run("convert", tmp_path / "exported", tmp_path / "back")
    keys = dict(pair.split("=") for pair in shlex.split(capsys.readouterr().out.splitlines()[-1]))
    assert keys["use_qk_norm"] == "true"
    assert open_checkpoint(tmp_path / "back").shapes == open_checkpoint(folder).shapes
    first, second = (load_model(each, dtype="float32") for each in (folder, tmp_path / "back"))
    assert_close(second(TOKENS), first(TOKENS))


@presets(names=("glm5.2-744b", "hy4-preview", "deepseek4-284b", QWEN_FLASH))
def test_the_export_gives_maxtexts_logits_in_transformers(name, folder, expected, tmp_path):
    """DeepSeek V4's has learned scales that transformers lacks, and GLM 5's another epsilon."""
    run("convert", folder, tmp_path / "exported")
    assert_close(models.reference_logits(tmp_path / "exported")[0], expected)
    if name in SPARSE:
        run("convert", tmp_path / "exported", tmp_path / "back")
        assert open_checkpoint(tmp_path / "back").shapes == open_checkpoint(folder).shapes
        assert_close(load_model(tmp_path / "back", dtype="float32")(TOKENS)[0], expected)


@presets(names=(ENVY, CUSTOM), in_ci=[ENVY])
def test_training_and_weight_sync(folder):
    batch = [packed.example()]
    found = packed.packed_step(rl.actor_of(folder), batch)
    packed.assert_same_step(found, packed.step(rl.actor_of(folder), batch))
    actor = rl.actor_of(folder)
    rollout = MaxTextRollout(actor, None, None, rl.rollout_config())
    rl.perturb(actor)
    assert rl.gap(rollout, actor) > 1e-2
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert rl.gap(rollout, actor) < 1e-4


@presets(GRANITE, names=[GRANITE])
def test_granite_is_exported_and_needs_maxtexts_multipliers(folder, expected, tmp_path):
    run("convert", folder, tmp_path / "exported")
    assert_close(models.reference_logits(tmp_path / "exported")[0], expected)
    (folder / "config.json").write_text(json.dumps(GRANITE_CONFIG | {"logits_scaling": 8.0}))
    with pytest.raises(ConfigError, match=r"logits_scaling 6\.0"):
        load_model(folder)
