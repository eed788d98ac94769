"""A LoRA adapter is inspected, merged and exported. MaxText and PEFT are the other side."""

import shutil

import numpy as np
import pytest

from maxtext_vllm import ConfigError, WeightsError, load_model
from maxtext_vllm.adapters.cli.main import main
from tests.helpers import loras, models
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless

LORA = Fixture("llama3.1-lora")
RUN = models.DATA / LORA.name
KEYS = {"lora.enable_lora": True, "lora.lora_restore_path": str(RUN), "lora.lora_alpha": 10}
LLAMA = Fixture("llama3.1")


def convert(out, *more):
    base = "--load-parameters-path", str(LORA.path), "--model-name", LORA.model_name
    return main(["convert", str(LORA.hf), str(out), *base, *more])


def with_peft(base, adapter):
    return load_model(base, maxtext_config={"hf_lora_adapter_path": adapter})


def test_maxtexts_adapter_gives_maxtexts_logits():
    assert_close(LORA.load(maxtext_config=KEYS)(TOKENS), LORA.logits)
    assert np.abs(LORA.load()(TOKENS) - LORA.logits).max() > 1


def test_maxtexts_adapter_is_merged_and_exported(tmp_path):
    keys = [f"{key}={value}" for key, value in KEYS.items()]
    assert convert(tmp_path / "base") == 0
    assert convert(tmp_path / "merged", *keys) == 0
    assert convert(tmp_path / "peft", "--to", "peft", *keys) == 0
    assert_close(models.reference_logits(tmp_path / "merged"), LORA.logits)
    assert_close(loras.peft_logits(tmp_path / "base", tmp_path / "peft"), LORA.logits)
    # In transformers' form, it goes back onto MaxText's.
    model = LORA.load(maxtext_config={"hf_lora_adapter_path": tmp_path / "peft"})
    assert_close(model(TOKENS), LORA.logits)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        (KEYS | {"lora.lora_alpha": 0}, {}, "does not record LoRA's alpha"),
        (KEYS | {"lora.lora_rank": 8}, {}, r"lora_rank is 8.*rank \[4\]"),
        (KEYS | {"lora.lora_restore_path": LORA.path}, {}, "holds no LoRA weights"),
        (KEYS, {"load_parameters_path": None}, "MaxText's form of the weights"),
        ({}, {"load_parameters_path": RUN}, "Give it as lora.lora_restore_path"),
    ],
)
def test_nothing_is_guessed(keys, changes, message):
    with pytest.raises(ValueError, match=message):
        LORA.load(maxtext_config=keys, **changes)


def test_an_adapter_of_another_model_is_refused():
    with pytest.raises(WeightsError, match="Misshapen"):
        LLAMA.load(maxtext_config=KEYS)


def test_convert_never_replaces_the_adapter(tmp_path):
    run = shutil.copytree(RUN / "checkpoints", tmp_path / "run")
    keys = f"lora_restore_path={run / '3'}", "lora_alpha=10"
    assert convert(run, "--to", "peft", "--force", *keys) == 2
    assert (run / "3" / "model_params" / "_METADATA").exists()


def test_inspect(tmp_path, capsys):
    made = loras.peft_adapter(LLAMA.hf, tmp_path, rank_pattern={"v_proj": 2})
    assert main(["inspect", str(RUN)]) == main(["inspect", str(made.adapter)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "modules key, out, query, value, wi_0, wi_1, wo rank 4 alpha not stored" in shown
    assert "rank 2, 4 alpha 6.0 scale 1.5, 3.0" in shown


VARIED = {
    "use_rslora": True,
    "rank_pattern": {"o_proj": 2, r"layers\.1\..*_proj": 3},
    "alpha_pattern": {"up_proj": 2},
}
TARGETS = {
    "deepseek3": "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj".split(),
    "qwen3.5": "in_proj_qkv in_proj_z in_proj_a out_proj q_proj down_proj".split(),
    "gpt-oss": ["q_proj", "o_proj"],
}


@pytest.mark.parametrize(
    "family",
    [slow_unless(f == "llama3.1", f) for f in ("llama3.1", "qwen3", "gemma2", *TARGETS)],
)
def test_pefts_adapter_is_merged_on_either_form_and_written_again(family, tmp_path):
    fixture = Fixture(family)
    targets = TARGETS.get(family, loras.PROJECTIONS)
    made = loras.peft_adapter(fixture.hf, tmp_path, size=0.03, target_modules=targets, **VARIED)
    expected = loras.peft_logits(fixture.hf, made.adapter)
    assert np.abs(expected - models.reference_logits(fixture.hf)).max() > 0.1
    assert_close(with_peft(fixture.hf, made.adapter)(TOKENS), expected, fixture.tolerance)
    key = f"hf_lora_adapter_path={made.adapter}"
    assert main(["convert", str(fixture.hf), str(tmp_path / "again"), "--to", "peft", key]) == 0
    assert_close(loras.peft_logits(fixture.hf, tmp_path / "again"), expected, fixture.tolerance)
    if family in ("llama3.1", "deepseek3", "gpt-oss"):  # MaxText rounds the others' tied heads.
        assert_close(fixture.load(maxtext_config=dict([key.split("=")]))(TOKENS), expected)


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"use_dora": True}, dict, "Missing: .*lora_magnitude_vector"),
        ({"init_lora_weights": "pissa"}, dict, "pissa"),
        ({"modules_to_save": ["lm_head"]}, dict, "Missing: lm_head.weight"),
        ({"lora_bias": True}, dict, "lora_bias"),
        ({"a_later_idea": 1}, dict, "a_later_idea"),
        ({"peft_type": "IA3"}, dict, "peft_type"),
        ({"rank_pattern": {"(": 2}}, dict, "rank_pattern"),
        ({"lora_alpha": None}, dict, "lora_alpha"),
        ({"r": 8}, dict, "Misshapen"),
        ({}, without("layers.2."), "Missing: model.layers.2"),
        ({}, without("0.mlp.up_proj.lora_B"), "Missing"),
        ({}, lambda t: {n.replace("layers.2", "layers.3"): v for n, v in t.items()}, "layers.3"),
        ({}, lambda t: {n: v * np.nan for n, v in t.items()}, "not finite"),
    ],
)
def test_a_faulty_adapter_is_named(fields, change, message, tmp_path):
    adapter = loras.peft_adapter(LLAMA.hf, tmp_path).adapter
    loras.change_config(adapter, **fields)
    loras.change_tensors(adapter, change)
    with pytest.raises((ConfigError, WeightsError), match=message):
        with_peft(LLAMA.hf, adapter)


def test_an_adapter_is_no_model(tmp_path):
    with pytest.raises(ConfigError, match="is a LoRA adapter"):
        load_model(loras.peft_adapter(LLAMA.hf, tmp_path).adapter)


@pytest.mark.slow
def test_a_multimodal_models_adapter_keeps_its_names(tmp_path):
    import transformers

    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=models.config_of("gemma3"), vision_config=tower, mm_tokens_per_image=4
    )
    transformers.set_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    made = loras.peft_adapter(tmp_path / "base", tmp_path, target_modules=["q_proj", "v_proj"])
    expected = loras.peft_logits(tmp_path / "base", made.adapter)
    assert np.abs(expected - models.reference_logits(tmp_path / "base")).max() > 0.01
    assert_close(with_peft(tmp_path / "base", made.adapter)(TOKENS), expected)
    key = f"hf_lora_adapter_path={made.adapter}"
    assert main(["convert", str(tmp_path / "base"), str(tmp_path / "out"), "--to=peft", key]) == 0
    assert_close(loras.peft_logits(tmp_path / "base", tmp_path / "out"), expected)
