"""Whole runs of `train-sft`, `train-dpo` and `train-distill` on tiny models, beside torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
import yaml
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem

from maxtext_vllm import load_model
from maxtext_vllm.adapters.tunix.train.folder import folder_of, opened
from maxtext_vllm.adapters.tunix.train.settings.supervised import read_settings
from maxtext_vllm.errors import ConfigError
from tests.helpers import hosts, models, servers
from tests.helpers.train_rl import (
    assert_same_checkpoint,
    history,
    main,
    program,
    saved,
    train,
    write_rows,
)

TEMPLATE = (
    "<s>{% for m in messages %} {{ 'w5' if m.role == 'assistant' else 'w4' }} {{ m.content }} </s>"
    "{% endfor %}{% if add_generation_prompt %} w5{% endif %}"
)
LORA = {"lora.enable_lora": True, "lora.lora_rank": 4, "lora.lora_alpha": 6}
RATE, STEPS = 1e-3, 3


def rows_for(command, count=4 * STEPS - 1):
    rng = np.random.default_rng(0)

    def turn(role):
        words = rng.integers(6, 256, rng.integers(1, 30))
        return [{"role": role, "content": " ".join(f"w{n}" for n in words)}]

    if command == "train-dpo":
        sides = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        return [{name: turn(role) for name, role in sides.items()} for _ in range(count)]
    roles = ["user", "assistant"]
    return [{"messages": [turn(r)[0] for r in roles * (1 + n % 2)]} for n in range(count)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = models.copy_of("qwen3", tmp_path_factory.mktemp("teacher") / "m")
    models.write_tokenizer(folder)
    return folder


@pytest.fixture
def task(tiny_llama, teacher, tmp_path):
    def task(command, **changes):
        taught = {"teacher_overrides.hf_model_name": teacher, "distill_temperature": 2}
        return {
            "hf_model_name": tiny_llama,
            "dataset_name": write_rows(tmp_path / f"{command}.jsonl", rows_for(command)),
            "chat_template": TEMPLATE,
            "base_output_directory": tmp_path,
            "run_name": "run",
            "batch_size": 4,
            "eval_steps": 0,
            "enable_data_shuffling": False,
            "learning_rate": RATE,
            "learning_rate_final_fraction": 1,
            "gradient_clipping_threshold": 1,
            "adam_eps": 1e-4,  # Or the sign of a gradient of nearly 0 would decide a whole step.
            **({"dpo.dpo_label_smoothing": 0.1} if command == "train-dpo" else {}),
            **(taught if command == "train-distill" else {}),
            **changes,
        }

    return task


def logits_and_targets(model, messages):
    """Of the assistant's tokens, found from the template's own words."""
    ids, trained = [1], [False]
    for message in messages:
        own = message["role"] == "assistant"
        words = [int(word[1:]) for word in message["content"].split()]
        ids, trained = [*ids, 4 + own, *words, 2], [*trained, False, *[own] * (len(words) + 1)]
    ids, trained = torch.tensor(ids), torch.tensor(trained)
    return model(ids[None]).logits[0, :-1][trained[1:]], ids[trained]


def torchs_loss(command, model, other, rows):
    entropy = torch.nn.functional.cross_entropy
    if command == "train-dpo":

        def gain(row, side):
            chat = row["prompt"] + row[side]
            own, before = (
                entropy(*logits_and_targets(m, chat), reduction="sum") for m in (model, other)
            )
            return before - own

        margins = 0.1 * torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])
        return -(0.9 * margins.sigmoid().log() + 0.1 * (-margins).sigmoid().log()).mean()
    (own, targets), (taught, _) = (
        map(torch.cat, zip(*(logits_and_targets(m, row["messages"]) for row in rows), strict=True))
        for m in (model, other)
    )
    if command == "train-sft":
        return entropy(own, targets)
    divergence = torch.nn.functional.kl_div(
        (own / 2).log_softmax(1), (taught / 2).softmax(1), reduction="batchmean"
    )
    return 0.5 * 4 * divergence + 0.5 * entropy(own, targets)


def from_pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


COMMANDS = "train-sft", "train-dpo", "train-distill"


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_losses_and_weights_are_torchs(command, task, tiny_llama, teacher, tmp_path):
    """It trains on 8 devices, and the last batch is short."""
    assert train(task(command, ici_tensor_parallelism=2), command) == 0
    model = from_pretrained(tiny_llama)
    other = from_pretrained(teacher if command == "train-distill" else tiny_llama)
    other.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), 1e-4, 0.1)
    for step, line in zip(range(STEPS), history(tmp_path / "run"), strict=True):
        with torch.enable_grad():
            loss = torchs_loss(command, model, other, rows_for(command)[4 * step :][:4])
            optimizer.zero_grad()
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["gradient_norm"] == pytest.approx(norm.item(), rel=1e-3)
        optimizer.step()
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    for ours, theirs in zip(
        from_pretrained(tmp_path / "out").parameters(), model.parameters(), strict=True
    ):
        models.assert_close(ours.detach().numpy(), theirs.detach().numpy(), 2e-5)
    assert "w5" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def on_one_device(settings, command, **options):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.Popen(program(settings, command), env=variables, **options)


ON_POLICY = {"distill_on_policy": True, "max_target_length": 110, "learning_rate": 1e-2}
QLORA = LORA | {"lora.lora_weight_qtype": "nf4", "lora.lora_tile_size": 8}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "changes"), list(zip(COMMANDS, [{}, QLORA, ON_POLICY], strict=True))
)
def test_killed_and_resumed_it_ends_as_an_unbroken_run(command, changes, task, tmp_path):
    settings = task(command, num_epoch=8, eval_steps=1, checkpoint_period=5, **changes)
    assert on_one_device(settings | {"run_name": "unbroken"}, command).wait() == 0
    process = on_one_device(settings, command, stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if line.startswith("Step 7/"))
    process.kill()
    assert (
        process.wait() == -signal.SIGKILL and not (tmp_path / "run/checkpoints/actor/20").exists()
    )
    assert on_one_device(settings, command).wait() == 0
    assert (lines := history(tmp_path / "run")) == history(tmp_path / "unbroken")
    assert_same_checkpoint(tmp_path / "run", tmp_path / "unbroken", 20)
    assert lines[-2]["loss"] < lines[1]["loss"]
    assert lines[-1]["held_out_loss"] < lines[0]["held_out_loss"] or command != "train-distill"


@pytest.mark.slow
def test_each_stage_needs_only_the_last_ones_folder(task, tiny_llama, tmp_path, monkeypatch):
    """Both have LoRA, and the first names its base by a relative path."""
    shutil.copytree(tiny_llama, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    assert train(task("train-sft", hf_model_name="base", run_name="sft", **LORA), "train-sft") == 0
    monkeypatch.chdir(tmp_path / "sft")
    second = task("train-dpo", hf_model_name=tmp_path / "sft", chat_template="", **LORA)
    assert train(second, "train-dpo") == 0
    expected = np.array(load_model(tiny_llama).decoder.layers_1.mlp.wo.kernel[...])
    for run in "sft", "run":
        factors = saved(tmp_path / run, STEPS, "model_params")
        a, b = (factors[f"base/decoder/layers_1/mlp/wo/kernel_lora_{x}/value"] for x in "ab")
        assert np.abs(a @ b).max() > 1e-4
        expected += a @ b * 6 / 4
    model = load_model(tmp_path / "run")
    models.assert_close(model.decoder.layers_1.mlp.wo.kernel[...], expected, 1e-6)

    assert main(["convert", str(tmp_path / "sft"), str(tmp_path / "peft"), "--to", "peft"]) == 0
    adapter = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(tmp_path / "base")
    with servers.serving(tmp_path / "run", tmp_path, *hosts.SMALL) as server:
        chat = [{"role": "user", "content": "w9"}]
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        _, answer = server.ask("v1/chat/completions", messages=chat, **options)
    best = models.log_softmax(np.asarray(model(np.array([[1, 4, 9, 2, 5]]))))[0, -1].max()
    assert answer["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(
        best, abs=1e-4
    )
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="its base cannot be opened"):
        load_model(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("command", COMMANDS)
def test_two_processes_give_ones_weights(command, task, tmp_path):
    settings = task(command, eval_steps=1)
    assert train(settings, command, run_name="alone") == 0
    assert hosts.train(settings, command) == [0, 0]
    weights, expected = (saved(tmp_path / run, STEPS, "model_params") for run in ("run", "alone"))
    for path, array in expected.items():
        models.assert_close(weights[path], array, 1e-5)
    assert len(history(tmp_path / "run")) == STEPS + 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_signal_to_one_host_has_both_save(task, tmp_path):
    def stop(processes):
        while not (tmp_path / "run/metrics.jsonl").exists() or not history(tmp_path / "run"):
            assert processes[1].poll() is None
            time.sleep(0.1)
        processes[1].terminate()

    assert hosts.train(task("train-sft", num_epoch=999), "train-sft", stop) == [143, 143]
    step = history(tmp_path / "run")[-1]["step"]
    assert [path.name for path in tmp_path.glob("run/checkpoints/actor/*")] == [str(step)]


# Of MaxText 0.2.7's files, and of the base.yml under them.
MAXTEXTS = {
    "train-sft": "{use_sft: true, use_tunix_gradient_accumulation: true, packing: true, "
    "sft_train_on_completion_only: true, hf_path: org/chats, train_split: train_sft, "
    "hf_eval_split: test, train_data_columns: [messages], lora: {lora_restore_path: ''}}",
    "train-dpo": "{use_dpo: true, dpo: {algo: dpo, orpo_lambda: 0.1, dpo_beta: 0.1, "
    "max_prompt_length: null}, hf_path: org/chats, model_name: qwen3-0.6b, "
    "tokenizer_path: src/maxtext/assets/tokenizers/qwen3-tokenizer}",
    "train-distill": "{student_overrides: {model_name: llama3.1-8b}, hf_path: org/chats, "
    "teacher_overrides: {model_name: llama3.1-8b}, per_device_batch_size: 2, steps: 200000}",
}
BASE = "{dataset_name: 'c4/en:3.1.0', eval_split: validation, eval_dataset_name: 'c4/en:3.1.0'}"


@pytest.mark.parametrize("command", MAXTEXTS)
def test_maxtexts_files_are_read(command, tmp_path):
    (file := tmp_path / "a.yml").write_text(
        yaml.safe_dump(yaml.safe_load(BASE) | yaml.safe_load(MAXTEXTS[command]))
    )
    settings, config = read_settings(command, ["", file])
    assert (settings.dataset_name, settings.eval_split) == ("org/chats", "test")
    assert config.tokenizer_path is None and (config.model_name or command == "train-sft")
    assert settings.rows_in_batch(config, 4) == (8 if command == "train-distill" else 48)
    typed = ["dataset_name=a.csv", "eval_split=validation", "model_name=qwen3-8b"]
    typed += ["dpo_beta=0.5"] * (command == "train-dpo")
    settings, config = read_settings(command, ["", file, *typed])
    assert (settings.dataset_name, settings.eval_split) == ("a.csv", "validation")
    assert (config.model_name, getattr(settings, "dpo_beta", 0.5)) == ("qwen3-8b", 0.5)


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        ("train-sft", {"dpo.dpo_beta": 0.5}, "It is for train-dpo"),
        ("train-sft", {"rl.num_generations": 4}, "It is for train-rl"),
        ("train-sft", {"teacher_overrides.hf_access_token": "secret"}, "overrides is not impl"),
        ("train-sft", {"quantization": "int8"}, "never quantized"),
        ("train-sft", {"per_device_batch_size": 2}, "Set only one"),
        ("train-sft", {"max_target_length": 2}, "no row that can be used"),
        ("train-sft", {"train_data_columns": "text"}, "row 1 of"),
        ("train-dpo", {"dpo.algo": "orpo"}, "Only algo=dpo"),
        ("train-distill", {"teacher_overrides.hf_model_name": ""}, "Name the teacher"),
        ("train-distill", {"distill_beta": 1}, "Only the logits"),
        ("train-distill", {"distill_on_policy": True, "distill_alpha": 0.5}, "distill_alpha=1"),
    ],
)
def test_a_bad_setting(command, changes, message, task, tmp_path, capsys):
    assert train(task(command, **changes), command) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_teacher_with_other_tokens_is_refused(task, smollm, capsys):
    assert (
        train(task("train-distill", **{"teacher_overrides.hf_model_name": smollm}), "train-distill")
        == 2
    )
    assert "Choose a teacher with the same tokenizer" in capsys.readouterr().err


def test_a_folder_in_a_bucket_is_written_whole_before_each_checkpoint(tmp_path, monkeypatch):
    """A local folder stands for the bucket, behind the path library."""

    class Bucket(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return os.fspath(path).replace("gs:/", str(tmp_path))

    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: Bucket())
    settings, _ = read_settings("train-sft", ["", "base_output_directory=gs://b", "run_name=r"])
    lines = [{"step": step, "seconds": 1} for step in (1, 2, 3)]
    with opened(folder_of(settings), settings) as folder:
        folder.record({"a": 1})
        for line in lines:
            folder.append(line)
        folder.flush()
    with opened(folder_of(settings), settings) as folder:
        assert (folder.history, folder.recorded["a"]) == (lines, 1)
        folder.rewind(2)
    assert len(history(tmp_path / "b/r")) == 2 and not list(tmp_path.glob("b/r/.*"))


def test_weights_and_biases_is_off_unless_asked_for_and_named_if_absent(task, monkeypatch, capsys):
    assert not read_settings("train-sft", [""])[0].enable_wandb
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert train(task("train-sft", enable_wandb=True), "train-sft") == 2
    assert "needs the package wandb" in capsys.readouterr().err
