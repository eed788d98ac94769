import pytest
from safetensors.numpy import load_file, save_file

from maxtext_vllm.adapters.cli.main import main
from tests.helpers import models
from tests.helpers.models import Fixture, slow_unless


def verify(folder, fixture, *more):
    return main(
        [
            "verify",
            str(folder),
            "--load-parameters-path",
            str(fixture.path),
            "--length",
            "24",
            *more,
        ]
    )


@pytest.mark.parametrize("name", ["llama3.1", "qwen3"])
def test_a_faithful_checkpoint_passes(name, capsys):
    assert verify(Fixture(name).hf, Fixture(name)) == 0
    output = capsys.readouterr().out
    assert "paged against dense: agree" in output
    assert "dense against transformers: agree" in output


def test_the_first_layer_that_departs_is_named(tmp_path, capsys):
    folder = models.copy_of("llama3.1", tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] = (
        tensors["model.layers.1.mlp.up_proj.weight"] * 1.05
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert verify(folder, Fixture("llama3.1")) == 1
    assert "MISMATCH, first at layer 1" in capsys.readouterr().out
    assert verify(folder, Fixture("llama3.1"), "--no-transformers") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["qwen3-next", *(slow_unless(False, n, in_ci=False) for n in ("gemma4-small", "llama4"))],
)
def test_states_shared_caches_and_chunks_pass(name):
    folder = str(Fixture(name).hf)
    assert main(["verify", folder, "--length", "40"]) == 0
    assert main(["verify", folder, "--length", "24", "--rollout"]) == 0
