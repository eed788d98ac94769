"""An engine gives up its memory, and takes new weights whole or not at all."""

import gc
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from vllm import SamplingParams

from maxtext_vllm.runtime import memory
from tests.helpers import loras, models
from tests.helpers.engines import engine, generate, runner_of, tokens_of
from tests.helpers.models import TOKENS, Fixture

LLAMA = Fixture("llama3.1")
PROMPT = TOKENS[0, :40].tolist()

pytestmark = pytest.mark.real_gc


@pytest.fixture(scope="module")
def running():
    with engine(LLAMA.hf, skip_tokenizer_init=True, enable_sleep_mode=True) as llm:
        yield llm


@pytest.fixture
def llm(running):
    yield running
    running.collective_rpc("reload_weights")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return loras.peft_adapter(LLAMA.hf, tmp_path_factory.mktemp("trained"))


def update(llm, path, **keys):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"path": str(path), **keys}})
    llm.finish_weight_update()


def one(llm):
    return tokens_of(generate(llm, [PROMPT], max_tokens=8))[0]


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_level_2_frees_the_pool_and_the_weights(llm):
    before = one(llm)
    core = runner_of(llm)
    held = core.weights.nbytes + sum(a.nbytes for a in jax.tree.leaves(core.kv_cache.pools))
    awake = device_bytes()
    llm.sleep(2)
    assert awake - device_bytes() >= 0.9 * held
    with pytest.raises(ValueError, match="sleeps"):
        update(llm, LLAMA.hf)
    llm.wake_up()
    (failed,) = generate(llm, [PROMPT])[0].outputs
    assert failed.finish_reason == "error" and "no weights" in failed.stop_reason
    update(llm, LLAMA.hf)
    assert one(llm) == before


def test_level_1_keeps_the_weights_and_a_request_goes_on(llm):
    expected = one(llm)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    llm.enqueue({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    for _ in range(3):
        llm.llm_engine.step()
    llm.sleep(1, mode="keep")
    core = runner_of(llm)
    assert not core.weights.nbytes and not core.kv_cache.pools
    llm.wake_up(["weights"])
    assert core.weights.complete and not core.kv_cache.pools
    llm.wake_up(["kv_cache"])
    assert tokens_of(llm.wait_for_completion(use_tqdm=False)) == [expected]


def test_no_token_comes_from_mixed_weights_or_a_stale_prefix(llm, trained):
    old = one(llm)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    llm.llm_engine.add_request("running", {"prompt_token_ids": PROMPT}, params)
    early = []
    while len(early) < 3:
        early = tokens_of(llm.llm_engine.step())
        early = early[0] if early else []
    update(llm, trained.merged)
    results = []
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step() or results
    (tokens,) = tokens_of(results)
    assert tokens[:3] == old[:3]
    models.assert_greedy(trained.merged, PROMPT + tokens[:3], tokens[3:])
    models.assert_greedy(trained.merged, PROMPT, one(llm))


def test_an_update_may_be_maxtexts_or_have_an_adapter(llm, trained):
    update(llm, LLAMA.path, model_name=LLAMA.model_name, hf_lora_adapter_path=str(trained.adapter))
    models.assert_greedy(trained.merged, PROMPT, one(llm))


@pytest.mark.slow
def test_a_lora_with_no_room_changes_nothing(llm, trained, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda devices: 0)
    with pytest.raises(ValueError, match="smaller KV cache"):
        update(llm, trained.merged, hf_lora_adapter_path=str(trained.adapter))
    models.assert_greedy(LLAMA.hf, PROMPT, one(llm))


@pytest.mark.slow
def test_a_warm_engine_compiles_for_a_lora_only_in_its_first_update(trained, compilations):
    adapter = {"hf_lora_adapter_path": str(trained.adapter)}
    with engine(LLAMA.hf, skip_tokenizer_init=True, enforce_eager=False) as llm:
        update(llm, LLAMA.hf, **adapter)
        compilations.clear()
        tokens = one(llm)
        update(llm, LLAMA.hf, **adapter)
        assert one(llm) == tokens and not compilations
    models.assert_greedy(trained.merged, PROMPT, tokens)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, name: t.pop(name), "Missing"),
        (lambda t, name: t[name].fill(np.inf), "not finite"),
    ],
)
def test_a_faulty_update_changes_nothing(llm, trained, tmp_path, change, message):
    folder = shutil.copytree(trained.merged, tmp_path / "faulty")
    tensors = load_file(folder / "model.safetensors")
    change(tensors, "model.norm.weight")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        update(llm, folder)
    with pytest.raises(ValueError, match="No update is waiting"):
        llm.finish_weight_update()
    models.assert_greedy(LLAMA.hf, PROMPT, one(llm))


def test_what_would_be_ignored_is_refused(llm, tmp_path):
    other = models.copy_of("llama3.1", tmp_path / "other", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="epsilon differs"):
        update(llm, other)
    with pytest.raises(ValueError, match="unknown key 'names'"):
        update(llm, LLAMA.hf, names=["lm_head.weight"])
    with pytest.raises(ValueError, match="Call start_weight_update"):
        llm.update_weights({"update_info": {"path": str(LLAMA.hf)}})
