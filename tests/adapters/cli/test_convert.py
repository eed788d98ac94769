import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.weights.export import writers
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from tests.helpers import loras, models
from tests.helpers.models import TOKENS, Fixture, assert_close

LLAMA = Fixture("llama3.1")


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.mark.parametrize(
    "fixture",
    models.sampled([c for c in models.CHECKPOINTS if c.name in models.FAMILIES], models.UNLIKE),
)
def test_both_ways_agree_with_maxtexts_own_converter(fixture, tmp_path):
    flags = ["--allow-other-logits", *["--unscanned"] * (fixture.layout == "unscanned")]
    assert convert(fixture.hf, tmp_path / "mt", *flags) == 0
    ours, theirs = open_checkpoint(tmp_path / "mt"), open_checkpoint(fixture.path)
    assert ours.keys == theirs.keys
    for name, array in theirs.arrays.items():
        # MaxText scales Gemma's table by sqrt(32) rounded to bfloat16, which is 1e-4 off.
        scaled = fixture.name.startswith(("gemma3", "gemma4")) and name.endswith("/embedding")
        slack = 2e-4 if scaled else 1e-6
        np.testing.assert_allclose(
            ours.arrays[name].read().result(), array.read().result(), rtol=slack, err_msg=name
        )

    assert convert(tmp_path / "mt", tmp_path / "hf", "--load-parameters-path", tmp_path / "mt") == 0
    expected = models.reference_logits(fixture.hf)
    assert_close(models.reference_logits(tmp_path / "hf"), expected, fixture.tolerance)


def test_a_trained_checkpoint_is_exported_as_maxtext_exports_it(tmp_path):
    fixture = Fixture("llama3.1-sft")
    assert convert(LLAMA.hf, tmp_path / "out", f"load_parameters_path={fixture.path}") == 0
    ours, theirs = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "out", fixture.hf)
    )
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, rtol=1e-6, err_msg=name)


def test_shards_are_written_as_transformers_reads_them(tmp_path):
    model = load_model(Fixture("gpt-oss").hf, dtype="float32")
    tensors = ((path, np.asarray(variable[...])) for path, variable in weights(model).items())
    writers.write_huggingface(
        tmp_path, writers.their_tensors(model.config, tensors), shard_bytes=100_000
    )
    writers.write_json(tmp_path / "config.json", models.config_of("gpt-oss"))
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_close(models.reference_logits(tmp_path), models.reference_logits(Fixture("gpt-oss").hf))


def test_what_convert_chose_is_remembered(tmp_path):
    folder = models.random_model(tmp_path / "hf", "llama", tie_word_embeddings=True)
    assert (
        convert(folder, tmp_path / "mt", "--model-name", "llama3.1-8b", "--dtype", "bfloat16") == 0
    )
    assert {array.dtype.name for array in open_checkpoint(tmp_path / "mt").arrays.values()} == {
        "bfloat16"
    }
    logits = load_model(folder, load_parameters_path=tmp_path / "mt", dtype="float32")(TOKENS)
    models.assert_close(logits, models.rounded_reference_logits(folder))
    with pytest.raises(WeightsError, match=r"written for model_name=llama3\.1-8b"):
        load_model(folder, load_parameters_path=tmp_path / "mt", model_name="llama2-7b")


def test_existing_data_is_replaced_only_by_force_and_never_if_it_is_the_input(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes").write_text("mine")
    assert convert(LLAMA.hf, tmp_path / "out") == 2
    assert "--force" in capsys.readouterr().err
    assert convert(LLAMA.hf, tmp_path / "out", "--force") == 0
    assert not (tmp_path / "out/notes").exists()
    assert (
        convert(LLAMA.hf, tmp_path / "out", "--force", "--load-parameters-path", tmp_path / "out/0")
        == 2
    )
    assert open_checkpoint(tmp_path / "out").step == 0


def test_a_model_that_maxtext_would_compute_differently_is_refused(tmp_path, capsys):
    rope = models.config_of("llama3.1")["rope_parameters"] | {"factor": 32.0}
    assert (
        convert(models.copy_of("llama3.1", tmp_path / "hf", rope_parameters=rope), tmp_path / "out")
        == 2
    )
    assert "factor is 32.0 in config.json and 8.0 in MaxText" in capsys.readouterr().err
    kinds = ["full_attention", "sliding_attention"] * 3
    assert (
        convert(models.copy_of("gemma2", tmp_path / "g", layer_types=kinds), tmp_path / "out") == 2
    )
    assert "order of sliding and full layers" in capsys.readouterr().err
    assert convert(Fixture("olmo3").hf, tmp_path / "out") == 2
    assert "add --allow-other-logits" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("case", ["trained", "merged", "nested", "kept", "asked"])
def test_config_json_has_a_dtype_in_which_transformers_loses_nothing(case, tmp_path):
    base = tmp_path / "base"
    fixture = Fixture("gemma3") if case == "nested" else LLAMA
    assert convert(fixture.hf, base, "--to", "huggingface", "--dtype", "bfloat16") == 0
    values = json.loads((base / "config.json").read_text())
    assert values["dtype"] == values["torch_dtype"] == "bfloat16"
    keys = [] if case in ("kept", "merged") else [f"load_parameters_path={fixture.path}"]
    if case == "merged":
        keys.append(f"hf_lora_adapter_path={loras.peft_adapter(base, tmp_path).adapter}")
    if case == "nested":
        nested = {"model_type": "gemma3", "text_config": values, "torch_dtype": "bfloat16"}
        (base / "config.json").write_text(json.dumps(nested))
    keys += ["dtype=bfloat16"] * (case == "asked")
    assert convert(base, tmp_path / "out", "--to", "huggingface", *keys) == 0

    written = json.loads((tmp_path / "out/config.json").read_text())
    expected = "bfloat16" if case in ("kept", "asked") else "float32"
    assert written["dtype"] == written["torch_dtype"] == expected
    held = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    for name, stored in load_file(tmp_path / "out/model.safetensors").items():
        np.testing.assert_array_equal(held[name].float(), stored.astype(np.float32), err_msg=name)


def test_a_config_and_a_tokenizer_from_elsewhere_are_the_ones_written(tiny_llama, tmp_path):
    own = models.copy_of("llama3.1", tmp_path / "own", rms_norm_eps=0.5)
    keys = f"hf_config_path={own}", f"tokenizer_path={tiny_llama}"
    assert convert(Fixture("llama3.1").hf, tmp_path / "out", "--to", "huggingface", *keys) == 0
    assert load_model(tmp_path / "out").config == load_model(own).config
    assert (tmp_path / "out/tokenizer.json").exists()
