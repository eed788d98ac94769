"""What the release wrote still loads, and still trains."""

import shutil

import numpy as np
import pytest

from maxtext_vllm import load_model
from tests.helpers import models
from tests.helpers.models import assert_close
from tests.release import training

DATA = models.DATA.parent / "release"
RECORDED = np.load(DATA / "logits.npz")
TOKENS = RECORDED["tokens"]


def load(checkpoint=None, source="huggingface"):
    path = checkpoint and DATA / checkpoint
    return load_model(DATA / source, load_parameters_path=path, dtype="float32")


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_converts_maxtext_output_gives_the_recorded_logits(layout):
    assert_close(load(layout, source=layout)(TOKENS), RECORDED[layout])


def test_converts_hugging_face_output_gives_the_recorded_logits():
    assert_close(load()(TOKENS), RECORDED["huggingface"])
    assert_close(models.reference_logits(DATA / "huggingface", TOKENS), RECORDED["huggingface"])


@pytest.mark.parametrize("run", ["tunix-huggingface", "tunix-maxtext"])
def test_a_tunix_run_gives_the_recorded_logits(run):
    settings = {"normalize_embedding_logits": False}
    model = load_model(
        DATA / "huggingface",
        load_parameters_path=DATA / run,
        dtype="float32",
        maxtext_config=settings,
    )
    assert_close(model(TOKENS), RECORDED[run])


@pytest.mark.parametrize(
    ("run", "start"), [("tunix-huggingface", None), ("tunix-maxtext", "scanned")]
)
def test_tunix_resumes_a_run_as_if_it_had_never_stopped(run, start, tmp_path):
    folder = shutil.copytree(DATA / run, tmp_path / "run")
    model = load(start)
    assert np.abs(model(TOKENS) - RECORDED[run]).max() > 0.1
    trainer = training.trainer_for(model, folder, training.SAVED_STEPS)
    assert trainer.train_steps == training.SAVED_STEPS
    assert_close(model(TOKENS), RECORDED[run])

    training.train(model, folder, training.SAVED_STEPS + 1)
    assert_close(model(TOKENS), RECORDED[f"{run}-resumed"])
