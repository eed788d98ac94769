"""An adapter for each request. The other side is the model that PEFT merged, in transformers."""

import shutil

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from tests.helpers import loras, models
from tests.helpers.engines import engine
from tests.helpers.family_rows import MULTIPLIERS
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless

BASE = Fixture("llama3.1").hf
PROMPT = TOKENS[0, :40].tolist()
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, detokenize=False)
ENABLED = {"skip_tokenizer_init": True, "enable_lora": True, "max_loras": 2, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    kinds = [
        {"r": 8},
        {"target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        {"rank_pattern": {"o_proj": 1}, "alpha_pattern": {"up_proj": 2}},
    ]
    return [
        loras.peft_adapter(BASE, tmp_path_factory.mktemp("lora"), seed, **fields)
        for seed, fields in enumerate(kinds)
    ]


@pytest.fixture(scope="module")
def llm():
    with engine(BASE, **ENABLED) as llm:
        yield llm


def named(id_, path, **fields):
    return LoRARequest(f"lora{id_}", id_, str(path), **fields)


def run(llm, adapters, prompt=PROMPT):
    prompts = [{"prompt_token_ids": prompt}] * len(adapters)
    return llm.generate(prompts, GREEDY, lora_request=adapters, use_tqdm=False)


def assert_of(folder, result, tolerance=2e-4):
    (output,) = result.outputs
    tokens = output.token_ids
    rows = models.log_softmax(models.reference_rows(folder, result.prompt_token_ids, tokens))
    assert list(tokens) == rows.argmax(-1).tolist()
    logprobs = [step[token].logprob for token, step in zip(tokens, output.logprobs, strict=True)]
    assert_close(logprobs, rows.max(-1), tolerance)


def assert_as_peft(llm, base, folders, tolerance=2e-4):
    """Runs a request for each adapter in one batch. None stands for the base."""
    adapters = [each and named(id_, each) for id_, each in enumerate(folders, 100)]
    params = SamplingParams(
        max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0, detokenize=False
    )
    prompt = PROMPT[::-2]  # Not one whose prefix other tests expect to miss.
    prompts = [{"prompt_token_ids": prompt}] * len(folders)
    results = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    for folder, result in zip(folders, results, strict=True):
        (output,) = result.outputs
        assert output.finish_reason == "length", output.stop_reason
        tokens = np.array([[*prompt, *output.token_ids]])
        plain = models.reference_logits(base, tokens)
        logits = loras.peft_logits(base, folder, tokens) if folder else plain
        assert not folder or np.abs(logits - plain).max() > 0.05
        following = tokens[0, 1:]
        steps = zip([*result.prompt_logprobs[1:], *output.logprobs], following, strict=True)
        expected = models.log_softmax(logits[0])[np.arange(len(following)), following]
        assert_close([step[token].logprob for step, token in steps], expected, tolerance)


def test_adapters_of_the_embedding_and_the_head(llm, made, tmp_path):
    ends = loras.trained_adapter(BASE, tmp_path / "ends", target_modules=["q_proj", *loras.ENDS])
    head = loras.trained_adapter(BASE, tmp_path / "head", 1, False, target_modules=["lm_head"])
    assert_as_peft(llm, BASE, [ends, None, head, made[0].adapter])


def test_an_adapter_that_changes_the_base_is_refused(llm, tmp_path):
    dora = loras.trained_adapter(BASE, tmp_path / "dora", use_dora=True)
    saved = loras.trained_adapter(BASE, tmp_path / "saved", modules_to_save=["norm"])
    head = loras.trained_adapter(BASE, tmp_path / "head", target_modules=["lm_head"])
    loras.change_tensors(head, lambda tensors: {name: 1.1 * t for name, t in tensors.items()})
    causes = {dora: "DoRA", saved: "norm/scale", head: "logits_dense"}
    results = run(llm, [named(id_, path) for id_, path in enumerate(causes, 200)])
    for result, cause in zip(results, causes.values(), strict=True):
        reason = result.outputs[0].stop_reason
        assert cause in reason and "hf_lora_adapter_path" in reason


def test_more_adapters_than_slots_beside_the_base_and_on_prefix_hits(llm, made):
    adapters = [None, *(named(id_, each.adapter) for id_, each in enumerate(made, 1))]
    for cached in 0, 32:
        results = run(llm, adapters)
        for folder, result in zip([BASE, *(each.merged for each in made)], results, strict=True):
            assert_of(folder, result)
            assert result.num_cached_tokens == cached
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 4


def test_a_bad_adapter_fails_alone(llm, made, tmp_path):
    damaged = shutil.copytree(made[0].adapter, tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"0123456789")
    large = loras.peft_adapter(BASE, tmp_path, r=9).adapter
    bad = {damaged: "damaged", large: "--max-lora-rank", tmp_path / "absent": "not a folder"}
    adapters = [named(id_, path) for id_, path in enumerate(bad, 11)]
    *failed, good, plain = run(llm, [*adapters, named(1, made[0].adapter), None])
    for result, message in zip(failed, bad.values(), strict=True):
        (output,) = result.outputs
        assert output.finish_reason == "error" and not output.token_ids
        assert message in output.stop_reason
    assert_of(made[0].merged, good)
    assert_of(BASE, plain)
    shutil.copytree(made[1].adapter, damaged, dirs_exist_ok=True)
    assert_of(made[1].merged, *run(llm, adapters[:1]))


def test_one_id_for_three_adapters_confuses_none(llm, made):
    results = run(llm, [named(20, each.adapter) for each in made])
    for each, result in zip(made, results, strict=True):
        assert_of(each.merged, result)


def test_new_files_at_one_path_share_no_prefix_and_spare_a_running_request(llm, made, tmp_path):
    path = shutil.copytree(made[0].adapter, tmp_path / "adapter")
    prompt = {"prompt_token_ids": TOKENS[1, :40].tolist()}
    llm.enqueue(prompt, GREEDY, lora_request=named(30, path), use_tqdm=False)
    for _ in range(4):
        assert not llm.llm_engine.step()
    shutil.copytree(made[2].adapter, path, dirs_exist_ok=True)
    llm.enqueue(prompt, GREEDY, lora_request=named(30, path, load_inplace=True), use_tqdm=False)
    old, new = llm.wait_for_completion(use_tqdm=False)
    assert_of(made[0].merged, old)
    assert_of(made[2].merged, new)


def test_adapters_are_listed_pinned_and_evicted(llm, made):
    adapters = llm.llm_engine
    assert adapters.add_lora(named(41, made[0].adapter)) and adapters.pin_lora(41)
    for id_ in 42, 43:
        adapters.add_lora(named(id_, made[1].adapter))
    assert adapters.list_loras() == {41, 43}
    assert adapters.remove_lora(41) and not adapters.remove_lora(41)


def test_adapters_outlast_a_sleep(llm, made):
    llm.sleep(1)
    llm.wake_up()
    assert_of(made[1].merged, *run(llm, [named(2, made[1].adapter)]))


@pytest.mark.slow
def test_a_warm_engine_compiles_nothing_for_an_adapter(made, compilations):
    narrow = {"lora_target_modules": ["qkv_proj"], "max_num_batched_tokens": 4}
    with engine(BASE, **ENABLED, **narrow, enforce_eager=False) as llm:
        compilations.clear()
        served, outside = run(llm, [named(2, made[1].adapter), named(1, made[0].adapter)])
        assert not compilations
    assert_of(made[1].merged, served)
    assert "--lora-target-modules" in outside.outputs[0].stop_reason


@pytest.mark.slow
def test_a_warm_engine_compiles_nothing_for_the_embedding_and_the_head(tmp_path, compilations):
    adapter = loras.trained_adapter(BASE, tmp_path, target_modules=loras.ENDS)
    narrow = {"lora_target_modules": loras.ENDS, "max_num_batched_tokens": 4}
    with engine(BASE, **ENABLED, **narrow, enforce_eager=False) as llm:
        compilations.clear()
        (result,) = run(llm, [named(1, adapter)])
        assert not compilations and result.outputs[0].finish_reason == "length"


def test_maxtexts_adapter_is_served_on_maxtexts_base():
    fixture = Fixture("llama3.1-lora")
    keys = {"load_parameters_path": str(fixture.path), "model_name": fixture.model_name}
    settings = {"maxtext_config": keys | {"lora": {"lora_alpha": 10}}}
    with engine(fixture.hf, **ENABLED, additional_config=settings) as llm:
        assert_of(fixture.hf, *run(llm, [named(1, models.DATA / fixture.name)]))


SHARDED = {"sharding": {"sharding_strategy": {"data_parallelism": 2}}}
CASES = {
    "llama3.1": (loras.PROJECTIONS, {"tensor_parallel_size": 4, "additional_config": SHARDED}),
    "gemma2": (loras.PROJECTIONS, {}),
    "qwen3.5": (
        "in_proj_qkv in_proj_z in_proj_a out_proj q_proj".split(),
        {"tensor_parallel_size": 2},
    ),
    "deepseek3": ("q_a_proj q_b_proj kv_a_proj_with_mqa o_proj".split(), {}),
}


@pytest.mark.parametrize(
    "family", [slow_unless(False, family, in_ci=family != "qwen3.5") for family in CASES]
)
def test_other_families_and_meshes(family, tmp_path):
    fixture = Fixture(family)
    targets, arguments = CASES[family]
    made = loras.peft_adapter(fixture.hf, tmp_path, size=0.03, target_modules=targets)
    with engine(fixture.hf, **ENABLED, **arguments) as llm:
        adapted, plain = run(llm, [named(1, made.adapter), None])
    assert_of(made.merged, adapted, fixture.tolerance)
    assert_of(fixture.hf, plain, fixture.tolerance)


ALL_LINEAR = {"target_modules": "all-linear"}
BY_EXPERT = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
BEYOND_PROJECTIONS = {
    "mixtral": (ALL_LINEAR, {}),
    "gpt-oss": (loras.EXPERTS, {"tensor_parallel_size": 2}),
    "qwen3.5-moe": (loras.EXPERTS | ALL_LINEAR, BY_EXPERT),
    "gemma2": ({"target_modules": loras.ENDS}, {"tensor_parallel_size": 2}),
}


@pytest.mark.parametrize(
    "family", [slow_unless(f == "mixtral", f, f == "gpt-oss") for f in BEYOND_PROJECTIONS]
)
def test_experts_routers_and_a_tied_head(family, tmp_path):
    fixture = Fixture(family)
    fields, arguments = BEYOND_PROJECTIONS[family]
    first, second = (
        loras.trained_adapter(fixture.hf, tmp_path / str(seed), seed, **fields) for seed in (0, 1)
    )
    usual = loras.trained_adapter(fixture.hf, tmp_path / "usual", target_modules=["o_proj"])
    with engine(fixture.hf, **ENABLED, **arguments) as llm:
        assert_as_peft(llm, fixture.hf, [first, None, second], fixture.tolerance)
        # It takes the slot of an adapter that had more.
        assert_as_peft(llm, fixture.hf, [usual, second], fixture.tolerance)


@pytest.mark.slow
def test_a_tied_head_on_maxtexts_form_of_the_base(tmp_path):
    base = Fixture("gemma2").hf
    assert main(["convert", str(base), str(tmp_path / "base"), "--to", "maxtext"]) == 0
    adapter = loras.trained_adapter(base, tmp_path / "adapter", target_modules=loras.ENDS)
    with engine(tmp_path / "base", **ENABLED) as llm:
        assert_as_peft(llm, base, [adapter], 0.05)  # MaxText rounds a tied head to bfloat16.


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_granite_scales_an_adapter_of_its_head(tied, tmp_path):
    base = tmp_path / "base"
    models.random_model(base, "granite", **MULTIPLIERS, tie_word_embeddings=tied)
    adapter = loras.trained_adapter(base, tmp_path / "adapter", target_modules=loras.ENDS)
    expected = loras.peft_logits(base, adapter)
    assert_close(
        load_model(base, maxtext_config={"hf_lora_adapter_path": adapter})(TOKENS), expected
    )
    with engine(base, **ENABLED) as llm:
        assert_as_peft(llm, base, [adapter, None])


@pytest.mark.slow
def test_granites_experts_and_router(tmp_path):
    base = tmp_path / "base"
    models.random_model(base, "granitemoe", **MULTIPLIERS)
    targets = [*loras.EXPERTS["target_parameters"], "router.weight"]
    fields = loras.EXPERTS | {"target_parameters": targets}
    adapter = loras.trained_adapter(base, tmp_path / "adapter", **fields)
    merged = load_model(base, maxtext_config={"hf_lora_adapter_path": adapter})
    assert_close(merged(TOKENS), loras.peft_logits(base, adapter))
    with engine(base, **ENABLED) as llm:
        assert_as_peft(llm, base, [adapter, None])
