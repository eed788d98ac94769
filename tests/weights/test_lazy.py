"""A host reads only its own shards, and they are the ones that a whole read gives."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtext_vllm.config import make_config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.runtime.weights.weight_preparer import WeightPreparer
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.utils.lazy_tensor import LazyTensor, whole_box
from maxtext_vllm.weights.export import convert
from maxtext_vllm.weights.fingerprint import fingerprint
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from tests.helpers import loras, models, quantized
from tests.helpers.models import Fixture, slow_unless

FORMS = sorted(path.name for path in (models.DATA / "forms").iterdir())


def source_of(folder, **keys):
    files = ModelFiles(folder)
    return open_weights(files.config(), files, make_config(keys))


def random_box(shape, rng):
    starts = [int(rng.integers(size)) for size in shape]
    pairs = zip(starts, shape, strict=True)
    return tuple(slice(start, int(rng.integers(start, size)) + 1) for start, size in pairs)


def assert_any_box_is_right(source):
    whole = dict(source.tensors())
    for path, tensor in source.lazy_tensors(set()):
        expected = whole.pop(path)
        rng = np.random.default_rng(expected.shape)
        boxes = [random_box(expected.shape, rng) for _ in range(3)]
        assert tensor.shape == expected.shape
        for box, shard in zip(boxes, tensor.read(boxes), strict=True):
            np.testing.assert_array_equal(shard, expected[box], path, strict=True)
    assert not whole


@pytest.mark.parametrize("name", models.FAMILIES)
def test_safetensors(name):
    assert_any_box_is_right(source_of(Fixture(name).hf))


@pytest.mark.parametrize(
    "fixture", models.sampled(map(Fixture, models.FAMILIES), models.UNLIKE[:5])
)
def test_orbax(fixture):
    keys = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    assert_any_box_is_right(source_of(fixture.hf, **keys))


@pytest.mark.parametrize("name", FORMS)
def test_fused_flat_and_pipelined_forms(name):
    folder = models.DATA / "forms" / name
    meta = json.loads((folder / "maxtext.json").read_text())
    keys = {"model_name": meta["model_name"]}
    keys |= {key: value for key, value in meta["overrides"].items() if key == "n_routing_groups"}
    assert_any_box_is_right(source_of(folder / "hf", load_parameters_path=folder, **keys))


def test_a_merged_adapter(tmp_path):
    base = Fixture("llama3.1").hf
    adapter = loras.peft_adapter(base, tmp_path).adapter
    assert_any_box_is_right(source_of(base, hf_lora_adapter_path=str(adapter)))


@pytest.mark.parametrize("case", [slow_unless(n == 2, (n, 4 // n)) for n in (1, 2)])
def test_quantized_experts_and_repeated_heads_are_served_alike(case, tmp_path):
    _, folder = quantized.fp8_pair(Fixture("qwen3-moe").hf, tmp_path)
    source = source_of(folder)
    mesh = serving_mesh(expert=case[0], tensor=case[1])
    preparer = WeightPreparer(source.config, mesh, make_config({}))
    coded = preparer.matrices_of(source.layouts)
    assert any("wi_0" in path for path in coded)
    lazily = dict(preparer.prepare(source.lazy_tensors(coded.keys()), coded))
    whole = dict(preparer.prepare(source.coded_tensors(coded.keys()), coded))
    jax.tree.map(np.testing.assert_array_equal, lazily, whole)


def test_another_hosts_experts_are_not_read():
    source = source_of(Fixture("mixtral").hf)
    path = next(path for path, _ in source.tensors() if path.endswith("wi_0"))
    for name in source._links[path].names[2:]:
        source._stored[name] = None
    source._experts_dtype = lambda link: "float32"
    tensor = dict(source.lazy_tensors(set()))[path]
    (shard,) = tensor.read([(slice(0, 2), *whole_box(tensor.shape[1:]))])
    np.testing.assert_array_equal(shard, dict(source_of(Fixture("mixtral").hf).tensors())[path][:2])


@given(st.lists(st.integers(0, 7), min_size=1, max_size=9), st.integers(0, 1), st.integers(0, 99))
def test_take(positions, axis, seed):
    array = np.arange(1, 31).reshape(5, 6)
    lazy = LazyTensor(array.shape, lambda boxes: [array[box] for box in boxes])
    expected = np.pad(array, [(0, 3 * (each == axis)) for each in (0, 1)]).take(positions, axis)
    box = random_box(expected.shape, np.random.default_rng(seed))
    np.testing.assert_array_equal(
        lazy.take(axis, np.array(positions)).read([box])[0], expected[box]
    )


def test_damage_outside_a_hosts_shard_is_found(tmp_path):
    fixture = Fixture("llama3.1")
    keys = make_config({"load_parameters_path": fixture.path, "model_name": fixture.model_name})
    convert.to_huggingface(ModelFiles(fixture.hf), keys, tmp_path / "m")
    assert_any_box_is_right(source_of(tmp_path / "m"))
    (file,) = (tmp_path / "m").glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    with pytest.raises(WeightsError, match="damaged"):
        for _, tensor in source_of(tmp_path / "m").lazy_tensors(set()):
            tensor.read([whole_box([1] * tensor.ndim)])


def test_a_fingerprint_follows_the_weights_and_not_their_folder(tmp_path):
    def of(folder, **keys):
        return fingerprint(ModelFiles(folder), make_config(keys))

    base = Fixture("llama3.1").hf
    tuned = loras.peft_adapter(base, tmp_path, target_modules=["v_proj"]).merged
    assert of(base) == of(models.copy_of("llama3.1", tmp_path / "copy")) != of(tuned)
    saved = [Fixture(name).path for name in ("llama3.1", "llama3.1", "llama3.1-sft")]
    assert len({of(base, load_parameters_path=path) for path in saved}) == 2
