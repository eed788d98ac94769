"""XLA's GPU compiler, with no GPU."""

import json
import subprocess

import pytest

from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.families import text_config
from tests.helpers import published
from tests.helpers.models import slow_unless
from tests.helpers.published import compiled

SHORT = "--max-num-batched-tokens", "128", "--max-num-seqs", "8"
RELEASED_KEYS = """
    topology chips data_parallelism expert_parallelism tensor_parallelism max_model_len
    memory_bytes_per_chip weight_bytes_per_chip working_bytes_per_chip kv_cache_tokens compiled
    pallas_attention cache_updated_in_place fits
""".split()


# Each with its host and its published number of parameters.
@pytest.mark.slow
@pytest.mark.exhaustive
def test_tritons_attention_counts_as_the_tuned_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXTEXT_VLLM_GPU_ATTENTION", "triton")
    flags = "--max-num-batched-tokens", "8", "--max-num-seqs", "8"
    _, report = compiled(tmp_path, published.SMALL, "h100-1", *flags)
    assert report["pallas_attention"] and report["host_round_trips"] == 0


MODELS = {
    "small": (published.SMALL_MOE, "h100-2", 45.1e6),
    "small on Ampere": (published.SMALL_MOE, "a100-1", 45.1e6),
    "small on Blackwell": (published.SMALL_MOE, "b200-1", 45.1e6),
    "Llama 3.1 8B": (published.LLAMA_8B, "h100-1", 8.03e9),
    "Llama 3.1 8B on Ampere": (published.LLAMA_8B, "a100-1", 8.03e9),
    "Llama 3.1 8B on H200": (published.LLAMA_8B, "h200-1", 8.03e9),
    "Qwen3 30B-A3B": (published.QWEN_30B, "h100-1", 30.5e9),
    "Gemma 3 12B": (published.GEMMA_12B, "h100-1", 11.77e9),
    "gpt-oss 20B": (published.GPT_OSS_20B, "h100-1", 20.9e9),
    "DeepSeek V3, 8 layers": (published.DEEPSEEK_V3_8_LAYERS, "h100-8", 61.1e9),
    "Qwen 3.5 35B-A3B": (published.QWEN_35B, "h100-8", 34.66e9),
    "Gemma 4 31B": (published.GEMMA_31B, "h100-8", 30.7e9),
    "Qwen3-VL 30B-A3B": (published.QWEN_VL_30B, "h100-8", 31.07e9),
    "Gemma 4 31B with its tower": (published.GEMMA_31B_VISION, "h100-8", 31.27e9),
    "DeepSeek V3 in FP8": (published.DEEPSEEK_V3_FP8, "h200-8", 671e9),
}
ACROSS_HOSTS = {
    "DeepSeek V3": (published.DEEPSEEK_V3_FP8, 671e9),
    "Kimi K2": (published.KIMI_K2_FP8, 1026e9),
}


@pytest.mark.parametrize(
    "name", [slow_unless(False, name, in_ci=name == "small") for name in MODELS]
)
def test_a_step_is_three_programs_that_never_wait_for_the_host(name, tmp_path):
    values, topology, parameters = MODELS[name]
    flags = SHORT if name.startswith("small") else ()
    status, report = compiled(tmp_path, values, topology, *flags)
    print(report)
    assert status == 0 and report["fits"]
    assert report["pallas_attention"] and report["cache_updated_in_place"]
    assert report["host_round_trips"] == 0
    assert report["programs_per_step"] <= 3
    assert (report["decode_graphs"], report["decode_launches_outside_graphs"]) == (1, 0)
    assert report["decode_launches"] > 8 * text_config(values)["num_hidden_layers"]
    assert set(RELEASED_KEYS) <= report.keys()
    on_disk = parameters * (1 if "FP8" in name else 2)
    share = report["weight_bytes_per_chip"] * report["chips"] / on_disk
    assert 0.99 < share < 1.06


@pytest.mark.parametrize("name", [slow_unless(False, name, in_ci=False) for name in ACROSS_HOSTS])
def test_the_largest_models_fit_two_hosts(name, tmp_path):
    values, parameters = ACROSS_HOSTS[name]
    keys = "enable_expert_parallel=true", "enable_dp_attention=true"
    status, report = compiled(tmp_path, values, "2xh200-8", *keys)
    print(report)
    assert (status, report["hosts"], report["attention_groups"]) == (0, 2, 16)
    assert report["pallas_attention"] and report["cache_updated_in_place"]
    assert (report["host_round_trips"], report["programs_per_step"]) == (0, 3)
    # A float32 scale for 128 weights. Every chip has the latent projections and the routers.
    on_each = 61 * 7168 * (1536 + 576 + 2 * values["n_routed_experts"])
    expected = (parameters * (1 + 4 / 128) + 15 * on_each) / 16
    assert report["weight_bytes_per_chip"] == pytest.approx(expected, rel=0.01)


SPARSE = {
    "DeepSeek V3.2": (published.DEEPSEEK_V32_FP8, "2xh200-8"),
    "GLM 5.2": (published.GLM_52, "2xh200-8"),
    "DeepSeek V4 284B": (published.DEEPSEEK_V4_284B, "2xh200-8"),
    "Hy4, 3 layers": (published.HY4 | {"num_hidden_layers": 3}, "h200-8"),
    "GLM 5.3 Flash, 4 layers": (published.GLM_53_FLASH | {"num_hidden_layers": 4}, "h200-8"),
    "Qwen 3.8 Flash, 4 layers": (published.QWEN_38_FLASH | {"num_hidden_layers": 4}, "h200-8"),
    "Kimi Linear, 5 layers": (published.KIMI_LINEAR | {"num_hidden_layers": 5}, "h100-2"),
}


@pytest.mark.parametrize("name", [slow_unless(False, name, in_ci=False) for name in SPARSE])
def test_sparse_attention_and_streams_never_wait_for_the_host(name, tmp_path):
    keys = "enable_expert_parallel=true", "enable_dp_attention=true", "--max-model-len", "131072"
    status, report = compiled(tmp_path, *SPARSE[name], *keys)
    print(report)
    assert status == 0 and report["pallas_attention"] and report["cache_updated_in_place"]
    assert (report["host_round_trips"], report["programs_per_step"]) == (0, 3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_recurrent_state_is_updated_in_place(tmp_path):
    _, report = compiled(tmp_path, published.QWEN_35B | {"num_hidden_layers": 8}, "h100-8")
    assert report["cache_updated_in_place"] and report["host_round_trips"] == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_plain_back_ends_loops_are_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXTEXT_VLLM_GPU_ATTENTION", "xla")
    flags = "--max-num-batched-tokens", "8", "--max-num-seqs", "8"
    _, report = compiled(tmp_path, published.SMALL, "h100-1", *flags)
    assert not report["pallas_attention"]
    assert report["host_round_trips"] == 4 * published.SMALL["num_hidden_layers"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_more_sequences_than_the_largest_bucket_take_more_programs(tmp_path):
    _, report = compiled(tmp_path, published.SMALL, "h100-1", "--max-num-seqs", "2048")
    assert report["programs_per_step"] == 6


EAGLE_8B = published.LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
LLAMA_1B = published.llama(2048, 8192, 16, 32) | {"tie_word_embeddings": True}
# Each with its method, its target, its drafter, their parameters, and the programs in a step.
SPECULATIVE = {
    "small": ("eagle3", published.SMALL, published.SMALL_EAGLE, 20e6 + 15.2e6, 17),
    "ngram": ("ngram", published.LLAMA_8B, None, 8.03e9, 3),
    "draft model": ("draft_model", published.LLAMA_8B, LLAMA_1B, 8.03e9 + 1.236e9, 13),
    "EAGLE-3": ("eagle3", published.LLAMA_8B, EAGLE_8B, 8.03e9 + 0.95e9, 17),
    "MTP": ("mtp", published.QWEN_35B, None, 34.66e9 + 0.845e9, 17),
}


@pytest.mark.parametrize(
    "name", [slow_unless(False, name, in_ci=name == "small") for name in SPECULATIVE]
)
def test_a_speculative_steps_programs_never_wait_for_the_host(name, tmp_path):
    method, values, drafter, parameters, programs = SPECULATIVE[name]
    config = {"method": method, "num_speculative_tokens": 3}
    if drafter:
        config["model"] = str(tmp_path / "drafter")
        (tmp_path / "drafter").mkdir()
        (tmp_path / "drafter/config.json").write_text(json.dumps(drafter))
    flags = "--speculative-config", json.dumps(config), *SHORT
    status, report = compiled(tmp_path, values, "h100-1", *flags)
    print(report)
    assert status == 0 and report["pallas_attention"] and report["cache_updated_in_place"]
    assert (report["host_round_trips"], report["programs_per_step"]) == (0, programs)
    assert report["weight_bytes_per_chip"] == pytest.approx(2 * parameters, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("{", "Invalid JSON"),
        ('{"method": "medusa", "num_speculative_tokens": 2}', "'ngram', 'draft_model'"),
        ('{"method": "ngram", "num_speculative_tokens": 2, "quantization": "fp8"}', "quantization"),
        ('{"method": "eagle3", "num_speculative_tokens": 2}', 'needs a "model"'),
        ('{"method": "mtp", "num_speculative_tokens": 2}', "no MTP layer"),
    ],
)
def test_a_bad_speculative_config_is_refused(flag, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published.SMALL))
    command = ["compile", tmp_path, "--topology", "h100-1", "--speculative-config", flag]
    result = subprocess.run([published.COMMAND, *command], capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr


def test_a_length_of_0_is_refused(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(published.SMALL))
    assert main(["compile", str(tmp_path), "--topology", "h100-1", "--max-model-len", "0"]) == 2
    assert "1 or more" in capsys.readouterr().err


def test_llama_70b_does_not_fit_one_h100(tmp_path):
    status, report = compiled(tmp_path, published.LLAMA_70B, "h100-1")
    assert (status, report["fits"], report["kv_cache_tokens"]) == (1, False, 0)
