"""A wrong head would only be slow, so its own logits are checked, as well as the tokens."""

import collections
import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file, save_file
from vllm import SamplingParams

from maxtext_vllm import ConfigError, WeightsError
from maxtext_vllm.adapters.vllm.spec_decode.draft_head import HeadDrafter
from maxtext_vllm.config import Config
from maxtext_vllm.families import read_config
from maxtext_vllm.families.draft_heads import eagle3_config
from maxtext_vllm.runtime.sampling.sampler import Sampler
from maxtext_vllm.runtime.token_slots import recall
from maxtext_vllm.weights.draft_heads import open_eagle3, open_mtp
from maxtext_vllm.weights.fingerprint import fingerprint
from maxtext_vllm.weights.hub import ModelFiles
from tests.helpers import draft_heads, models, servers
from tests.helpers import sparse_models as sparse
from tests.helpers.drafts import FEW, PROMPTS, counts, drafting
from tests.helpers.engines import generate
from tests.helpers.family_rows import ROWS
from tests.helpers.models import Fixture, assert_close, slow_unless


@pytest.fixture(scope="module")
def deep_llama(tmp_path_factory):
    return models.random_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=12)


@pytest.fixture
def proposals(monkeypatch):
    """Each time that a request got drafts: it and its length, the drafts, and their logits."""
    found = []
    rows = collections.defaultdict(list)
    propose = HeadDrafter.propose
    sample = Sampler.sample

    def sampling(self, logits, parameters, **options):
        for row, each in zip(np.asarray(logits), parameters, strict=False):
            rows[each.seed].append(row)
        return sample(self, logits, parameters, **options)

    def proposing(self, step, counts):
        rows.clear()
        proposal = propose(self, step, counts)
        proposal.fetch()
        drafts = proposal.drafts
        assert {id_: len(tokens) for id_, tokens in drafts.items()} == counts
        for id_, tokens in drafts.items():
            request = step.requests[id_]
            rejected = recall(self._head.sampler.last_tokens, np.array(step.rewind(id_)))
            length = len(request.tokens) - int(rejected)
            found.append((request, length, list(tokens), list(rows[request.seed])))
        return proposal

    monkeypatch.setattr(HeadDrafter, "propose", proposing)
    monkeypatch.setattr(Sampler, "sample", sampling)
    return found


def check(head, folder, config, proposals, tolerance=2e-4, **arguments):
    """In chunks, in a batch, after rejected and accepted drafts, on a prefix hit, after a sleep."""
    options = {"ignore_eos": True, "detokenize": False}
    hot = [SamplingParams(seed=i, temperature=2.0, max_tokens=12, **options) for i in (1, 2)]
    greedy = SamplingParams(temperature=0, max_tokens=42, **options, **FEW)
    # A random head is often right only if it has next to no choice.
    narrow = SamplingParams(
        seed=3, max_tokens=24, temperature=2.0, allowed_token_ids=[7, 8], **options
    )
    config = {**config, "num_speculative_tokens": 3}
    with drafting(folder, config, skip_tokenizer_init=True, **arguments) as llm:
        before = counts(llm)
        first, *_ = generate(llm, [*PROMPTS, PROMPTS[1]], [greedy, *hot, narrow])
        tokens = list(first.outputs[0].token_ids)
        (second,) = generate(llm, [[*PROMPTS[0], *tokens]], hot[:1])
        llm.sleep(1)
        llm.wake_up()
        generate(llm, PROMPTS[1:2], hot[1:])
        drafted, accepted = counts(llm) - before
    rows = models.reference_rows(head.target, PROMPTS[0], tokens)
    assert tokens == (7 + rows[:, 7:10].argmax(-1)).tolist()
    for request, length, drafts, logits in proposals:
        assert_close(logits, head.logits(request.tokens[:length], drafts), tolerance)
    assert second.num_cached_tokens and 3 < accepted < drafted


MTP = {
    "deepseek3": {"tensor_parallel_size": 2},
    "qwen3.5": {},
    "qwen3.5-moe": {},
    "qwen3-next": {},
}


@pytest.mark.parametrize(
    "family", [slow_unless(False, name, in_ci=name == "qwen3.5") for name in MTP]
)
def test_mtp_layers(family, tmp_path, proposals):
    head = draft_heads.mtp(family, tmp_path / "model")
    tolerance = Fixture(family).tolerance
    check(head, head.folder, {"method": "mtp"}, proposals, tolerance, **MTP[family])


@pytest.mark.parametrize(
    "name", [slow_unless(False, name, name == sparse.V32) for name in (sparse.V32, sparse.GLM)]
)
def test_an_mtp_layer_with_an_indexer(name, tmp_path, proposals):
    fields = ROWS[name] | {"first_k_dense_replace": 1, "num_hidden_layers": 2}
    target = models.random_model(tmp_path / "target", name, **fields)
    head = draft_heads.mtp("deepseek3", tmp_path / "model", target)
    check(head, head.folder, {"method": "mtp"}, proposals)


@pytest.mark.slow
def test_an_mtp_layer_over_recurrent_layers_on_an_accelerator(tmp_path, proposals):
    head = draft_heads.mtp("qwen3.5", tmp_path / "model")
    tolerance = Fixture("qwen3.5").tolerance
    check(head, head.folder, {"method": "mtp"}, proposals, tolerance, accelerator=True)


@pytest.mark.parametrize("accelerator", [False, slow_unless(False, True)])
def test_eagle3_as_its_authors_save_it(accelerator, deep_llama, tmp_path, proposals):
    head = draft_heads.eagle3(deep_llama, tmp_path / "head", predicted=[7, 8, 9, 200])
    config = {"method": "eagle3", "model": str(head.folder)}
    check(head, deep_llama, config, proposals, accelerator=accelerator)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_eagle3_from_the_speculators_library_on_a_mesh(tmp_path, proposals):
    target = Fixture("gpt-oss")
    head = draft_heads.eagle3(target.hf, tmp_path / "head", speculators=True)
    config = {"method": "eagle3", "model": str(head.folder)}
    check(head, target.hf, config, proposals, target.tolerance, tensor_parallel_size=2)


# What SpecForge's configs keep of their targets', and its head does not read.
LEFT_OVER = {
    "model_type": "qwen3",
    "sliding_window": 4,
    "use_sliding_window": False,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
}


def pickled(folder, **more):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(tensors | more, folder / "pytorch_model.bin")


@pytest.mark.slow
def test_eagle3_as_specforge_configures_it_in_a_pickle(deep_llama, tmp_path, proposals):
    head = draft_heads.eagle3(deep_llama, tmp_path / "head", fc_norm=True, **LEFT_OVER)
    pickled(head.folder)
    check(head, deep_llama, {"method": "eagle3", "model": str(head.folder)}, proposals)


@pytest.mark.slow
def test_eagle3_with_qwen3s_layer_and_a_window(deep_llama, tmp_path, proposals):
    head = draft_heads.eagle3(
        deep_llama, tmp_path / "head", speculators=True, window=5, fc_norm=True
    )
    check(head, deep_llama, {"method": "eagle3", "model": str(head.folder)}, proposals)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_eagle3_with_the_targets_output_head(tied, tmp_path, proposals):
    fields = {"num_hidden_layers": 8, "tie_word_embeddings": tied}
    target = models.random_model(tmp_path / "target", "llama", **fields)
    head = draft_heads.eagle3(target, tmp_path / "head", shares_head=True)
    check(head, target, {"method": "eagle3", "model": str(head.folder)}, proposals)


@pytest.mark.slow
def test_vllm_serve_takes_a_speculators_folder(deep_llama, tmp_path):
    repository = tmp_path / "hub/models--someone--verifier"
    target = shutil.copytree(deep_llama, repository / "snapshots" / ("0" * 40))
    models.write_tokenizer(target)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(target.name)
    about = {
        "verifier": {"name_or_path": "someone/verifier"},
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 2}],
    }
    head = draft_heads.eagle3(target, tmp_path / "head", speculators=True, speculators_config=about)
    environment = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    flags = "--enforce-eager", "--max-model-len", "64", "--dtype", "float32"
    with servers.serving(head.folder, tmp_path, *flags, environment=environment) as server:
        choice = server.complete(prompt=PROMPTS[1], max_tokens=8, return_token_ids=True)
        models.assert_greedy(target, PROMPTS[1], choice["token_ids"])
        steps = server.metric("spec_decode_num_drafts_total")
        assert steps < server.metric("spec_decode_num_draft_tokens_total") <= 2 * steps


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_warm_engine_compiles_nothing(accelerator, deep_llama, tmp_path, compilations):
    head = draft_heads.eagle3(deep_llama, tmp_path / "head", predicted=[7, 8, 9])
    config = {"method": "eagle3", "model": str(head.folder), "num_speculative_tokens": 2}
    arguments = {"skip_tokenizer_init": True, "enforce_eager": False, "max_logprobs": 0}
    with drafting(deep_llama, config, accelerator, **arguments) as llm:
        compilations.clear()
        generate(llm, PROMPTS, max_tokens=9, detokenize=False, **FEW)
        generate(llm, PROMPTS, max_tokens=9, detokenize=False, temperature=1.0, seed=0, **FEW)
        assert not compilations and counts(llm).all()


def opened(opener, folder, target):
    return opener(ModelFiles(folder), read_config(ModelFiles(target).config()))


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        (Fixture("llama3.1").hf, "llama model has no MTP layer"),
        (Fixture("deepseek3").hf, "transformers leaves it out"),
        (Fixture("deepseek3").path, "MaxText checkpoint"),
    ],
)
def test_a_model_with_no_mtp_layer_is_refused(folder, message):
    with pytest.raises((ConfigError, WeightsError), match=message):
        opened(open_mtp, folder, Fixture("deepseek3").hf)


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"vocab_size": 300}, {}, "vocab_size of 300"),
        ({"target_hidden_size": 64}, {}, "target_hidden_size of 64"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 13]}}, {}, "which has 12"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"architectures": ["Eagle3DeepseekV3ForCausalLM"]}, {}, "Llama's or Qwen 3's layer"),
        ({"architectures": ["Eagle3Qwen3ForCausalLM"]}, {}, "Missing: .*k_norm"),
        ({"fc_norm": True}, {}, "Missing: model.fc_norm.0"),
        ({"norm_before_fc": True}, {}, "Missing: model.input_norm"),
        ({}, {"mask_hidden": np.zeros(3, np.float32)}, "Unexpected: mask_hidden"),
        ({}, {"d2t": np.array([0, 255])}, "outside the vocabulary"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(fields, tensors, message, deep_llama, tmp_path):
    folder = draft_heads.eagle3(deep_llama, tmp_path / "head", predicted=[7, 8]).folder
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    with pytest.raises((ConfigError, WeightsError), match=message):
        opened(open_eagle3, folder, deep_llama)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "qwen2", "qwen3", "mistral"])
def test_a_head_goes_by_its_architecture(model_type, deep_llama, tmp_path):
    target = read_config(ModelFiles(deep_llama).config())
    folder = draft_heads.eagle3(deep_llama, tmp_path / "head", rope_theta=1e4).folder
    values = ModelFiles(folder).config()
    copied = values | LEFT_OVER | {"model_type": model_type}
    # What the file leaves out is transformers' default for its type, as in vLLM.
    values |= {"rms_norm_eps": transformers.AutoConfig.for_model(model_type).rms_norm_eps}
    assert eagle3_config(copied, target).layers == eagle3_config(values, target).layers


def test_a_head_is_refused_before_the_targets_weights_are_sought(deep_llama, tmp_path):
    head = draft_heads.eagle3(deep_llama, tmp_path / "head", target_hidden_size=64)
    bare = shutil.copytree(deep_llama, tmp_path / "bare")
    (bare / "model.safetensors").unlink()
    config = {"method": "eagle3", "model": str(head.folder), "num_speculative_tokens": 2}
    engine = drafting(bare, config, skip_tokenizer_init=True)
    with pytest.raises(ValueError, match="target_hidden_size of 64"), engine:
        pass


def test_a_pickle_in_shards_of_bfloat16(deep_llama, tmp_path):
    folder = draft_heads.eagle3(deep_llama, tmp_path / "head", predicted=[7, 8]).folder
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    tensors |= {name: each.bfloat16() for name, each in tensors.items() if "weight" in name}
    safetensors.torch.save_file(tensors, file)
    expected = dict(opened(open_eagle3, folder, deep_llama).tensors())
    digest = fingerprint(ModelFiles(folder), Config())
    file.unlink()
    places = {name: f"{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in "0.bin", "1.bin":
        torch.save({n: each for n, each in tensors.items() if places[n] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_equal(dict(opened(open_eagle3, folder, deep_llama).tensors()), expected)
    assert fingerprint(ModelFiles(folder), Config()) == digest  # By which hosts compare heads.


def test_a_pickle_that_would_run_code_is_refused(deep_llama, tmp_path):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    folder = draft_heads.eagle3(deep_llama, tmp_path / "head").folder
    pickled(folder, extra=Touches())
    with pytest.raises(WeightsError, match="holds more than tensors"):
        opened(open_eagle3, folder, deep_llama)
    assert not (tmp_path / "ran").exists()
