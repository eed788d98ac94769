"""Whole runs of `train-rl` on a tiny model, with the real Tunix and vLLM."""

import collections
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import types

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tensorboardX.proto.event_pb2 import Event

from maxtext_vllm import load_model
from maxtext_vllm.adapters.tunix.packed.clock import PHASES
from maxtext_vllm.adapters.tunix.train.rl.cluster import Cluster
from tests.helpers import models
from tests.helpers.train_rl import (
    REWARD,
    ROWS,
    arguments,
    assert_same_checkpoint,
    history,
    main,
    program,
    saved,
    train,
    write_rows,
    write_task,
)

pytestmark = pytest.mark.slow

LORA = {"lora.enable_lora": True, "lora.lora_rank": 4, "lora.lora_alpha": 6}


def command(settings, **variables):
    return subprocess.run(
        program(settings), env=os.environ | variables, capture_output=True, text=True, timeout=900
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def served_model(output):
    *command, model = shlex.split(output.splitlines()[-1])
    assert command == ["vllm", "serve"]
    return load_model(model)


@pytest.fixture(scope="module")
def unbroken(tiny_llama, tmp_path_factory):
    """With what makes resuming hard: two updates a batch, each of two parts, and a reference."""
    folder = tmp_path_factory.mktemp("unbroken")
    model = shutil.copytree(tiny_llama, folder / "model")
    settings = write_task(folder, model) | {
        "rl.num_iterations": 2,
        "rl.loss_algo": "gspo-token",
        "train_micro_batch_size": 2,
        "num_batches": 6,
        "learning_rate": 1e-3,
        "checkpoint_period": 2,
        "max_num_checkpoints_to_keep": 2,
        "eval_interval": 3,
        "eval_sampling_strategy": "liberal",
        "num_eval_passes": 8,
        "eval_make_lst": True,
    }
    assert train(settings) == 0
    return types.SimpleNamespace(settings=settings, run=folder / "runs/run", model=model)


@pytest.fixture
def copied(unbroken, tmp_path):
    """The settings of a copy of that run."""
    shutil.copytree(unbroken.run, tmp_path / "run")
    return unbroken.settings | {"base_output_directory": tmp_path}


def test_a_run_learns_and_says_how_to_serve_it(unbroken, capsys):
    held_out = {line["step"]: line for line in history(unbroken.run) if "held_out_reward" in line}
    assert list(held_out) == [0, 3, 6]
    assert held_out[6]["held_out_reward"] > held_out[0]["held_out_reward"] + 0.15
    listed = list(map(json.loads, (unbroken.run / "held_out_0.jsonl").read_text().splitlines()))
    rewards = np.reshape([line["reward"] for line in listed], (8, 8))
    assert held_out[0]["held_out_reward"] == rewards.mean()
    assert held_out[0]["held_out_best"] == rewards.max(0).mean() > rewards.mean()
    assert (unbroken.run / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in unbroken.run.glob("checkpoints/actor/*")) == ["4", "6"]

    before = contents(unbroken.run)
    assert train(unbroken.settings) == 0  # It has finished, so this only reports.
    assert contents(unbroken.run) == before
    model = served_model(capsys.readouterr().out)
    trained = saved(unbroken.run, 6, "model_params")["base/decoder/decoder_norm/scale/value"]
    np.testing.assert_array_equal(model.decoder.decoder_norm.scale[...], trained)


def test_tensorboard_gives_a_steps_figures_one_number(unbroken):
    steps = collections.defaultdict(set)
    for path in unbroken.run.glob("tensorboard/events.*"):
        data = path.read_bytes()
        while data:  # A record has its length, the event, and a checksum of each.
            length = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                steps[value.tag].add(event.step)
    for name in "run/reward", "rewards/train/mean", "actor/train/loss", "actor/train/learning_rate":
        assert steps[name] == {1, 2, 3, 4, 5, 6}, name
    assert steps["run/held_out_rewards/low"] == {0, 3, 6}


def test_evaluate_gives_the_runs_own_figures(unbroken, tmp_path, capsys):
    words = [*arguments(unbroken.settings), "--json", "--completions", f"{tmp_path}/a.jsonl"]
    assert main(["evaluate", str(unbroken.run), *words]) == 0
    report, last = json.loads(capsys.readouterr().out), history(unbroken.run)[-1]
    assert report["reward"] == report["rewards"]["low"]
    assert report["reward"]["low"] < report["reward"]["mean"] < report["reward"]["high"]
    assert report["reward"]["mean"] == pytest.approx(last["held_out_reward"])
    assert report["best"]["mean"] == pytest.approx(last["held_out_best"])
    assert (tmp_path / "a.jsonl").read_text() == (unbroken.run / "held_out_6.jsonl").read_text()


def test_killed_and_resumed_it_ends_as_an_unbroken_run(unbroken, tmp_path, capsys):
    settings = unbroken.settings | {"base_output_directory": tmp_path}
    run = tmp_path / "run"
    # The reward is called for two trials, two evaluations and six half batches before step 4.
    assert command(settings, KILL_AT_CALL="12").returncode == -signal.SIGKILL
    assert history(run)[-1]["step"] == 3
    assert [path.name for path in run.glob("checkpoints/actor/*")] == ["2"]
    # As if it had been killed while writing.
    shutil.copytree(run / "checkpoints/actor/2", run / "checkpoints/actor/4.orbax-checkpoint-tmp")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')

    assert train(settings) == 0
    progress = capsys.readouterr().err
    assert "Step 3/6: reward" in progress and "Step 2/6" not in progress
    assert history(run) == history(unbroken.run)
    assert all(line.get("groups_with_signal", 1) for line in history(run))  # Each step mattered.
    assert_same_checkpoint(run, unbroken.run, 6)


def test_however_it_is_stopped_it_saves_its_last_step(unbroken, tmp_path, monkeypatch, capsys):
    settings = unbroken.settings | {"base_output_directory": tmp_path, "checkpoint_period": 50}
    run = tmp_path / "run"
    update = Cluster.update_actor

    def signal_within(part, number):
        """A step has four parts: two halves of the batch, for each of two updates."""
        parts = itertools.count(1)

        def interrupted(self, batches, *rest):
            def signalling():
                if next(parts) == part:
                    signal.raise_signal(number)
                yield from batches

            update(self, signalling(), *rest)

        monkeypatch.setattr(Cluster, "update_actor", interrupted)

    def steps():
        latest = max(int(path.name) for path in run.glob("checkpoints/actor/*"))
        return latest, history(run)[-1]["step"]

    signal_within(5, signal.SIGTERM)  # Half of a gradient has been summed, and is dropped.
    with pytest.raises(SystemExit, match="143"):
        train(settings)
    assert steps() == (1, 1) and "Saved step 1." in capsys.readouterr().err
    signal_within(2, signal.SIGINT)  # After one of its two updates, the step is finished.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    assert train(settings) == 130
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert steps() == (2, 2)
    monkeypatch.undo()

    # Two trials, three steps and an evaluation come before the second half of step 6.
    monkeypatch.setenv("FAIL_AT_CALL", "11")
    assert train(settings) == 2
    assert steps() == (5, 5) and "The judge is down" in capsys.readouterr().err
    monkeypatch.undo()
    assert train(settings) == 0
    assert history(run) == history(unbroken.run)
    assert_same_checkpoint(run, unbroken.run, 6)


def test_with_no_lengths_each_row_that_fits_is_used_at_a_ratio_of_1(tiny_llama, batches, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    values = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 304}
    (model / "config.json").write_text(json.dumps(values))
    (model / "generation_config.json").write_text('{"eos_token_id": 2}')  # It rarely samples that.
    settings = write_task(tmp_path, model) | {"num_test_batches": 0, "grpo_beta": 0}
    del settings["max_prefill_predict_length"], settings["max_target_length"]
    rows = [{"prompt": "w6 " * n, "word": "w6"} for n in (301, 300, 297, 290)]  # And 3 more.
    write_rows(settings["dataset_name"], rows)
    changes = {"batch_size": 3, "num_batches": 1, "enable_data_shuffling": False}
    assert train(settings, **changes, use_rollout_logps=True) == 0
    ((batch, figures),) = batches
    assert batch.prompt_mask.sum(1)[::4].tolist() == [303, 300, 293]
    assert batch.completion_mask.sum(1).reshape(3, 4).max(1).tolist() == [1, 4, 11]
    assert batch.old_per_token_logps is not None and batch.sampler_is_weights is None
    models.assert_close(np.array([figures["is_ratio/min"], figures["is_ratio/max"]]), 1, 1e-3)


def test_in_bfloat16_no_update_is_lost_and_the_sampler_is_corrected(batches, tmp_path):
    model = models.copy_of("mixtral", tmp_path / "m")
    models.write_tokenizer(model)
    settings = write_task(tmp_path, model) | {"dtype": "bfloat16", "weight_dtype": "bfloat16"}
    changes = {"num_batches": 1, "num_test_batches": 0, "grpo_beta": 0, "adam_weight_decay": 0}
    assert train(settings, **changes, learning_rate=3e-6) == 0
    ((batch, figures),) = batches
    assert 0.8 < figures["sampler_is/weight_min"] < 0.999
    assert 1.001 < figures["sampler_is/weight_max"] < 1.25
    assert (batch.routed_experts[:, :8][batch.prompt_mask] >= 0).all()
    run = tmp_path / "runs/run"
    trained = saved(run, 1, "model_params")["base/decoder/decoder_norm/scale/value"]
    start = load_model(model, dtype="bfloat16").decoder.decoder_norm.scale[...]
    # Adam's first step moves each number by the learning rate.
    models.assert_close(np.abs(trained - np.asarray(start, np.float32)), 3e-6, 3e-7)
    moments = saved(run, 1, "optimizer_state").values()
    assert {array.dtype.name for array in moments if array.ndim} == {"float32"}


def test_a_run_does_not_resume_as_another(copied, tmp_path, capsys):
    (tmp_path / "other.py").write_text(REWARD.replace("128", "64"))
    other_rows = write_rows(tmp_path / "other.jsonl", [row | {"more": 1} for row in ROWS])
    before = contents(tmp_path / "run")
    for changes, names in [
        ({"learning_rate": 0.02}, "learning_rate"),
        ({"num_batches": 7}, "num_batches,training_data"),
        ({"dataset_name": other_rows}, "training_data,held_out_data"),
        ({"use_chat_template": False}, "training_data,held_out_data"),
        ({"reward_functions_path": tmp_path / "other.py"}, "reward_code"),
        ({"decode_sampling_top_k": 9}, "decode_sampling"),
        ({"seed": 1, "dtype": "bfloat16", "resume_despite": "seed"}, "dtype,seed"),
    ]:
        assert train(copied, **changes) == 2
        assert f"add resume_despite={names}." in capsys.readouterr().err
    assert contents(tmp_path / "run") == before


def test_other_weights_under_the_same_name_are_noticed(unbroken, copied, tmp_path, capsys):
    shutil.rmtree(tmp_path / "run/checkpoints/actor/6")
    model = shutil.copytree(unbroken.model, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * 1.01
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert train(copied, hf_model_name=model, resume_despite="hf_model_name") == 2
    assert "base_weights was" in capsys.readouterr().err
    assert history(tmp_path / "run") == history(unbroken.run)


def test_a_damaged_checkpoint_is_named(copied, tmp_path, capsys):
    shutil.rmtree(tmp_path / "run/checkpoints/actor/6")
    shutil.rmtree(tmp_path / "run/checkpoints/actor/4/optimizer_state")
    assert train(copied) == 2
    assert "Step 4 in" in capsys.readouterr().err


@pytest.mark.parametrize("resumed", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_lora_on_the_samplers_device(resumed, tiny_llama, tmp_path):
    pattern = "decoder/layers/.*(self_attention/query|mlp/wo)"  # As MaxText writes them.
    settings = write_task(tmp_path, tiny_llama) | LORA | {"lora.lora_module_path": pattern}
    settings |= {"checkpoint_period": 3, "async_checkpointing": True}
    result = command(settings, JAX_NUM_CPU_DEVICES="1")
    assert result.returncode == 0, result.stderr
    run = tmp_path / "runs/run"
    assert "rank 4 and alpha 6" in result.stdout
    adapter = saved(run, 5, "model_params")
    assert len(adapter) == 3 * 2 * 2 and all(np.any(array) for array in adapter.values())
    served = served_model(result.stdout)
    kernels = [m.decoder.layers_1.mlp.wo.kernel[...] for m in (served, load_model(tiny_llama))]
    a, b = (adapter[f"base/decoder/layers_1/mlp/wo/kernel_lora_{x}/value"] for x in "ab")
    models.assert_close(kernels[0] - kernels[1], a @ b * 6 / 4, 1e-6)
    if not resumed:
        return

    other = shutil.copytree(run, tmp_path / "runs/other")
    shutil.rmtree(other / "checkpoints/actor/5")
    result = command(settings | {"run_name": "other"}, JAX_NUM_CPU_DEVICES="1")
    assert "Resuming from the checkpoint of step 3" in result.stderr
    assert history(other) == history(run)
    assert_same_checkpoint(other, run, 5)


def test_a_lora_pattern_that_matches_nothing(tiny_llama, tmp_path, capsys):
    assert train(write_task(tmp_path, tiny_llama) | LORA, lora_module_path="qeury") == 2
    assert "matches no projection" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_run_is_made_longer_on_request(unbroken, copied, tmp_path):
    assert train(copied, num_batches=7, resume_despite="num_batches,training_data") == 0
    lines = history(tmp_path / "run")
    assert lines[:-2] == history(unbroken.run) and lines[-1]["step"] == 7
    assert train(copied, num_batches=7) == 0


@pytest.mark.exhaustive
def test_a_diverged_run_saves_nothing(tiny_llama, tmp_path, capsys):
    changes = {"learning_rate": 1e38, "adam_weight_decay": 1e9, "checkpoint_period": 1}
    assert train(write_task(tmp_path, tiny_llama), **changes) == 2
    assert "diverged in step 1" in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/run/checkpoints/actor/*"))


@pytest.mark.exhaustive
def test_with_no_checkpoints_and_no_learning(tiny_llama, tmp_path, capsys):
    settings = write_task(tmp_path, tiny_llama) | {"enable_checkpointing": False}
    (tmp_path / "reward.py").write_text("def low(completions): return [1] * len(completions)")
    assert train(settings, num_test_batches=0) == 0
    output = capsys.readouterr().out
    assert "The reward taught nothing" in output and "vllm serve" not in output
    assert train(settings, num_test_batches=0) == 2
    assert "no checkpoint to go on from" in capsys.readouterr().err


def run_and_resume(settings, **changes):
    """An unbroken run of 5 steps, and its copy that was resumed from step 3."""
    settings = settings | {"checkpoint_period": 3}
    assert train(settings) == 0
    run = settings["base_output_directory"] / "run"
    other = shutil.copytree(run, run.with_name("other"))
    shutil.rmtree(other / "checkpoints/actor/5")
    assert train(settings, run_name="other", **changes) == 0
    assert history(other) == history(run)
    return run, other


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "changes",
    [
        LORA | {"lora.lora_weight_qtype": "nf4", "lora.lora_tile_size": 8, "use_rollout_logps": 1},
        {"enable_tunix_perf_metrics": True, "profiler": "xplane", "stop_strings": "w1"},
    ],
    ids=["qlora", "profiled"],
)
def test_other_runs_resume_too(changes, tiny_llama, tmp_path):
    run, other = run_and_resume(write_task(tmp_path, tiny_llama) | changes)
    assert_same_checkpoint(other, run, 5)
    assert any(run.rglob("*.xplane.pb")) == ("profiler" in changes)


@pytest.mark.exhaustive
def test_a_sharded_moe_resumes_on_other_devices(tmp_path):
    model = models.copy_of("mixtral", tmp_path / "m")
    models.write_tokenizer(model)
    alone = write_task(tmp_path, model) | {"remat_policy": "full"}
    sharded = {
        "trainer_devices_fraction": 0.5,
        "sampler_devices_fraction": 0.5,
        "ici_tensor_parallelism": 2,
        "rollout_tensor_parallelism": 2,
    }
    runs = run_and_resume(alone | sharded, **{key: alone.get(key, 1) for key in sharded})
    weights, resumed = (saved(run, 5, "model_params") for run in runs)
    for path, array in weights.items():  # Sums are in another order. An update is about 1e-3.
        models.assert_close(resumed[path], array, 1e-5)


def test_it_says_where_time_goes_and_compiles_only_at_first(tiny_llama, tmp_path, capsys):
    """Completions end at a stop string, so their lengths differ from step to step."""
    lengths = {"max_target_length": 120, "stop_strings": "[w1]", "num_test_batches": 0}
    assert train(write_task(tmp_path, tiny_llama), **lengths, max_seq_token_per_tpu=512) == 0
    lines = map(json.loads, (tmp_path / "runs/run/metrics.jsonl").read_text().splitlines())
    phases = [line["seconds_in"] for line in lines]
    assert list(phases[-1]) == [*PHASES[:3], *PHASES[4:], "compiling"]
    assert [each["compiling"] > 0 for each in phases] == [True, False, False, False, False]
    output = capsys.readouterr().err
    assert output.count("Compiling.") == 1
    assert output.count("forward and backward") == 5
