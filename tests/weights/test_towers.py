"""Vision towers from MaxText's checkpoints, and through `convert` both ways."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxtext_vllm import initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.model.vision.frames import frames_of
from maxtext_vllm.runtime.media.embeddings import EncoderCache, MediaLimits
from maxtext_vllm.runtime.media.tower_runner import TowerRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.export import convert
from maxtext_vllm.weights.export.towers import open_export
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import config_values, open_weights
from maxtext_vllm.weights.tower import open_tower
from tests.helpers import ROOT, models, vision_models
from tests.helpers.models import assert_close, slow_unless

BY_MAXTEXT = ROOT / "tests" / "data" / "towers"


def opened(folder, **keys):
    files, settings = ModelFiles(folder), initialize(**keys)
    values = config_values(files, settings)
    return open_tower(values, files, settings, open_weights(values, files, settings))


def encoded(source, fields, mesh=None):
    runner = TowerRunner(source.config, mesh or serving_mesh(), initialize(dtype="float32"), 256)
    runner.load(source)
    limits = MediaLimits(source.config.media, source.config, 256)
    cache = EncoderCache(limits, 0, runner.plan, runner.dtype)
    rows = runner.encode(cache, {"image": frames_of(source.config, fields)})["image"]
    return np.asarray(cache.table)[rows]


@pytest.mark.parametrize("name", sorted(each.parent.name for each in BY_MAXTEXT.glob("*/*.npz")))
def test_a_tower_that_maxtext_saved_gives_its_embeddings(name):
    expected = dict(np.load(BY_MAXTEXT / name / "expected.npz"))
    keys = json.loads((BY_MAXTEXT / name / "maxtext.json").read_text())
    actual = encoded(opened(BY_MAXTEXT / name, **keys), expected)
    assert_close(actual, expected["embeddings"], 2e-5)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_a_kept_tower_computes_as_the_one_that_was_trained_with(name, tmp_path):
    keys = json.loads((BY_MAXTEXT / name / "maxtext.json").read_text())
    files, settings = ModelFiles(BY_MAXTEXT / name), initialize(**keys)
    values = config_values(files, settings)
    export = open_export(values, files, settings, open_weights(values, files, settings))
    text_only = initialize(**keys | {"use_multimodal": False})
    run = tmp_path / "run"
    convert.to_maxtext(files, text_only, run, allow_other_logits=True)
    (run / "config.json").write_text(json.dumps(values))
    export.keep_in(run)
    kept = opened(run)
    assert kept.config == export.source.config != export.published
    np.testing.assert_equal(dict(kept.tensors()), dict(export.source.tensors()))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"tensor": 3}, {"tensor": 8}, {"data": 2, "tensor": 2}], ids=str)
def test_any_mesh_gives_the_same_embeddings(axes):
    """Three devices divide nothing, and eight only the MLP."""
    expected = dict(np.load(BY_MAXTEXT / "qwen3-vl" / "expected.npz"))
    source = opened(BY_MAXTEXT / "qwen3-vl", model_name="qwen3-vl-4b")
    assert_close(encoded(source, expected, serving_mesh(**axes)), expected["embeddings"], 2e-5)


@pytest.mark.parametrize(
    "name", [slow_unless(n in ("qwen3-vl-moe", "idefics3"), n) for n in vision_models.NAMES]
)
def test_to_maxtext_and_back_is_the_same_model_to_transformers(name, tmp_path):
    source = vision_models.write(name, tmp_path / "source")
    there, back = tmp_path / "there", tmp_path / "back"
    convert.to_maxtext(ModelFiles(source), initialize(), there, allow_other_logits=True)
    convert.to_huggingface(ModelFiles(there), initialize(), back)

    def scores(folder):
        model, processor = vision_models.reference(folder)
        prompt = f"see {vision_models.marker(name)} it"
        inputs = processor(text=prompt, images=[vision_models.picture(0)], return_tensors="pt")
        return vision_models.continued(model, inputs, [70, 71, 72])

    assert_close(scores(back), scores(source))


def test_the_decoder_alone_is_written_on_request(tmp_path):
    import torch

    source = vision_models.write("qwen3-vl", tmp_path / "source")
    convert.to_huggingface(ModelFiles(source), initialize(use_multimodal=False), tmp_path / "text")
    tokens = np.arange(60, 100)[None]
    whole = vision_models.reference(source)[0]
    expected = whole(input_ids=torch.tensor(tokens)).logits.numpy()
    assert_close(models.reference_logits(tmp_path / "text", tokens), expected)
    with pytest.raises(ConfigError, match="takes no images"):
        load_model(source, maxtext_config={"use_multimodal": True})


def test_a_tower_that_is_not_whole_is_refused(tmp_path):
    source = vision_models.write("idefics3", tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    del tensors["model.vision_model.post_layernorm.bias"]
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(WeightsError, match=r"(?s)post_layernorm\.bias.*use_multimodal=false"):
        convert.to_huggingface(ModelFiles(source), initialize(), tmp_path / "out")


def test_qwen3_omnis_text_is_its_thinkers(tmp_path):
    import torch
    import transformers

    text = models.config_of("qwen3-moe") | {"model_type": "qwen3_omni_moe_text"}
    text["num_experts"] = text.pop("num_local_experts")
    text["rope_parameters"] |= {"mrope_section": [4, 2, 2], "interleaved": True}
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 8}
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
    thinker = {
        "text_config": text,
        "audio_config": audio | {"downsample_hidden_size": 4, "output_dim": 8},
        "vision_config": vision | {"out_hidden_size": 8, "deepstack_visual_indexes": []},
    }
    config = transformers.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    model = transformers.Qwen3OmniMoeForConditionalGeneration(config).requires_grad_(False)
    decoder = models.reference_model(models.Fixture("qwen3-moe").hf)
    model.thinker.model.load_state_dict(decoder.model.state_dict())
    model.thinker.lm_head.load_state_dict(decoder.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    expected = model.thinker(input_ids=torch.tensor(models.TOKENS).long()).logits.numpy()
    assert_close(load_model(tmp_path, model_name="qwen3-omni-30b-a3b")(models.TOKENS), expected)
    assert not main(["verify", str(tmp_path)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl-moe"])
def test_verify_checks_the_decoder(name, tmp_path):
    assert not main(["verify", str(vision_models.write(name, tmp_path))])
