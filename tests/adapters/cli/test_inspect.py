import json

import pytest

from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.families import read_config
from tests.helpers import models
from tests.helpers.models import Fixture

LLAMA = Fixture("llama3.1")


@pytest.mark.parametrize("fixture", models.CHECKPOINTS, ids=str)
def test_inspect_writes_the_config_that_the_model_came_from(fixture, tmp_path, capsys):
    hidden = ("window_size", "soft_cap", "per_tok", "routing_group", "routing_groups")
    hidden += ("gdn_num_key_heads", "partial_rotary_factor")
    keys = [
        f"{key}={value}" for key, value in fixture.meta["overrides"].items() if key.endswith(hidden)
    ]
    arguments = [
        "inspect",
        str(fixture.path),
        "--write-config",
        str(tmp_path),
        f"model_name={fixture.model_name}",
    ]
    assert main([*arguments, *keys]) == 0
    written, original = (
        json.loads((tmp_path / "config.json").read_text()),
        models.config_of(fixture.name),
    )
    if fixture.name == "olmo3":  # MaxText gives every layer the YaRN.
        ropes = original["rope_parameters"]
        ropes["sliding_attention"] = ropes["full_attention"]
    assert read_config(written).layers == read_config(original).layers
    assert read_config(written).vocab == read_config(original).vocab
    assert f"layout {fixture.layout}" in " ".join(capsys.readouterr().out.split())
    assert main([*arguments, *keys]) == 2


def test_inspect_describes_a_run_and_a_hugging_face_folder(tmp_path, capsys):
    assert main(["inspect", str(models.DATA / "llama3.1-train")]) == 0
    assert main(["inspect", str(Fixture("mixtral").hf)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for fact in (
        "kind training state",
        "step 2",
        "hidden_size 48",
        "parameters 76,752",
        "family mixtral",
    ):
        assert fact in text
    assert main(["inspect", str(LLAMA.path), "--write-config", str(tmp_path)]) == 2
    assert "model_name" in capsys.readouterr().err
