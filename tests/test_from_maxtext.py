"""MaxText 0.2.7's commands and programs, with only the program's name or the imports changed."""

import dataclasses
import shlex

import jax
import numpy as np
import pytest

from maxtext_vllm import (
    MaxEngine,
    MaxTextRollout,
    TunixMaxTextAdapter,
    decode_multi,
    decode_with_tunix,
    decode_with_vllm,
    initialize,
    load_model,
)
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.vllm import decode
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES, family_of_model_name
from tests.helpers import models, rl
from tests.helpers.engines import runner_of
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS, Fixture, assert_close

LLAMA = Fixture("llama3.1")


def ids(text):
    return [int(word[1:]) for word in text.split()]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--use_tunix", "--use_tunix=True --seed 42"])
def test_the_inference_tutorials_command(flags, tiny_llama, capsys):
    trained = Fixture("llama3.1-sft")
    command = f"""decode src/maxtext/configs/base.yml {flags}
        model_name=llama3.1-8b-Instruct tokenizer_path={tiny_llama}
        load_parameters_path={trained.path}
        vllm_hf_overrides='{{architectures: ["MaxTextForCausalLM"]}}'
        vllm_additional_config='{{"maxtext_config": {{"log_config": "false"}}}}'
        ici_tensor_parallelism=2 enable_dp_attention=True prompt="w7 w8" max_target_length=12
        decode_sampling_temperature=0.0 decode_sampling_nucleus_p=1.0 decode_sampling_top_k=0.0
        use_chat_template=True hbm_utilization_vllm=0.02"""
    assert main(shlex.split(command)) == 0
    tokens = ids(capsys.readouterr().out.splitlines()[-1])
    assert len(tokens) == 7
    models.assert_greedy(trained.hf, [1, 4, 7, 8, 5], tokens)


RL_YML = """
base_config: base.yml
rl: {num_generations: 2, grpo_beta: 0.08, system_prompt: Think., epsilon_high: null}
debug: false
enable_tunix_perf_metrics: false
generation_configs: {greedy: {eval_top_k: 1}}
max_num_seqs: null
stop_strings: null
vllm_block_size: null
async_scheduling: true
vllm_hf_overrides: {}
vllm_hf_config_path: ""
"""


def test_nested_keys_merge_across_files_arguments_and_variables(tmp_path, monkeypatch):
    (tmp_path / "rl.yml").write_text(RL_YML)
    (tmp_path / "run.yml").write_text("base_config: rl.yml\nrl: {grpo_beta: 0.5}\nsteps: 1")
    monkeypatch.setenv("M_STEPS", "9")
    keys = "rl.use_agentic_rollout=True", "loss_algo=gspo-token", "vllm.max_num_seqs=3"
    config = initialize(["train_rl", tmp_path / "run.yml", *keys])
    assert (config.rl.num_generations, config.rl.grpo_beta, config.steps) == (2, 0.5, 9)
    assert config.rl.use_agentic_rollout is True and config.max_num_seqs == 3
    assert (config.rl.system_prompt, config.system_prompt) == ("Think.", "")
    with pytest.raises(ConfigError, match="Did you mean 'grpo_beta'"):
        initialize(["train_rl", "rl.grpo_bta=1"])


def test_a_model_name_alone_names_maxtexts_hub_model():
    assert initialize(model_name="qwen3-0.6b").source == "Qwen/Qwen3-0.6B"
    for family in FAMILIES.values():
        in_both = family.maxtext.implemented and family.in_transformers
        if in_both and family.model_type != "llama4_text":  # MaxText names none.
            assert family.maxtext.hub_names
        for name in family.maxtext.hub_names:
            assert family_of_model_name(name) is family


def through_tunix(config):
    return decode_with_tunix(config, load_model(config.source))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [decode_with_vllm, through_tunix, lambda config: decode_multi(config)[0]]
)
def test_stop_strings_seed_bos_and_profiler(function, tiny_llama, tmp_path):
    keys = {"hf_model_name": tiny_llama, "prompt": "w7", "max_target_length": 9, "add_bos": False}
    keys |= {"per_device_batch_size": 1, "num_streams": 1}
    words = function(initialize(**keys)).split()
    models.assert_greedy(tiny_llama, [7], ids(" ".join(words)))
    stop = " ".join(words[2:4])
    profiled = {"profiler": "xplane", "base_output_directory": str(tmp_path), "run_name": "run"}
    assert function(initialize(**keys, **profiled, stop_strings=[stop])).split() == words[:4]
    assert list(tmp_path.glob("run/tensorboard/**/*.xplane.pb"))
    first, again, other = (
        function(initialize(**keys, decode_sampling_temperature=2, seed=seed)) for seed in (0, 0, 1)
    )
    assert first == again != other
    with pytest.raises(ConfigError, match="nsys"):
        function(initialize(**keys, profiler="nsys"))


ENGINE_KEYS = {"max_num_seqs": 3, "max_num_batched_tokens": 24, "vllm_block_size": 32}


def assert_engine_has_the_keys(llm, asynchronous):
    limits = runner_of(llm).limits
    assert (limits.max_sequences, limits.max_tokens, limits.page_size) == (3, 24, 32)
    assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling is asynchronous


@pytest.mark.parametrize("asynchronous", [False, True])
def test_engine_settings_reach_vllm(asynchronous, tiny_llama):
    config = initialize(
        hf_model_name=tiny_llama,
        async_scheduling=asynchronous,
        vllm_hf_overrides='{"rms_norm_eps": 0.5}',
        vllm_additional_config={"maxtext_config": {"weight_dtype": "bfloat16"}},
        **ENGINE_KEYS,
    )
    with decode.running_engine(decode.engine_arguments(config, 64)) as llm:
        assert_engine_has_the_keys(llm, asynchronous)
        assert runner_of(llm).config.vocab.norm.epsilon == 0.5
        assert runner_of(llm).preparer.settings.weight_dtype == "bfloat16"


def test_engine_settings_reach_a_rollout(tiny_llama):
    plain = type(rl.rollout_config())(rollout_vllm_kwargs={"enforce_eager": True})
    config = initialize(async_scheduling=True, **ENGINE_KEYS)
    rollout = MaxTextRollout(load_model(tiny_llama), None, None, plain, config=config)
    assert_engine_has_the_keys(rollout._llm, True)


def test_what_gives_tokens_refuses_stop_strings(tiny_llama):
    config = initialize(hf_model_name=tiny_llama, stop_strings="w7")
    with pytest.raises(ConfigError, match="stop_strings"):
        MaxEngine(config)
    with pytest.raises(ConfigError, match="stop_strings"):
        MaxTextRollout(load_model(tiny_llama), None, None, rl.rollout_config(), config=config)


@pytest.mark.parametrize("keys", [{"load_parameters_path": "run"}, {"quantization": "int8"}])
def test_what_only_vllm_would_be_told_is_not_lost_without_it(keys):
    with pytest.raises(ConfigError, match=f"{min(keys)} in vllm_additional_config"):
        Driver(LLAMA.hf, vllm_additional_config={"maxtext_config": keys})
    same = {"model_name": "llama3.1-8b"}
    Driver(LLAMA.hf, vllm_additional_config={"maxtext_config": same | {"log_config": 0}}, **same)


def test_decode_with_vllm_takes_a_config_or_keywords(tiny_llama, capsys):
    config = initialize(["", f"tokenizer_path={tiny_llama}", "prompt=w7", "max_target_length=6"])
    text = decode_with_vllm(config=config)
    assert f"Prompt: w7, Generated text: {text}" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="Give prompt to initialize"):
        decode_with_vllm(config, prompt="w8")


def test_the_adapters_pad_id_applies_only_with_no_mask_or_segments():
    model = load_model(LLAMA.hf)
    adapter = TunixMaxTextAdapter(model, True, True, 0)
    real = np.maximum(TOKENS[:1, :8], 1)
    padded = np.pad(real, ((0, 0), (4, 0)))
    positions = np.maximum(np.arange(12) - 4, 0)[None]
    assert_close(adapter(padded, positions, None, None)[0][:, 4:], model(real))
    seen = model(padded, positions)
    assert np.abs(seen[:, 4:] - model(real)).max() > 0.1
    assert_close(adapter(padded, positions, None, np.ones((1, 12)))[0], seen)
    assert_close(TunixMaxTextAdapter(model)(padded, positions, None, None)[0], seen)


@pytest.mark.parametrize("lengths", [{}, {"max_target_length": 64}])
def test_a_program_that_pads_to_the_prefill_length(lengths, tiny_llama):
    config = initialize(hf_model_name=tiny_llama, per_device_batch_size=1, **lengths)
    engine = MaxEngine(config, jax.devices()[:1])
    params = engine.load_params(jax.random.PRNGKey(1))
    tokenizer = engine.build_tokenizer(engine.get_tokenizer())
    longest = " ".join(["w7"] * 62)
    tokens, length = tokenizer.encode(
        longest, is_bos=config.add_bos, prefill_lengths=[config.max_prefill_predict_length]
    )
    assert 63 == length <= config.max_prefill_predict_length
    _, first = engine.prefill(params=params, padded_tokens=tokens, true_length=length, slot=0)
    models.assert_greedy(tiny_llama, tokens[:length].tolist(), [first.data[0, 0]])
    assert config.shardy and config.profiler_steps == 5 and not config.autoregressive_decode_assert


def test_an_unset_prefill_length_limits_no_prompt(tmp_path):
    folder = models.copy_of("llama3.1", tmp_path / "m", max_position_embeddings=4096)
    models.write_tokenizer(folder)
    assert decode_with_vllm(initialize(hf_model_name=folder, prompt="w7 " * 2100, stop_strings="w"))


def test_maxengines_attributes():
    engine = MaxEngine(initialize(hf_model_name=LLAMA.hf), jax.devices()[:2])
    assert engine._mesh is engine.mesh and engine.replicated_sharding.is_fully_replicated
    assert engine.model.config == load_model(LLAMA.hf).config
    assert engine.rng is engine.abstract_params is engine.param_layouts is None
    assert engine.decode_state_layouts is None

    small = {"max_target_length": 16, "per_device_batch_size": 1}
    driver = Driver(LLAMA.hf, **small)
    engine = driver.engine
    same = jax.tree.map(
        lambda abstract, real: (abstract.shape, abstract.sharding) == (real.shape, real.sharding),
        engine.abstract_params,
        driver.params,
    )
    assert jax.tree.leaves(same) and jax.tree.all(same)
    _, params, _ = engine.aot_compile(driver.params, pass_rng_shape=True)
    assert jax.tree.leaves(engine.param_layouts) == [a.format for a in jax.tree.leaves(params)]
    assert len(engine.decode_state_layouts["cache"]) == len(engine.model.config.layers)


def test_restoring_the_engines_rng_repeats_its_samples():
    driver = Driver(LLAMA.hf, decode_sampling_temperature=5)

    def sample():
        given = driver.params, TOKENS[0], 8
        return driver.engine.prefill_multisampling_aot(*given, num_samples=8)[0]["tokens"].tolist()

    sample()
    key = driver.engine.rng
    first, second = sample(), sample()
    driver.engine.rng = key
    assert sample() == first != second


def test_the_page_state_follows_the_slots():
    driver = Driver(LLAMA.hf)
    engine = driver.engine
    driver.insert(driver.prefill(TOKENS[0, :20]), 2)
    driver.step()
    state = engine.page_state
    assert engine.page_manager.tokens_per_page == 16
    assert state.sequence_lengths.tolist() == [0, 0, 21, 0]
    assert (state.num_pages_used[2], state.active_page_position[2]) == (2, 5)
    assert sorted(state.page_map[2, :2]) == np.flatnonzero(state.page_status).tolist()
    with pytest.raises(ValueError, match="owns its page tables"):
        engine.page_state = dataclasses.replace(state, page_map=state.page_map + 1)
    engine.page_state = engine.page_manager.release_pages(page_state=state, page_group_id=2)
    assert not engine.page_state.page_status.any() and not driver.step()


def test_devices_that_do_not_report_their_memory(monkeypatch):
    def unimplemented(device):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED")

    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", unimplemented)
    driver = Driver(LLAMA.hf)
    models.assert_greedy(LLAMA.hf, TOKENS[0, :5], driver.complete(driver.prefill(TOKENS[0, :5]), 2))
