"""A tiny task for `maxtext-vllm train-rl`: to use words from the first half of the vocabulary."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from maxtext_vllm.adapters.cli.main import main

REWARD = """
import os
import signal

calls = 0


def low(completions, word, **columns):
    global calls
    calls += 1
    if calls == int(os.environ.get("KILL_AT_CALL", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    if calls == int(os.environ.get("FAIL_AT_CALL", 0)):
        raise RuntimeError("The judge is down.")
    assert all(f"{w} " in prompt for w, prompt in zip(word, columns["prompts"], strict=True))
    assert not any("</s>" in text for text in completions)
    words = ([w[1:] for w in text.split()] for text in completions)
    return [sum(w.isdigit() and int(w) < 128 for w in each) / 4 for each in words]
"""
ROWS = [{"prompt": f"w{n} w{n + 7}", "word": f"w{n}"} for n in range(6, 166)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_task(folder, model):
    """Its settings. Of 8 devices, the trainer gets the first and the sampler the last."""
    (folder / "reward.py").write_text(REWARD)
    return {
        "hf_model_name": model,
        "dataset_name": write_rows(folder / "rows.jsonl", ROWS),
        "reward_functions_path": folder / "reward.py",
        "reward_functions": "low",
        "base_output_directory": folder / "runs",
        "run_name": "run",
        "batch_size": 4,
        "num_batches": 5,
        "rl.num_generations": 4,
        "learning_rate": 1e-2,
        "max_prefill_predict_length": 8,
        "max_target_length": 12,
        "trainer_devices_fraction": 0.125,
        "sampler_devices_fraction": 0.125,
        "gc_collect_after_weight_sync": False,
    }


def arguments(settings, **changes):
    return [f"{key}={value}" for key, value in (settings | changes).items()]


def train(settings, command="train-rl", **changes):
    return main([command, *arguments(settings, **changes)])


def program(settings, command="train-rl"):
    return [Path(sys.executable).with_name("maxtext-vllm"), command, *arguments(settings)]


def assert_same_checkpoint(run, other, step, role="actor"):
    for item in "model_params", "optimizer_state":
        np.testing.assert_equal(saved(run, step, item, role), saved(other, step, item, role))


def history(run):
    """Without the times."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "seconds" not in key} for line in lines]


def saved(run, step, item, role="actor"):
    """By each array's path."""
    path = run / f"checkpoints/{role}/{step}/{item}"
    checkpointer = ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(path).item_metadata.tree
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    leaves = jax.tree.leaves_with_path(checkpointer.restore(path, restore_args=on_host))
    return {jax.tree_util.keystr(key, simple=True, separator="/"): leaf for key, leaf in leaves}
