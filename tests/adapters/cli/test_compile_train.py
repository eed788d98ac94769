"""`compile --train`, by XLA's GPU compiler with no GPU."""

import json

import pytest

from maxtext_vllm.adapters.cli.main import main
from tests.helpers import published
from tests.helpers.published import compiled

GROUP = "rl.num_generations=8", "max_prefill_predict_length=2048", "max_target_length=3072"
LORA = "lora.enable_lora=true", "lora.lora_rank=16", "lora.lora_alpha=32"


def padded_flops():
    """Those of Tunix's step on Qwen3 30B-A3B, for 8 rows of 3,072 tokens.

    It has four forward passes: the reference, the old policy, the actor and its recomputation.
    """
    layer = 2048 * 128 * (2 * 32 + 2 * 4) + 8 * 3 * 2048 * 768
    products = 2 * 48 * layer * 8 * 3072 + 2 * 2048 * 151_936 * 8 * 1024
    attention = 48 * 4 * 32 * 128 * 8 * 3072**2 / 2
    return (4 + 2) * products + (4 + 2.5) * attention


@pytest.mark.slow
def test_qwen3_30b_fits_eight_h100s_in_under_half_the_flops(tmp_path):
    status, report = compiled(tmp_path, published.QWEN_30B, "h100-8", "--train", *GROUP)
    print(report, report["flops"] / padded_flops())
    assert status == 0 and report["fits"] and report["flash_attention"]
    assert (report["packs"], report["pack_tokens"]) == (1, 2048 + 8 * 1024)
    assert 0.35 < report["flops"] / padded_flops() < 0.5
    assert 0.99 < report["weight_bytes_per_chip"] * 8 / (4 * 30.5e9) < 1.01
    assert report["optimizer_bytes_per_chip"] == pytest.approx(2 * report["weight_bytes_per_chip"])
    assert report["settings_to_add"] == "chips_per_vm=8 rollout_expert_parallelism=8"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_8b_model_fits_one_h100_only_with_lora(tmp_path):
    status, report = compiled(tmp_path, published.LLAMA_8B, "h100-1", "--train", *GROUP)
    assert status == 1 and not report["fits"]
    flags = "--train", *GROUP, *LORA, "weight_dtype=bfloat16"
    status, report = compiled(tmp_path, published.LLAMA_8B, "h100-1", *flags)
    assert status == 0 and 0 < report["recomputed_layers"] < 16
    assert report["reference_bytes_per_chip"] == 0
    assert report["gradient_bytes_per_chip"] < report["weight_bytes_per_chip"] / 50


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_hybrid_model_compiles(tmp_path):
    flags = "--train", *GROUP, "batch_size=4"
    status, report = compiled(tmp_path, published.QWEN_35B, "h200-8", *flags)
    assert status == 0 and report["flash_attention"]


@pytest.mark.slow
def test_the_samplers_lora_slot_is_counted(tmp_path):
    def sampler_bytes(*flags):
        _, report = compiled(tmp_path, published.LLAMA_70B, "h100-1", "--train", *GROUP, *flags)
        held = (report[f"{name}_bytes_per_chip"] for name in ("weight", "optimizer", "reference"))
        return report["sampling_bytes_per_chip"] - sum(held)

    with_lora = sampler_bytes(*LORA, "lora.lora_module_path=.*/wo")
    slot = 80 * (16 * (28_672 + 8192) * 2 + 4)  # Each layer's A and B in bfloat16, and their rank.
    assert with_lora - sampler_bytes() == slot


def test_a_flag_for_serving_is_refused(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(published.SMALL))
    assert main(
        ["compile", str(tmp_path), "--topology", "h100-1", "--train", "--max-num-seqs", "4"]
    )
    assert "--max-num-seqs is for serving" in capsys.readouterr().err
