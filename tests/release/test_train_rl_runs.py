"""The runs that the release began still resume."""

import json
import shutil

import numpy as np
import pytest

from maxtext_vllm import load_model
from tests.helpers import models
from tests.helpers.train_rl import history, main, saved

pytestmark = pytest.mark.slow

DATA = models.DATA.parent / "release"
SETTINGS = {
    "lora": "enable_lora=true lora_rank=2 lora_alpha=6 lora_module_path=.*(query|wo)",
    "bfloat16": "weight_dtype=bfloat16 max_prefill_predict_length=8 max_target_length=12",
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_goes_on_from_its_checkpoint(name, tmp_path, monkeypatch):
    """The first row is over 256 tokens, so the data's digest holds only with the old lengths."""
    folder = shutil.copytree(DATA / "train-rl", tmp_path / "task")
    models.write_tokenizer(shutil.copytree(DATA / "huggingface", folder / "model"))
    monkeypatch.chdir(folder)
    run = folder / name
    before = history(run)
    command = ["train-rl", "rl.yml", f"run_name={name}", *SETTINGS[name].split()]
    # With no learning, the third checkpoint shows what was restored. Short samples save time.
    command += ["learning_rate=0", *["max_target_length=260"] * (name == "lora")]
    assert main([*command, "resume_despite=learning_rate,max_target_length"]) == 0

    assert history(run)[:2] == before[:2] and history(run)[2]["step"] == 3
    old, new = (saved(run, step, "model_params") for step in (2, 3))
    np.testing.assert_equal(new, {path: array.astype(np.float32) for path, array in old.items()})
    old, state = (saved(run, step, "optimizer_state") for step in (2, 3))
    assert state["step/value"] == 3
    for path in (path for path in old if "/nu/" in path):  # A mean of squares, which decays by 1%.
        assert (state[path] >= 0.9899 * old[path].astype(np.float32)).all()
    assert {a.dtype.name for a in (*new.values(), *state.values()) if a.ndim} == {"float32"}
    assert json.loads((run / "train_rl.json").read_text())["kl_loss_mode"] == "kl"
    assert main(command) == 0


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_opens_with_no_other_argument(name, tmp_path, monkeypatch):
    folder = shutil.copytree(DATA / "train-rl", tmp_path / "task")
    shutil.copytree(DATA / "huggingface", folder / "model")
    monkeypatch.chdir(folder)
    key = "lora_restore_path" if name == "lora" else "load_parameters_path"
    named, base = load_model("model", maxtext_config={key: name}), load_model("model")
    tokens = np.arange(3, 9)[None]
    np.testing.assert_array_equal(load_model(name)(tokens), named(tokens))
    assert np.abs(named(tokens) - base(tokens)).max() > 1e-3
