"""`convert` never removes what it reads, and damage to what it wrote is never read as weights."""

import itertools
import random
import shutil
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest

from maxtext_vllm import ConfigError, WeightsError, initialize
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.weights.export import staging
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import configured_weights
from tests.helpers import models
from tests.helpers.models import Fixture

LLAMA = Fixture("llama3.1")


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def linked(source, folder):
    folder.mkdir()
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    return folder


def the_steps_of_the_run(root):
    shutil.copytree(LLAMA.path.parent, root / "run/checkpoints/0")
    return LLAMA.hf, root / "run/checkpoints", "--load-parameters-path", root / "run"


def a_folder_within_the_checkpoint(root):
    shutil.copytree(LLAMA.path, root / "items")
    return LLAMA.hf, root / "items/ocdbt.process_0", "--load-parameters-path", root / "items"


def links_into_out(root):
    return linked(models.copy_of("llama3.1", root / "out"), root / "source"), root / "out"


def links_through_out(root):
    return linked(linked(LLAMA.hf, root / "out"), root / "source"), root / "out"


def a_link_to_the_source(root):
    (root / "out").symlink_to(models.copy_of("llama3.1", root / "source"))
    return root / "source", root / "out"


def a_linked_tokenizer(root):
    models.write_tokenizer(root / "out")
    source = models.copy_of("llama3.1", root / "source")
    (source / "tokenizer.json").symlink_to("../out/tokenizer.json")
    return source, root / "out"


def the_settings_file(root):
    (root / "out").mkdir()
    (root / "out/run.yml").write_text("dtype: float32")
    return LLAMA.hf, root / "out", root / "out/run.yml"


@pytest.mark.parametrize(
    "arrange",
    [
        the_steps_of_the_run,
        a_folder_within_the_checkpoint,
        links_into_out,
        links_through_out,
        a_link_to_the_source,
        a_linked_tokenizer,
        the_settings_file,
    ],
)
def test_force_never_takes_a_file_that_is_read(arrange, tmp_path, capsys):
    arguments = arrange(tmp_path)
    before = contents(tmp_path)
    assert convert(*arguments, "--force") == 2
    assert "would replace" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_folder_beside_or_within_the_source_may_be_replaced(tmp_path):
    source = models.copy_of("llama3.1", tmp_path / "source")
    for out in source / "converted", source / "converted", source / ".." / "beside":
        assert convert(source, out, "--force", "--to", "huggingface") == 0


def test_every_chat_template_is_kept(tmp_path):
    source = models.copy_of("llama3.1", tmp_path / "source")
    tokenizer = models.write_tokenizer(source)
    tokenizer.chat_template = {"default": "w4", "tool_use": "w5"}
    tokenizer.save_pretrained(source)
    assert convert(source, tmp_path / "out") == 0
    assert (
        type(tokenizer).from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    )


@pytest.mark.slow
@pytest.mark.parametrize("to", ["maxtext", "huggingface"])
def test_no_flipped_bit_changes_a_weight_without_an_error(to, tmp_path):
    def weights():
        settings = initialize(load_parameters_path=tmp_path if to == "maxtext" else "")
        return dict(configured_weights(ModelFiles(tmp_path), settings).tensors())

    assert convert(LLAMA.hf, tmp_path, "--to", to) == 0
    expected = weights()
    files = {tmp_path / name: data for name, data in contents(tmp_path).items()}
    del files[tmp_path / "config.json"]
    rng = random.Random(0)
    errors = 0
    for path in rng.choices(list(files), [len(data) for data in files.values()], k=50):
        damaged = bytearray(files[path])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            np.testing.assert_equal(weights(), expected)
        except (WeightsError, ConfigError):
            errors += 1
        path.write_bytes(files[path])
    assert errors >= 40


def test_orbax_reads_the_checksums_and_checks_them(tmp_path):
    def restored():
        return ocp.PyTreeCheckpointer().restore(tmp_path / "0/items")

    assert convert(LLAMA.hf, tmp_path) == 0
    assert "decoder" in restored()["params"]["params"]
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with pytest.raises(Exception, match=r"(?i)crc|digest|checksum"):
        restored()


_IN_A_MOUNT = """
mount -t tmpfs none "$1" && mkdir "$1/lost+found" || exit 77
"$0" -c '
import sys
from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
out, source = sys.argv[1:]
assert main(["convert", source, out]) == 0
assert main(["convert", source, out, "--force", "--to", "huggingface"]) == 0
load_model(out)
' "$@" >&2 && ls -A "$1"
"""


def test_into_a_real_mount_point(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("This machine lets no process mount. The next test covers the same code.")
    command = ["unshare", "-rm", "sh", "-c", _IN_A_MOUNT, sys.executable, tmp_path, LLAMA.hf]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["config.json", "lost+found", "model.safetensors"], (
        result.stderr
    )


def test_a_mount_point_ends_up_old_or_new_wherever_its_filling_stops(tmp_path, monkeypatch):
    old, new = ["a", "b", "config.json"], ["b", "c", "config.json"]
    rename = type(tmp_path).rename
    outcomes = []

    def failing_rename(path, target):
        if next(renames) == stop:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(staging, "_is_fixed", lambda folder: True)
    monkeypatch.setattr(type(tmp_path), "rename", failing_rename)
    for stop in range(7):
        renames = itertools.count()
        (out := tmp_path / str(stop)).mkdir()
        for name in old:
            (out / name).write_text("old")
        with pytest.raises(KeyboardInterrupt), staging.staged(out, force=True) as folder:
            for name in new:
                (folder / name).write_text("new")
        outcomes.append({path.name: path.read_text() for path in out.iterdir()})
    assert outcomes == [dict.fromkeys(old, "old")] * 4 + [dict.fromkeys(new, "new")] * 3
