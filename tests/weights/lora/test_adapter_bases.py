"""An adapter goes onto the weights that it was trained on, once, and with its own alpha."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util

from maxtext_vllm import ConfigError, TunixMaxTextAdapter, WeightsError, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.tunix.train.models import digest
from maxtext_vllm.config import make_config
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import base_notes, configured_weights
from maxtext_vllm.weights.lora.adapter_reader import AdapterReader
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from maxtext_vllm.weights.maxtext.run_record import weights_digest
from tests.helpers import loras, models
from tests.helpers.engines import engine, generate, tokens_of
from tests.helpers.models import TOKENS, Fixture, assert_close

LLAMA = Fixture("llama3.1")
RELEASE = models.DATA.parent / "release"
BASE = RELEASE / "huggingface"
RUN = RELEASE / "train-rl" / "lora"
RECORD = json.loads((RUN / "train_rl.json").read_text())
IDS = np.load(RELEASE / "logits.npz")["tokens"]


def loaded(base, **keys):
    return load_model(base, dtype="float32", maxtext_config=keys)


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def copied_step(folder, **notes):
    """The run's last step, away from its train_rl.json."""
    shutil.copytree(open_checkpoint(RUN).path.parent, folder)
    file = folder / "_CHECKPOINT_METADATA"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"custom_metadata": notes}))
    return folder


@pytest.fixture(scope="module")
def beside(tmp_path_factory):
    """A model's folder with an adapter in it, and the same two apart."""
    root = tmp_path_factory.mktemp("beside")
    made = loras.peft_adapter(LLAMA.hf, root)
    folder = shutil.copytree(LLAMA.hf, root / "both")
    return shutil.copytree(made.adapter, folder, dirs_exist_ok=True), made


def test_an_adapter_in_the_models_folder_is_applied_once(beside, tmp_path, capsys):
    folder, made = beside
    expected = models.reference_logits(folder)
    assert np.abs(expected - models.reference_logits(LLAMA.hf)).max() > 0.1
    assert_close(loaded(folder)(TOKENS), expected)
    assert_close(loaded(folder, hf_lora_adapter_path=folder)(TOKENS), expected)
    assert convert(folder, tmp_path / "out", "--to", "huggingface") == 0
    assert_close(models.reference_logits(tmp_path / "out"), expected)
    with pytest.raises(WeightsError, match="already merged"):
        loaded(tmp_path / "out", hf_lora_adapter_path=made.adapter)
    assert main(["verify", str(folder), "--length", "8"]) == 0
    assert "dense against transformers: agree" in capsys.readouterr().out


def test_vllm_serves_the_adapter_in_the_models_folder(beside):
    folder, made = beside
    with engine(folder, skip_tokenizer_init=True) as llm:
        (tokens,) = tokens_of(generate(llm, [TOKENS[0, :8]], max_tokens=6))
    models.assert_greedy(made.merged, TOKENS[0, :8], tokens)


@pytest.mark.filterwarnings("ignore:.*peft_config", "ignore:.*second time")
def test_a_named_adapter_takes_the_place_of_the_folders_as_in_peft(beside, tmp_path):
    folder, _ = beside
    other = loras.peft_adapter(LLAMA.hf, tmp_path, seed=1).adapter
    assert_close(
        loaded(folder, hf_lora_adapter_path=other)(TOKENS), loras.peft_logits(folder, other)
    )
    files = ModelFiles(folder)
    settings = make_config({})
    for_requests = AdapterReader(configured_weights(files, settings), files.config(), settings)
    with pytest.raises(ConfigError, match="is part of the model"):
        for_requests.read(str(other))


def test_on_the_hub_an_adapter_goes_onto_the_base_that_it_names(beside, tmp_path):
    _, made = beside
    snapshot = shutil.copytree(made.merged, tmp_path / "models--a--b/snapshots/0")
    shutil.copytree(made.adapter, snapshot, dirs_exist_ok=True)
    assert_close(loaded(snapshot)(TOKENS), models.reference_logits(made.merged))


def test_a_runs_folder_or_step_gives_its_alpha(tmp_path, capsys, log):
    by_hand = {"lora_alpha": RECORD["lora_alpha"], "lora_base_format": "huggingface"}
    expected = loaded(BASE, lora_restore_path=copied_step(tmp_path / "bare"), **by_hand)(IDS)
    assert np.abs(expected - loaded(BASE)(IDS)).max() > 0.01
    for path in RUN, open_checkpoint(RUN).path, copied_step(tmp_path / "noted", train_rl=RECORD):
        assert_close(loaded(BASE, lora_restore_path=path)(IDS), expected)
        with pytest.raises(ConfigError, match=r"lora_alpha is 100, and .* was trained with"):
            loaded(BASE, lora_restore_path=path, lora_alpha=100)
    assert "WARNING" not in log.text
    assert main(["inspect", str(RUN)]) == 0
    assert f"alpha {RECORD['lora_alpha']}" in " ".join(capsys.readouterr().out.split())


def test_a_run_is_refused_on_any_base_but_its_own(tmp_path):
    merged = tmp_path / "merged"
    assert convert(BASE, merged, f"lora_restore_path={RUN}") == 0
    assert convert(BASE, tmp_path / "peft", "--to", "peft", f"lora_restore_path={RUN}") == 0
    for base in merged, RELEASE / "unscanned":
        with pytest.raises(WeightsError, match="not the ones that its run loaded"):
            loaded(base, lora_restore_path=RUN)
    with pytest.raises(WeightsError, match="already merged"):
        loaded(merged, hf_lora_adapter_path=tmp_path / "peft")


@pytest.mark.parametrize("recorded", [{}, {"base_convention": "huggingface"}], ids=str)
def test_a_base_whose_two_forms_have_one_digest_still_gets_the_right_update(recorded, tmp_path):
    """With heads of 64, MaxText's queries are an eighth of the others, which the sums miss."""
    sizes = {"hidden_size": 64, "head_dim": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    bases = models.random_model(tmp_path / "hf", "llama", **sizes), tmp_path / "converted"
    assert convert(*bases) == 0
    sources = (configured_weights(ModelFiles(base), make_config({})) for base in bases)
    (shared,) = {weights_digest(source, "float32") for source in sources}
    rng = np.random.default_rng(0)
    path = "decoder/layers_0/self_attention/query/kernel_lora_"
    factors = {f"{path}a": rng.normal(0, 0.1, (64, 2)), f"{path}b": rng.normal(0, 0.1, (2, 128))}
    tree = traverse_util.unflatten_dict({k: v.astype("f") for k, v in factors.items()}, sep="/")
    run = tmp_path / "run"
    ocp.PyTreeCheckpointer().save(run / "checkpoints/actor/1/model_params", tree)
    record = RECORD | recorded | {"base_weights": shared, "hf_model_name": str(bases[0])}
    (run / "train_rl.json").write_text(json.dumps(record))
    expected, converted = (loaded(base, lora_restore_path=run)(TOKENS) for base in bases)
    assert np.abs(expected - loaded(bases[0])(TOKENS)).max() > 0.01
    assert_close(converted, expected)
    (run / "train_rl.json").write_text(json.dumps(record | {"base_convention": "maxtext"}))
    with pytest.raises(WeightsError, match="MaxText's form"):
        loaded(bases[0], lora_restore_path=run)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["deepseek3", "qwen3.5"])
def test_a_base_is_digested_as_the_trainer_digests_it(name, dtype):
    folder = Fixture(name).hf
    source = configured_weights(ModelFiles(folder), make_config({}))
    model = TunixMaxTextAdapter(load_model(folder, maxtext_config={"weight_dtype": dtype}))
    assert weights_digest(source, dtype) == digest(model)


def test_for_another_trainers_adapter_the_user_says_which_form_it_updates(tmp_path):
    keys = {"lora_restore_path": copied_step(tmp_path / "bare"), "lora_alpha": RECORD["lora_alpha"]}
    for base in BASE, RELEASE / "unscanned":
        with pytest.raises(ConfigError, match=r"Set lora\.lora_base_format"):
            loaded(base, **keys)
    with pytest.raises(WeightsError, match="MaxText's form of the weights"):
        loaded(BASE, **keys, lora_base_format="maxtext")
    assert convert(BASE, tmp_path / "maxtext") == 0
    assert convert(BASE, tmp_path / "peft", "--to", "peft", f"lora_restore_path={RUN}") == 0
    expected = loaded(tmp_path / "maxtext", hf_lora_adapter_path=tmp_path / "peft")(IDS)
    on_maxtexts = loaded(tmp_path / "maxtext", **keys, lora_base_format="huggingface")
    assert_close(on_maxtexts(IDS), expected)


def test_the_form_is_not_asked_for_where_the_kernels_are_alike(tmp_path):
    path = "decoder/layers_0/mlp/wo/kernel"
    before = loaded(LLAMA.hf).decoder.layers_0.mlp.wo.kernel[...]
    a, b = np.ones((len(before), 1), np.float32), np.ones((1, before.shape[1]), np.float32)
    tree = traverse_util.unflatten_dict({f"{path}_lora_a": a, f"{path}_lora_b": b}, sep="/")
    ocp.PyTreeCheckpointer().save(tmp_path / "1/model_params", tree)
    model = loaded(LLAMA.hf, lora_restore_path=tmp_path, lora_alpha=2)
    assert_close(model.decoder.layers_0.mlp.wo.kernel[...], before + 2)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_runs_weights_are_read_under_the_name_that_its_base_was_converted_for(recorded, tmp_path):
    folder = models.random_model(tmp_path / "hf", "llama")
    base = tmp_path / "base"
    assert convert(folder, base, "--model-name", "llama3.1-8b") == 0
    run = tmp_path / "run"
    ocp.PyTreeCheckpointer().save(run / "checkpoints/actor/1/model_params", nnx.state(loaded(base)))
    record = RECORD | {"hf_model_name": str(base)}
    if recorded:
        record["base_notes"] = base_notes(ModelFiles(base), make_config({}))
        shutil.rmtree(base)
    (run / "train_rl.json").write_text(json.dumps(record))
    assert_close(loaded(folder, load_parameters_path=run)(TOKENS), models.reference_logits(folder))
