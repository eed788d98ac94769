import json
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx, traverse_util

from maxtext_vllm import load_model
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.layers.parameters import MoEBiasVar, weights
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.maxtext import conventions, orbax_files, stacking
from tests.helpers import models
from tests.helpers.models import TOKENS, Fixture, assert_close

LLAMA = Fixture("llama3.1")
QUERY = "decoder/layers/self_attention/query/kernel"


@pytest.mark.parametrize(
    "fixture", models.sampled(models.CHECKPOINTS, [*models.UNLIKE, *models.TRAINED])
)
def test_every_checkpoint_gives_maxtexts_logits(fixture):
    model = fixture.load(maxtext_config=fixture.meta["overrides"] | fixture.meta["run_overrides"])
    assert_close(model(TOKENS), fixture.logits, fixture.tolerance)
    assert fixture.load(model_name=None).config == model.config


def tree_of(fixture):
    arrays = orbax_files.open_checkpoint(fixture.path).arrays
    return {path: array.read().result() for path, array in arrays.items()}


def saved(tree, folder, **storage):
    nested = traverse_util.unflatten_dict(
        {f"params/params/{k}": v for k, v in tree.items()}, sep="/"
    )
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**storage)).save(folder / "0" / "items", nested)
    return folder


def test_of_m3s_models_only_dense_qwen3_is_read(tmp_path):
    m3 = {"use_m3_model": "true"}
    qwen = Fixture("qwen3")
    assert_close(qwen.load(maxtext_config=m3)(TOKENS), qwen.logits, qwen.tolerance)
    with pytest.raises(WeightsError, match="llama model written with use_m3_model"):
        LLAMA.load(maxtext_config=m3)
    gemma = Fixture("gemma3")
    names = r"(?<=norm/)scale$|embedding$"
    tree = {re.sub(names, "weight", path): value for path, value in tree_of(gemma).items()}
    with pytest.raises(WeightsError, match="written with use_m3_model"):
        load_model(gemma.hf, load_parameters_path=saved(tree, tmp_path))


def scan_axis_first(tree):
    return {
        k: np.ascontiguousarray(np.moveaxis(v, 1, 0)) if "/layers/" in k else v
        for k, v in tree.items()
    }


def padded(tree):
    table, head = "token_embedder/embedding", "decoder/logits_dense/kernel"
    wide = {"constant_values": 9.0}
    return tree | {
        table: np.pad(tree[table], ((0, 44), (0, 0)), **wide),
        head: np.pad(tree[head], ((0, 0), (0, 44)), **wide),
    }


def as_list(tree):
    return {re.sub(r"layers_(\d)", r"layers/\1", path): value for path, value in tree.items()}


@pytest.mark.parametrize(
    ("layout", "change", "storage"),
    [
        ("scanned", scan_axis_first, {"use_zarr3": True}),
        ("scanned", padded, {"use_zarr3": False}),
        ("unscanned", as_list, {"use_ocdbt": False}),
    ],
)
def test_other_layouts_need_no_flag(layout, change, storage, tmp_path):
    path = saved(change(tree_of(Fixture("llama3.1", layout))), tmp_path, **storage)
    assert_close(LLAMA.load(load_parameters_path=path)(TOKENS), LLAMA.logits)


def test_tokens_that_the_run_added_do_not_pass_for_padding(tmp_path):
    tree = padded(tree_of(LLAMA))
    tree["token_embedder/embedding"][-1] = tree["token_embedder/embedding"][5]
    path = saved(tree, tmp_path)
    with pytest.raises(ConfigError, match=r"300 token ids and config\.json 256"):
        LLAMA.load(load_parameters_path=path)
    model = LLAMA.load(load_parameters_path=path, maxtext_config={"vocab_size": 300})
    assert_close(model(TOKENS), LLAMA.logits)


def test_bfloat16_values_arrive_exactly_however_small_the_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_files, "_READ_BYTES", 1)
    tree = {path: value.astype(ml_dtypes.bfloat16) for path, value in tree_of(LLAMA).items()}
    narrow, wide = (
        weights(LLAMA.load(load_parameters_path=saved(tree, tmp_path))),
        weights(LLAMA.load()),
    )
    assert_close(LLAMA.load()(TOKENS), LLAMA.logits)
    for path, variable in wide.items():
        np.testing.assert_array_equal(
            narrow[path][...], np.asarray(variable[...]).astype(ml_dtypes.bfloat16).astype("f")
        )


def test_a_layer_count_equal_to_other_sizes():
    def found(axis, **sizes):
        config = read_config(
            models.config_of("llama3.1") | {"hidden_size": 4, "num_hidden_layers": 4} | sizes
        )
        shapes = model_shapes(config)
        return config, {
            name: stack.shape(shapes) for name, stack in stacking.stacks(config, axis).items()
        }

    for axis in 0, 1:
        assert stacking.match_tree(*found(axis), "it")[QUERY].axis == axis
    with pytest.raises(WeightsError, match="param_scan_axis"):
        stacking.match_tree(*found(0, intermediate_size=4), "it")
    assert stacking.match_tree(*found(0, intermediate_size=4), "it", scan_axis=0)[QUERY].axis == 0


def test_the_router_bias_is_restored_though_it_is_no_param():
    state = nnx.state(Fixture("deepseek3").load(), MoEBiasVar)
    stored = tree_of(Fixture("deepseek3"))[
        "decoder/moe_layers/DeepSeekMoeBlock_0/MoeBlock_0/gate/bias"
    ]
    np.testing.assert_array_equal(jax.tree.leaves(state), stored)


def test_gemma3s_missing_image_ids_are_never_predicted(tmp_path):
    fixture = Fixture("gemma3")
    folder = models.copy_of("gemma3", tmp_path / "m", vocab_size=256 + 64)
    logits = np.asarray(
        load_model(folder, load_parameters_path=fixture.path, dtype="float32")(TOKENS)
    )
    assert_close(logits[..., :256], fixture.logits)
    assert np.isneginf(logits[..., 256:]).all()


def test_our_own_state_is_read_in_the_convention_it_was_saved_in(tmp_path):
    model = load_model(LLAMA.hf, dtype="float32")
    ocp.PyTreeCheckpointer().save(tmp_path / "1" / "model_params", nnx.state(model))
    assert_close(
        LLAMA.load(load_parameters_path=tmp_path)(TOKENS), models.reference_logits(LLAMA.hf)
    )


@pytest.mark.parametrize("name", models.TRAINED)
def test_the_path_may_be_any_folder_above_the_items(name):
    item = Fixture(name).path
    for folder in item.parents[: 4 if name.endswith("rl") else 3]:
        assert str(orbax_files.open_checkpoint(folder).path) == str(item)


def test_a_url_is_read_through_tensorstore():
    spec = orbax_files._spec(
        orbax_files.epath.Path("gs://bucket/run/0/items"), ["a", "b"], {"use_ocdbt": True}
    )
    store = ts.Spec(spec).kvstore.to_json()
    assert (store["base"]["driver"], store["base"]["bucket"]) == ("gcs", "bucket")
    assert (store["base"]["path"], store["path"]) == ("run/0/items/", "a.b/")


def test_the_newest_complete_step_is_taken(tmp_path):
    for name in "9", "10", "11.orbax-checkpoint-tmp", "12":
        shutil.copytree(LLAMA.path.parent, tmp_path / name)
    for marker in (tmp_path / "12").rglob("commit_success.txt"):
        marker.unlink()
    (tmp_path / "12/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": None}))
    assert orbax_files.open_checkpoint(tmp_path).step == 10
    for name in "12", "11.orbax-checkpoint-tmp/items":
        with pytest.raises(WeightsError, match="unfinished"):
            orbax_files.open_checkpoint(tmp_path / name)


def test_the_optimizer_state_is_never_read(tmp_path):
    fixture = Fixture("llama3.1-train")
    item = shutil.copytree(fixture.path, tmp_path / "items")
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{item}/"}).result()
    assert any(key.startswith(b"opt_state") for key in store.list().result())
    store.delete_range(ts.KvStore.KeyRange("opt_state", "opt_statf")).result()
    assert_close(fixture.load(load_parameters_path=item)(TOKENS), fixture.logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != QUERY}, f"Missing: {QUERY}"),
        (lambda t: t | {"decoder/extra": t[QUERY]}, "Unexpected: decoder/extra"),
        (
            lambda t: t | {QUERY: t[QUERY][:, :2]},
            rf"{QUERY} is \[48, 2, 4, 16\], not \[48, 3, 4, 16\]",
        ),
        (lambda t: t | {QUERY: t[QUERY].astype(np.int8)}, "quantized"),
        (lambda t: t | {f"{QUERY}_lora_a": t[QUERY]}, "LoRA"),
    ],
)
def test_a_faulty_array_is_named(change, message, tmp_path):
    with pytest.raises(WeightsError, match=message):
        LLAMA.load(load_parameters_path=saved(change(tree_of(LLAMA)), tmp_path))


def lose_a_chunk(item):
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{item}/"}).result()
    del store[next(key for key in store.list().result() if b"query.kernel/c/" in key)]


def largest_file(item):
    return max((file for file in item.glob("**/d/*")), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose_a_chunk, "query/kernel.*missing"),
        (
            lambda item: largest_file(item).write_bytes(largest_file(item).read_bytes()[:999]),
            "truncated",
        ),
        (
            lambda item: (item / "manifest.ocdbt").write_text("version https://git-lfs.github.com"),
            "git lfs pull",
        ),
        (lambda item: (item / "_METADATA").write_text("{"), "_METADATA"),
    ],
)
def test_damaged_storage_is_named(damage, message, tmp_path):
    damage(shutil.copytree(LLAMA.path, tmp_path / "items"))
    with pytest.raises(WeightsError, match=message):
        LLAMA.load(load_parameters_path=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name": "qwen3-8b"}, "'qwen3-8b' is a qwen3 model.*'llama'"),
        ({"model_name": "gpt3-6b"}, "no supported family"),
        (
            {"maxtext_config": {"base_emb_dim": 64}},
            "base_emb_dim=64 contradicts config.json, which gives 48",
        ),
        ({"maxtext_config": {"rope_max_timescale": 1e4}}, "10000.0 contradicts.*500000.0"),
        ({"maxtext_config": {"load_format": "dummy"}}, "Drop one"),
    ],
)
def test_settings_that_contradict_the_config_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        LLAMA.load(**changes)


def test_the_name_settles_the_maths_but_not_the_sizes():
    assert LLAMA.load(model_name="llama3.1-405b").config == LLAMA.load().config
    assert np.abs(LLAMA.load(model_name="llama3.3-70b")(TOKENS) - LLAMA.logits).max() > 1
    gemma = read_config(models.config_of("gemma3"))
    assert (
        conventions.maxtext_form(gemma, "gemma3-27b", {}).layers[0].attention.query_scale
        == (32 // 8) ** -0.5
    )


def test_what_the_config_cannot_settle_is_asked_for():
    big = read_config(models.config_of("llama3.1") | {"hidden_size": 8192, "num_hidden_layers": 80})
    with pytest.raises(ConfigError, match=r"llama3\.1-70b and llama3\.3-70b"):
        conventions.infer_name(big)
    rope = models.config_of("llama3.1")["rope_parameters"] | {"factor": 32.0}
    with pytest.raises(ConfigError, match=r"llama3\.1-8b and llama3-8b"):
        conventions.infer_name(
            read_config(models.config_of("llama3.1") | {"rope_parameters": rope})
        )
    tied = read_config(models.config_of("llama3.1") | {"tie_word_embeddings": True})
    with pytest.raises(ConfigError, match="normalize_embedding_logits"):
        conventions.maxtext_form(tied, "llama3.1-8b", {})
