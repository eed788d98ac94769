"""Each form of checkpoint that MaxText's training loop writes gives that run's own logits."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util
from jax.sharding import AxisType

from maxtext_vllm import MaxEngine, initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.layers.parameters import MoEBiasVar, weights
from maxtext_vllm.weights.maxtext import orbax_files
from maxtext_vllm.weights.maxtext.describe import describe
from maxtext_vllm.weights.trainer.live import LiveWeights
from tests.helpers import models
from tests.helpers.models import TOKENS, Fixture, assert_close

FORMS = sorted(path.name for path in (models.DATA / "forms").iterdir())


def run_of(name):
    folder = models.DATA / "forms" / name
    meta = json.loads((folder / "maxtext.json").read_text())
    settings = {"model_name": meta["model_name"], "dtype": "float32"}
    if groups := meta["overrides"].get("n_routing_groups"):
        settings["n_routing_groups"] = groups
    return folder, settings


def loaded(name, path=None, **changes):
    folder, settings = run_of(name)
    settings |= {"load_parameters_path": path or folder, **changes}
    return load_model(folder / "hf", maxtext_config=settings)


def gap(model, name):
    expected = np.load(models.DATA / "forms" / name / "expected.npz")
    return np.abs(model(expected["tokens"]) - expected["logits"]).max()


def tree_of(path):
    arrays = orbax_files.open_checkpoint(path).arrays
    return {name: array.read().result() for name, array in arrays.items()}


def saved(tree, folder):
    nested = {f"params/params/{name}": array for name, array in tree.items()}
    ocp.PyTreeCheckpointer().save(folder / "0/items", traverse_util.unflatten_dict(nested, sep="/"))
    return folder


@pytest.mark.parametrize(
    "name", [models.slow_unless(n in ("llama2", "pipeline"), n) for n in FORMS]
)
def test_a_form_loads_syncs_and_is_described(name):
    model = loaded(name)
    assert gap(model, name) < 2e-4

    folder, settings = run_of(name)
    values = json.loads((folder / "hf/config.json").read_text())
    if name == "fused-on-2-shards":  # NumPy's arrays have no mesh.
        settings["fused_qkv_shards"] = 2
    synced = LiveWeights(tree_of(folder), read_config(values), None, initialize(**settings))
    tensors = dict(synced.tensors())
    assert synced.config == model.config
    assert synced.paths == tensors.keys() == weights(model).keys()
    for path, variable in weights(model).items():
        np.testing.assert_array_equal(tensors[path], variable[...])

    sizes = describe(orbax_files.open_checkpoint(folder).shapes).sizes
    assert read_config(values | sizes) == read_config(values)


@pytest.mark.parametrize("name", ["router-bias", "pipeline-deepseek", "diloco"])
def test_the_router_bias_of_these_runs_is_not_zero(name):
    assert all(
        leaf[...].any() for _, leaf in nnx.to_flat_state(nnx.state(loaded(name), MoEBiasVar))
    )


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_fused_qkv_and_mlp_with_the_runs_own_settings(layout):
    fixture = Fixture("llama3.1-fused", layout)
    assert_close(fixture.load(maxtext_config=fixture.meta["overrides"])(TOKENS), fixture.logits)


def test_the_order_of_fused_heads_comes_from_the_runs_mesh_or_is_asked_for(tmp_path):
    name = "fused-on-2-shards"
    folder, settings = run_of(name)
    model = loaded(name)
    assert gap(model, name) < 2e-4
    tree = tree_of(folder)
    with pytest.raises(ConfigError, match="Set fused_qkv_shards"):
        loaded(name, saved(tree, tmp_path))
    assert gap(loaded(name, tmp_path, fused_qkv_shards=2), name) < 2e-4

    def synced(*sizes):
        mesh = jax.make_mesh(sizes, ("tensor", "autoregressive"), (AxisType.Auto,) * 2)
        state = jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))
        served = read_config(json.loads((folder / "hf/config.json").read_text()))
        return LiveWeights(state, served, None, initialize(**settings))

    for path, tensor in synced(2, 1).tensors():
        np.testing.assert_array_equal(tensor, weights(model)[path][...])
    with pytest.raises(ConfigError, match="Set fused_qkv_shards"):
        synced(2, 2)


def test_a_run_of_deepseek_must_say_whether_it_routed_in_groups():
    folder, _ = run_of("router-bias")
    with pytest.raises(ConfigError, match="set n_routing_groups=4"):
        load_model(folder / "hf", load_parameters_path=folder)
    ungrouped = {"vllm_hf_overrides": {"n_group": 1, "topk_group": 1}}
    model = load_model(folder / "hf", load_parameters_path=folder, maxtext_config=ungrouped)
    assert model.config.moe.groups == 1


def test_the_order_of_fused_heads_matters():
    assert gap(loaded("fused-on-2-shards", fused_qkv_shards=1), "fused-on-2-shards") > 0.1
    for shards in 0, 3:
        with pytest.raises(ConfigError, match="does not divide the model's 4 KV heads"):
            loaded("fused-on-2-shards", fused_qkv_shards=shards)


def test_a_pipeline_loses_gemma3s_pattern_and_the_log_says_so(log):
    assert all(layer.attention.window for layer in loaded("pipeline-gemma3").config.layers)
    assert "window is None in config.json and 16 in MaxText" in log.text


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "deepseek3"])
def test_flattened_experts(name, fuse, tmp_path):
    """Only a TPU's kernels train these, so the tree is rebuilt from one that MaxText wrote."""
    fixture = Fixture(name)
    tree = tree_of(fixture.path)
    for path in [path for path in tree if fuse and path.endswith("/wi_0")]:
        tree[path[:-2]] = np.concatenate([tree.pop(path), tree.pop(path[:-1] + "1")], -1)
    for path in [path for path in tree if path.endswith(("/wi", "/wi_0", "/wi_1", "/wo"))]:
        experts, layers, rows, columns = tree[path].shape
        tree[path] = tree[path].swapaxes(1, 2).reshape(experts * rows, layers, columns)
    bias = {path: tree.pop(path).T for path in list(tree) if "MoeBlock_0/gate/bias" in path}
    path = saved(tree | bias, tmp_path)
    assert_close(fixture.load(load_parameters_path=path)(TOKENS), fixture.logits)
    stored, plain = (orbax_files.open_checkpoint(each).shapes for each in (path, fixture.path))
    assert describe(stored).sizes == describe(plain).sizes


def test_a_pipeline_is_read_whole_however_small_the_reads(monkeypatch):
    monkeypatch.setattr(orbax_files, "_READ_BYTES", 1)
    assert gap(loaded("pipeline-scanned-stages"), "pipeline-scanned-stages") < 2e-4


@pytest.mark.parametrize(("layers", "message"), [(1, "pipeline holds 2"), (3, "outside_pipeline")])
def test_a_pipeline_of_another_depth_is_refused(layers, message):
    with pytest.raises(WeightsError, match=message):
        loaded("pipeline", vllm_hf_overrides={"num_hidden_layers": layers})


def test_steps_with_a_prefix_and_a_file_url(tmp_path):
    run = tmp_path / "my run"
    shutil.copytree(run_of("llama2")[0] / "checkpoints/1", run / "checkpoint_10")
    shutil.copytree(run_of("llama3")[0] / "checkpoints/1", run / "checkpoint_5")
    (run / "logs_11").mkdir()
    assert orbax_files.open_checkpoint(run).step == 10
    for path in run.as_uri(), f"file://{run}/checkpoint_10/items":
        assert gap(loaded("llama2", path), "llama2") < 2e-4


def test_a_copy_with_a_number_in_its_name_is_no_step(tmp_path):
    for name in "1000", "backup_20250101", "best_5000":
        shutil.copytree(run_of("llama2")[0] / "checkpoints/1", tmp_path / name)
    assert orbax_files.open_checkpoint(tmp_path).step == 1000
    shutil.rmtree(tmp_path / "1000")
    with pytest.raises(WeightsError, match="several series: backup_20250101, best_5000"):
        orbax_files.open_checkpoint(tmp_path)


def test_a_run_as_the_model_takes_its_other_files_from_the_config(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 5, 6]}))
    run = Fixture("llama3.1-train").path.parents[2]
    engine = MaxEngine(initialize(hf_model_name=run, hf_config_path=model))
    assert engine.build_tokenizer(engine.get_tokenizer()).stop_tokens == {2, 5, 6}
    out = tmp_path / "out"
    assert main(["convert", str(run), str(out), f"hf_config_path={model}", "--to", "maxtext"]) == 0
    assert (out / "tokenizer.json").exists()
    assert load_model(out / "0/items").end_tokens == (2, 5, 6)


def test_what_orbax_v1_saves_by_default(tmp_path):
    tree = traverse_util.unflatten_dict(tree_of(run_of("llama2")[0]), sep="/")
    ocp.experimental.v1.save(tmp_path / "7", {"params": {"params": tree}})
    assert gap(loaded("llama2", tmp_path), "llama2") < 2e-4


def test_an_unknown_layout_is_not_blamed_on_the_config(tmp_path):
    tree = {k.replace("wi_1", "w_up"): v for k, v in tree_of(run_of("llama2")[0]).items()}
    with pytest.raises(WeightsError, match="a layout that maxtext-vllm does not read") as error:
        loaded("llama2", saved(tree, tmp_path))
    assert "config.json" not in str(error.value)
