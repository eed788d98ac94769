"""Makes `forms/`: the layouts that MaxText's training loop writes under its various settings.

    MAXTEXT_PYTHON -m tests.data.checkpoints.make_forms [NAME ...]

Each run starts from random weights and takes two steps. The logits are those of the model that it
then holds in memory, so they owe nothing to any reading of the checkpoint.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.data.checkpoints import make
from tests.helpers import offline

OUT = Path(__file__).parent / "forms"


def llama(name="llama3.1-8b", layers=2):
    return "llama3.1", make.spec(name, (), 16, 4, 2, 8, 12, layers)


def deepseek(layers):
    sizes = {"experts": 8, "top": 3, "dense": 1, "moe_mlp": 4}
    return "deepseek3", make.spec("deepseek3-671b", (), 16, 2, 2, 8, 12, layers, **sizes)


def stages(**settings):
    return {"ici_pipeline_parallelism": 2, "num_pipeline_microbatches": 2, **settings}


MOE = "qwen3-moe", make.spec("qwen3-30b-a3b", (), 16, 4, 2, 8, 12, 2, experts=3, top=2)
QWEN = "qwen2.5", make.spec("qwen2.5-7b", (), 16, 8, 4, 4, 12, 2)
GEMMA2 = "gemma2", make.spec("gemma2-2b", (), 16, 4, 2, 8, 12, 4, window=16)
GEMMA3 = "gemma3", make.spec("gemma3-4b", (), 16, 2, 1, 4, 12, 12, window=16)
GPT_OSS = "gpt-oss", make.spec("gpt-oss-20b", (), 16, 2, 1, 8, 8, 4, experts=3, top=2, window=16)
BIASED = {"routed_bias_update_rate": 0.05}
# A model, its run's settings, and the devices that it needs.
FORMS = {
    "llama2": (llama("llama2-7b"), {}, 1),
    "llama3": (llama("llama3-8b"), {"scan_layers": False}, 1),
    "router-bias": (deepseek(3), BIASED, 1),
    "prefused-experts": (MOE, {"prefuse_moe_weights": True}, 1),
    "fused-on-2-shards": (
        QWEN,
        {"fused_qkv": True, "fused_mlp": True, "ici_tensor_parallelism": 2},
        2,
    ),
    "pipeline": (llama(layers=2), stages(), 2),
    "pipeline-repeated": (
        llama(layers=9),
        stages(num_layers_per_pipeline_stage=2, pipeline_parallel_layers=8),
        2,
    ),
    "pipeline-scanned-stages": (
        llama(layers=13),
        stages(num_layers_per_pipeline_stage=3, pipeline_parallel_layers=12)
        | {"scan_layers_per_stage": True, "scan_layers": False},
        2,
    ),
    "pipeline-deepseek": (deepseek(6), stages(pipeline_parallel_layers=4) | BIASED, 2),
    "pipeline-gemma2": (GEMMA2, stages(), 2),
    "pipeline-gemma3": (GEMMA3, stages(), 2),
    # In a pipeline MaxText counts each pair of gpt-oss's layers as one.
    "pipeline-gpt-oss": (GPT_OSS, stages(base_num_decoder_layers=2), 2),
    "emergency": (llama(), {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1}, 1),
    "diloco": (
        deepseek(3),
        {"enable_diloco": True, "ici_diloco_parallelism": 2, "diloco_sync_period": 1} | BIASED,
        2,
    ),
    "no-ocdbt": (
        llama(layers=1),
        {"checkpoint_storage_use_ocdbt": False, "checkpoint_storage_use_zarr3": False},
        1,
    ),
}


def write_config(name, family, spec):
    import transformers

    kind, fields, overrides = make.describe(family, spec)
    if name in ("llama2", "llama3"):
        fields["rope_parameters"] = {"rope_theta": 1e4 if name == "llama2" else 5e5}
    getattr(transformers, kind)(**fields).save_pretrained(OUT / name / "hf")
    return overrides


def logits_of(config, state):
    import jax
    from flax import linen, nnx
    from maxtext.utils import model_creation_utils

    model, mesh = model_creation_utils.from_pretrained(config)
    if config.enable_diloco:  # Every replica has just been set to the outer weights.
        state = jax.tree.map(lambda x: x[0], state.inner_state)
    trained = nnx.state(state.model) if isinstance(state, nnx.Module) else state["model"]
    nnx.update(model, nnx.filter_state(trained, nnx.Not(nnx.RngState)))
    tokens = np.load(OUT.parent / "llama3.1/expected.npz")["tokens"]
    rows = np.resize(tokens, (config.micro_batch_size_to_train_on, make.LENGTH))
    positions = np.broadcast_to(np.arange(make.LENGTH, dtype=np.int32), rows.shape)
    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        forward = nnx.jit(lambda m, *a: m(*a, enable_dropout=False))
        logits = forward(model, rows, positions, np.ones_like(rows))
    return {"tokens": tokens[:1, :24], "logits": np.asarray(logits)[:1, :24]}


def train(name):
    from maxtext.common import checkpointing
    from maxtext.trainers.pre_train import train

    (family, spec), settings, _ = FORMS[name]
    folder = OUT / name
    shutil.rmtree(folder, ignore_errors=True)
    overrides = write_config(name, family, spec) | settings
    meta = {"model_name": spec.model_name, "overrides": overrides, "run_overrides": make.RUN}
    save = checkpointing.save_checkpoint
    expected = {}

    def save_and_run(manager, step, state, config, *args, **kwargs):
        if step == 1:
            expected.update(logits_of(config, state))
        return save(manager, step, state, config, *args, **kwargs)

    checkpointing.save_checkpoint = save_and_run
    with tempfile.TemporaryDirectory() as root:
        run = {"base_output_directory": root, "run_name": "run", "steps": 2, "checkpoint_period": 1}
        run |= {"dataset_type": "synthetic", "opt_type": "sgd", "learning_rate": 1.0}
        run |= dict.fromkeys(("async_checkpointing", "enable_tensorboard"), False)
        run |= dict.fromkeys(("enable_goodput_recording", "monitor_goodput"), False)
        if name == "emergency":
            run["local_checkpoint_directory"] = f"{root}/local"
        train.main(make.maxtext_argv(meta, **run))
        make.drop_local_paths(Path(root), Path(root, "run"))
        shutil.copytree(Path(root, "run/checkpoints/1"), folder / "checkpoints/1")
    np.savez_compressed(folder / "expected.npz", **expected)
    (folder / "maxtext.json").write_text(json.dumps(meta, indent=2) + "\n")


def main(names):
    for name in names or FORMS:
        devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(FORMS[name][2])}
        command = [sys.executable, "-m", __spec__.name, "--train", name]
        subprocess.run(command, env=os.environ | devices, check=True)


if __name__ == "__main__":
    offline.apply()
    train(sys.argv[2]) if sys.argv[1:2] == ["--train"] else main(sys.argv[1:])
