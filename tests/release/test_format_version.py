"""What we write says its version, and a later version is refused on every way in."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file
from tunix.sft.checkpoint_manager import CheckpointManager

from maxtext_vllm import ConfigError, TunixMaxTextAdapter, WeightsError, initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.weights.trainer.live import LiveWeights
from tests.helpers import models
from tests.release import training

KEY = "maxtext_vllm_format_version"
REMEDY = "format version 2.*up to version 1.*Upgrade maxtext-vllm"
SOURCE = models.DATA.parent / "release" / "huggingface"


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    assert run("convert", SOURCE, folder / "maxtext") == 0
    assert run("convert", SOURCE, folder / "hf", "--to", "huggingface") == 0
    keys = "model_name=llama3.1-8b", "--write-config", folder / "inspected"
    assert run("inspect", folder / "maxtext", *keys) == 0
    return folder


def read(path):
    return json.loads(path.read_text())


def test_everything_that_is_written_is_version_1(written):
    for folder in "maxtext", "hf", "inspected":
        assert read(written / folder / "config.json")[KEY] == 1
    for file in "0/_CHECKPOINT_METADATA", "0/items/_METADATA":
        assert read(written / "maxtext" / file)["custom_metadata"][KEY] == 1
    with safetensors.safe_open(written / "hf/model.safetensors", "numpy") as file:
        assert file.metadata()[KEY] == "1"
    assert nnx.state(load_model(SOURCE))["huggingface_convention"][...].tolist() == [1]


def set_version(path, version):
    if path.suffix == ".safetensors":
        save_file(load_file(path), path, {"format": "pt", KEY: str(version)})
        return
    values = read(path)
    values.get("custom_metadata", values)[KEY] = version
    path.write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("kind", "file", "error"),
    [
        ("hf", "config.json", ConfigError),
        ("hf", "model.safetensors", WeightsError),
        ("maxtext", "0/_CHECKPOINT_METADATA", WeightsError),
        ("maxtext", "0/items/_METADATA", WeightsError),
    ],
)
def test_a_later_file_is_refused(kind, file, error, written, tmp_path, capsys):
    folder = shutil.copytree(written / kind, tmp_path / "later")
    checkpoint = folder if kind == "maxtext" else None
    flags = ["--load-parameters-path", folder] if checkpoint else []
    set_version(folder / file, 2)
    with pytest.raises(error, match=REMEDY):
        load_model(folder, load_parameters_path=checkpoint)
    for command in (
        ["inspect", folder],
        ["convert", folder, tmp_path / "out", *flags],
        ["verify", folder, *flags],
    ):
        assert run(*command) == 2
        assert "Upgrade maxtext-vllm" in capsys.readouterr().err

    for version in 0, "next", 1.5, None:
        set_version(folder / file, version)
        with pytest.raises(error, match="which is no version"):
            load_model(folder, load_parameters_path=checkpoint)


def test_a_later_config_is_refused_by_vllm(written, tmp_path):
    from vllm.config import ModelConfig

    from maxtext_vllm.adapters.vllm.config.model import register

    register()
    folder = shutil.copytree(written / "hf", tmp_path / "later")
    set_version(folder / "config.json", 2)
    with pytest.raises(ValueError, match=REMEDY):
        ModelConfig(model=str(folder), skip_tokenizer_init=True)


def later_model():
    model = load_model(SOURCE, dtype="float32")
    model.huggingface_convention.set_value(jax.numpy.full(1, 2.0))
    return model


def test_a_later_tunix_run_is_neither_loaded_nor_resumed(tmp_path):
    manager = CheckpointManager(str(tmp_path))
    manager.save(1, TunixMaxTextAdapter(later_model()), force=True)
    manager.close()
    with pytest.raises(WeightsError, match=REMEDY):
        load_model(SOURCE, load_parameters_path=tmp_path)
    with pytest.raises(WeightsError, match=REMEDY):
        training.trainer_for(load_model(SOURCE, dtype="float32"), tmp_path, 2)


def test_a_later_state_is_not_synced():
    model = later_model()
    state = nnx.state(model)
    for form in state, jax.tree.map(np.asarray, nnx.to_pure_dict(state)):
        with pytest.raises(WeightsError, match=REMEDY):
            LiveWeights(form, model.config, None, initialize())
