"""Training with images, on tiny models of every vision family, beside transformers."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.packed.models import parts_of
from maxtext_vllm.adapters.tunix.train import models
from maxtext_vllm.adapters.tunix.train.progress import Progress
from maxtext_vllm.adapters.tunix.train.settings.supervised import read_settings
from maxtext_vllm.adapters.tunix.train.supervised.inputs import Inputs
from maxtext_vllm.adapters.tunix.train.supervised.objectives import Imitation, batch_of
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.model.vision.spans import Spans
from maxtext_vllm.runtime.media.host_encoder import HostEncoder
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.training.scorer import PackedScorer
from maxtext_vllm.weights.export.writers import their_tensors
from tests.helpers.engines import engine
from tests.helpers.models import slow_unless
from tests.helpers.train_rl import (
    arguments,
    assert_same_checkpoint,
    history,
    main,
    train,
    write_rows,
)
from tests.helpers.vision_models import NAMES, TOLERANCE, ask, marker, picture, reference

PICTURES = {"0.png": picture(0), "1.png": picture(1, 24, 56), "2.png": picture(2)}
LORA = {"lora.enable_lora": True, "lora.lora_rank": 4, "lora.lora_alpha": 6}
IMAGE = {"type": "image"}


def words(text):
    return {"type": "text", "text": text}


# Two begin alike and then have images of one size, two share an image, and one has none.
CHATS = [
    ([words("look at "), IMAGE, words(" and say")], ["0.png"], "kitten"),
    ([words("look at "), IMAGE, words(" and say")], ["2.png"], "puppy"),
    ([words("look at "), IMAGE, words(", or else "), IMAGE], ["0.png", "1.png"], "both"),
    ([words("only some words")], [], "none"),
]


def messages(content, reply):
    return [{"role": "user", "content": content}, {"role": "assistant", "content": [words(reply)]}]


@pytest.fixture
def task(tiny_vision, tmp_path):
    for name, image in PICTURES.items():
        image.save(tmp_path / name)
    chats = [{"messages": messages(asked, reply), "images": own} for asked, own, reply in CHATS]

    def task(name, rows=chats, **changes):
        return {
            "hf_model_name": tiny_vision(name),
            "dataset_name": write_rows(tmp_path / "rows.jsonl", rows),
            "base_output_directory": tmp_path,
            "run_name": "run",
            "batch_size": 4,
            "enable_data_shuffling": False,
            "learning_rate": 1e-2,
            "warmup_steps_fraction": 0,
            **changes,
        }

    return task


def loaded(settings, mesh=None):
    """The examples, the model's parts, and a scorer, as `train-sft` makes them."""
    settings, config = read_settings("train-sft", ["", *arguments(settings, eval_steps=0)])
    inputs = Inputs(settings, config)
    mesh = inputs.mesh if mesh == "all" else serving_mesh()
    inputs.images.vision.load(mesh)
    model = models.load_base(config, mesh)
    return inputs.rows.first, model, PackedScorer(images=inputs.images.vision.table)


def transformers_logprobs(folder, content, names, reply):
    model, processor = reference(folder)
    text = processor.apply_chat_template(messages(content, reply))
    images = [[PICTURES[name] for name in names]] if names else None
    inputs = processor(text=[text], images=images, return_tensors="pt")
    inputs = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    ids, count = inputs["input_ids"][0], len(reply) + 1
    logprobs = model(**inputs, use_cache=False).logits[0, -count - 1 : -1].log_softmax(-1)
    return ids, logprobs[range(count), ids[-count:]]


def gap(folder, examples, model, scorer):
    batch = batch_of(examples, 1)
    found = scorer.scores(parts_of(model), batch, 1.0).logprobs
    gaps = []
    for row, (chat, example) in enumerate(zip(CHATS, examples, strict=True)):
        ids, expected = transformers_logprobs(folder, *chat)
        slot = reference(folder)[0].config.image_token_id
        own = example.sequences[0].ids
        assert np.where(own < model.base.config.vocab.size, own, slot).tolist() == ids.tolist()
        gaps.append(np.abs(found[row, batch.scored[row]] - expected.numpy()).max())
    return np.max(gaps)


def in_ci(name):
    return name in ("idefics3", "qwen3-vl", "gemma3", "gemma4-small")


@pytest.mark.parametrize("name", [slow_unless(n == "qwen3-vl", n, in_ci(n)) for n in NAMES])
def test_the_trainer_has_transformers_logprobs(name, task, tiny_vision):
    arguments = tiny_vision(name), *loaded(task(name))
    assert gap(*arguments) < TOLERANCE

    rows = ImageTable.rows
    faults = [mock.patch.object(ImageTable, "rows", lambda *given: rows(*given)[::-1])]
    if name in ("gemma3", "gemma4"):
        faults += [mock.patch.object(Spans, "last_visible", lambda _, *ends: np.arange(*ends))]
    if name == "qwen3-vl":
        flat = mock.patch.object(Spans, "rope_positions", lambda _, *e: np.arange(*e)[:, None])
        faults += [flat]
    for fault in faults:
        with fault:
            assert gap(*arguments) > 10 * TOLERANCE


@pytest.mark.parametrize("name", [slow_unless(False, n, False) for n in ("qwen3-vl", "gemma3")])
def test_devices_that_split_a_row_give_the_same(name, task, tiny_vision):
    assert gap(tiny_vision(name), *loaded(task(name), "all")) < TOLERANCE


@pytest.mark.parametrize(
    "name", [slow_unless(False, n, n == "qwen3-vl") for n in ("qwen3-vl", "gemma3", "gemma4-small")]
)
def test_the_gradients_are_torchs(name, task, tiny_vision):
    examples, model, scorer = loaded(task(name))
    parts = parts_of(model)
    gradients = scorer.zero_gradients(parts)
    Imitation(scorer, Clock())(parts, examples, gradients)
    paths = {id(variable): path for path, variable in weights(model.base).items()}
    ours = {
        paths[id(variable)]: np.asarray(gradient)
        for key, part in parts.by_name.items()
        for variable, gradient in zip(part.variables, gradients[key], strict=True)
    }

    theirs, _ = reference(tiny_vision(name))
    theirs.requires_grad_(True)
    try:
        loss = -sum(transformers_logprobs(tiny_vision(name), *chat)[1].sum() for chat in CHATS)
        named = {key: each for key, each in theirs.named_parameters() if "language_model" in key}
        expected = dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))
    finally:
        theirs.requires_grad_(False)
    found = dict(their_tensors(model.base.config, ours.items(), None))
    for key, gradient in expected.items():
        own = found[key.replace("language_model.", "")]
        assert np.abs(own - gradient.numpy()).max() < 1e-3 * gradient.abs().max(), key


REWARD = """
def early(completions, image):
    assert {each and each.size for each in image} <= {None, (40, 28), (24, 56)}
    return [sum(map(ord, text)) % 7 / 7 for text in completions]
"""


@pytest.fixture
def rl_task(task, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    images = ["0.png", "2.png", None, "1.png"] * 2
    rows = [{"prompt": f"what is {n // 4}?", "image": each} for n, each in enumerate(images)]
    settings = {
        "reward_functions": f"{tmp_path / 'reward.py'}:early",
        "num_batches": 2,
        "num_test_batches": 0,
        "rl.num_generations": 3,
        "rl.sampler_is": "token",
        "max_prefill_predict_length": 100,
        "max_target_length": 104,
        "stop_strings": "never",
        "trainer_devices_fraction": 0.125,
        "sampler_devices_fraction": 0.125,
        "gc_collect_after_weight_sync": False,
    }
    return lambda name, **changes: task(name, rows, **settings | changes)


@pytest.mark.parametrize("name", [slow_unless(False, n, n == "gemma3") for n in NAMES])
def test_the_sampler_and_the_trainer_share_one_encoding(name, rl_task, batches):
    tokens = {"gemma3": 24, "gemma4": 80}.get(name, 16)  # So that a step would cut an image.
    settings = rl_task(name, max_num_batched_tokens=tokens, max_num_seqs=8, use_multimodal=True)
    if name == "qwen3-vl":  # It samples ahead, on a thread, with weights that stay as they are.
        settings |= LORA | {"rl.off_policy_steps": 1, "learning_rate": 0}
    with mock.patch.object(
        HostEncoder, "__call__", autospec=True, side_effect=HostEncoder.__call__
    ) as encoded:
        assert train(settings) == 0
    assert encoded.call_count == len(PICTURES)
    assert len(batches) == 2
    for *_, figures in batches:
        assert figures["sampler_trainer/logp_diff_max"] < TOLERANCE


@pytest.mark.slow
@pytest.mark.exhaustive
def test_evaluate_gives_transformers_answers(rl_task, tiny_vision, tmp_path):
    settings = rl_task("qwen3-vl", max_target_length=101, num_test_batches=2)
    del settings["num_batches"], settings["hf_model_name"]
    folder, listed = tiny_vision("qwen3-vl"), tmp_path / "completions.jsonl"
    assert main(["evaluate", str(folder), *arguments(settings), "--completions", str(listed)]) == 0
    model, processor = reference(folder)
    lines = map(json.loads, listed.read_text().splitlines())
    for line, name in zip(lines, ["0.png", "2.png", None, "1.png"] * 2, strict=True):
        inputs = processor(text=line["prompt"], images=PICTURES.get(name), return_tensors="pt")
        assert line["completion"] == processor.decode(model(**inputs).logits[0, -1].argmax())


ASKED = [{"question": f"say {n}", "answer": "kitten", "image": f"{n % 2}.png"} for n in range(16)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param(
            "idefics3", {"mm_processor_kwargs.do_image_splitting": False}, marks=pytest.mark.slow
        ),
        pytest.param("idefics3", LORA, marks=pytest.mark.slow),
        *(
            pytest.param(*each, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for each in [
                ("qwen3-vl", {"mm_processor_kwargs.max_pixels": 512}),
                ("qwen3.5-moe", LORA),
                ("gemma3", {}),
                ("gemma4-small", {"mm_processor_kwargs.max_soft_tokens": 140}),
                ("llama4", {"mm_processor_kwargs.max_patches": 2}),
            ]
        ),
    ],
)
def test_a_run_serves_images_as_it_was_trained_on_them(name, changes, task, tmp_path):
    held_out = write_rows(tmp_path / "test.jsonl", [{**ASKED[0], "image": "2.png"}])
    settings = task(name, ASKED, eval_dataset_name=held_out, steps=2, **changes)
    assert train(settings, "train-sft") == 0
    before, *_, after = (line.get("held_out_loss") for line in history(tmp_path / "run"))
    assert after < before - 10 * TOLERANCE
    with engine(tmp_path / "run", max_model_len=256, max_logprobs=-1) as llm:
        prompt = f"{marker(name)}say 0;kitten;", [PICTURES["2.png"]]
        (result,) = ask(llm, [prompt], max_tokens=1, prompt_logprobs=0)
    reply = [*zip(result.prompt_logprobs, result.prompt_token_ids, strict=True)][-len("kitten;") :]
    assert abs(-np.mean([row[token].logprob for row, token in reply]) - after) < TOLERANCE


def stop_after_a_step(settings, command):
    finish = Progress.finish_step

    def stopping(progress, figures):
        finish(progress, figures)
        raise ConfigError("Stopped.")

    with mock.patch.object(Progress, "finish_step", stopping):
        assert train(settings, command)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rl_resumes_to_the_same_weights(rl_task, tmp_path):
    settings = rl_task("idefics3")
    assert train(settings, run_name="whole") == 0
    stop_after_a_step(settings, "train-rl")
    assert [line["step"] for line in history(tmp_path / "run")] == [1]
    assert train(settings) == 0
    assert_same_checkpoint(tmp_path / "run", tmp_path / "whole", 2)


@pytest.mark.slow
def test_dpo_resumes_to_the_same_weights_unless_an_image_has_changed(task, tmp_path, capsys):
    pairs = [{"prompt": r["question"], "chosen": "yes", "rejected": "no"} | r for r in ASKED]
    settings = task("idefics3", pairs, steps=2, eval_steps=0)
    assert train(settings, "train-dpo", run_name="whole") == 0
    stop_after_a_step(settings, "train-dpo")
    assert train(settings, "train-dpo", **{"mm_processor_kwargs.resample": 2})
    assert "mm_processor_kwargs was" in capsys.readouterr().err
    picture(7).save(tmp_path / "0.png")
    assert train(settings, "train-dpo")
    assert "training_data was" in capsys.readouterr().err
    PICTURES["0.png"].save(tmp_path / "0.png")
    assert train(settings, "train-dpo") == 0
    assert history(tmp_path / "run") == history(tmp_path / "whole")
    assert history(tmp_path / "run")[-1]["margin"] > 0
    assert_same_checkpoint(tmp_path / "run", tmp_path / "whole", 2)
