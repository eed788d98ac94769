"""`MaxTextRollout`, and the weight sync behind both kinds of rollout."""

import gc
import json
import re

import jax
import numpy as np
import pytest
from flax import nnx

from maxtext_vllm import (
    MaxTextRollout,
    decode_with_tunix,
    initialize,
    load_model,
)
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, Fixture, assert_close
from tests.helpers.rl import PROMPTS, gap, rollout_config

GREEDY = rollout_config(temperature=0.0)


def rollout_of(actor, tokenizer=None, mesh=None, **options):
    return MaxTextRollout(actor, tokenizer, mesh, rollout_config(), **options)


@pytest.fixture(scope="module")
def shared(tiny_llama):
    actor, tokenizer = rl.actor_of(tiny_llama), rl.tokenizer_of(tiny_llama)
    rollout = MaxTextRollout(actor, tokenizer, None, rollout_config())
    rollout._runner.warm_up()  # The config, which each call repeats, says enforce_eager.
    return rollout


@pytest.fixture
def actor(tiny_llama):
    return rl.actor_of(tiny_llama)


@pytest.fixture
def rollout(shared, actor):
    shared.update_params(nnx.state(actor))
    return shared


def sampled(rollout, config, prompts=PROMPTS):
    return [row.tolist() for row in rollout.generate(None, config, prompt_token_ids=prompts).tokens]


def test_text_gets_one_bos_and_the_trainer_sees_the_same_ids(rollout, tiny_llama):
    output = rollout.generate(["w7 w8", "<s> w4 w7 w5"], GREEDY)
    assert output.left_padded_prompt_tokens.tolist() == [
        [-1] * 21 + [1, 7, 8],
        [-1] * 20 + [1, 4, 7, 5],
    ]
    models.assert_greedy(tiny_llama, [1, 7, 8], output.tokens[0])
    assert output.text[0] == " ".join(f"w{token}" for token in output.tokens[0])


def test_a_bos_that_is_only_named_is_not_added_and_no_token_is_taken_for_padding(actor, tmp_path):
    tokenizer = models.write_tokenizer(tmp_path, bos=False)
    tokenizer.bos_token = "<s>"
    rollout = rollout_of(actor, tokenizer)
    config = rollout_config(rollout_vllm_sampling_kwargs={"logit_bias": {0: 100}})
    output = rollout.generate(["w7 </s> <pad> w8"], config)
    prompt = output.left_padded_prompt_tokens[0]
    assert prompt[prompt != rollout.pad_id()].tolist() == [7, 2, 0, 8]
    assert output.tokens[0].tolist() == [tokenizer.pad_token_id] * 6
    assert np.abs(rl.log_ratios(actor, output, rollout.pad_id(), config)).max() < 1e-4


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_p": 0.5}], ids=str)
def test_a_cut_shapes_the_samples_but_not_their_log_probabilities(rollout, actor, cut):
    assert gap(rollout, actor, rollout_config(**cut)) < 1e-4
    assert sampled(rollout, rollout_config(top_k=1)) == sampled(rollout, GREEDY)


def test_vllms_own_log_probabilities_can_be_asked_for_and_the_last_position_ends_a_row(tmp_path):
    folder = models.random_model(tmp_path, "llama", max_position_embeddings=24, eos_token_id=None)
    options = {"enforce_eager": True, "logprobs_mode": "processed_logprobs"}
    config = rollout_config(top_k=1, rollout_vllm_kwargs=options)
    rollout = MaxTextRollout(rl.actor_of(folder), None, None, config)
    output = rollout.generate(None, config, prompt_token_ids=PROMPTS)
    assert [each.tolist() for each in output.logprobs] == [[0] * 4, [0] * 6]
    with pytest.raises(ValueError, match="none of the model's 24 positions"):
        sampled(rollout, config, [[5] * 24])


@pytest.mark.parametrize("end", [2, 3])
def test_either_of_the_models_end_tokens_stops_a_row(rollout, end):
    config = rollout_config(rollout_vllm_sampling_kwargs={"logit_bias": {end: 100}})
    assert sampled(rollout, config) == [[end]] * 2


@pytest.mark.parametrize("seed", [3, jax.random.key(3, impl="unsafe_rbg")], ids=["int", "key"])
def test_a_seed_repeats_a_run_but_no_row_and_no_call(actor, seed):
    config = rollout_config(seed=seed, temperature=1.5)
    first, second = (
        [row for _ in range(2) for row in sampled(rollout, config, PROMPTS[:1] * 4)]
        for rollout in (rollout_of(actor), rollout_of(actor))
    )
    assert first == second and len(set(map(tuple, first))) == 8


def test_samples_share_their_prompts_prefill(rollout):
    with rl.recorded_steps(rollout._runner) as steps:
        sampled(rollout, rollout_config(max_tokens_to_generate=1), [TOKENS[0, :40]] * 4)
    assert sum(map(sum, steps)) == 40 + 3


def test_scores_of_given_tokens_and_of_the_likeliest(rollout, tiny_llama):
    config = rollout_config(temperature=1.0, num_logprobs=3, seed=0)
    output = rollout.generate(None, config, prompt_token_ids=[[7, 8, 9]])
    (tokens,) = output.tokens
    rows = models.log_softmax(models.reference_rows(tiny_llama, [7, 8, 9], tokens))
    assert_close(output.logprobs[0], rows[np.arange(len(tokens)), tokens])
    assert output.topk_token_ids[0].tolist() == np.argsort(-rows)[:, :3].tolist()
    assert_close(output.topk_logprobs[0], -np.sort(-rows)[:, :3])
    scores = rollout.get_per_token_logps(output.left_padded_prompt_tokens, [[*tokens, -1, -1]])
    heated = models.log_softmax(rows / rollout_config().temperature)  # As PPO's loss scores them.
    assert_close(scores[0], [*heated[np.arange(len(tokens)), tokens], 0, 0])


def test_stop_tokens_add_to_the_end_tokens_unless_those_are_ignored(rollout):
    def length(token, **options):
        config = rollout_config(rollout_vllm_sampling_kwargs={"logit_bias": {token: 99}, **options})
        return len(rollout.generate(None, config, prompt_token_ids=[[7]]).tokens[0])

    assert length(2, stop_token_ids=[9]) == length(9, stop_token_ids=[9], ignore_eos=True) == 1
    assert length(2, ignore_eos=True) == length(9) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rollout_vllm_sampling_kwargs": {"seed": 1}}, "RolloutConfig.seed"),
        ({"rollout_vllm_kwargs": {"override_generation_config": {"top_k": 1}}}, "no effect"),
        ({"data_type": "bfloat16"}, "data_type differs"),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(rollout, change, message):
    with pytest.raises(ConfigError, match=message):
        rollout.generate(["w7"], rollout_config(**change))


def test_a_sync_leaves_no_stale_prefix_keeps_the_pool_and_compiles_nothing(
    rollout, actor, compilations
):
    assert gap(rollout, actor) < 1e-4
    rl.perturb(actor)
    assert gap(rollout, actor) > 1e-2
    pool = jax.tree.leaves(rollout._runner.executor.kv_cache.pools)[0].unsafe_buffer_pointer()
    compilations.clear()
    with rl.mesh_of([0]):
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            rollout.update_params(nnx.state(actor, nnx.Param))
        sampled(rollout, rollout_config(top_k=5), [TOKENS[0, :n] for n in range(1, 48)])
    assert compilations == []
    assert (
        jax.tree.leaves(rollout._runner.executor.kv_cache.pools)[0].unsafe_buffer_pointer() == pool
    )
    assert gap(rollout, actor) < 1e-4


NORM = ("base", "decoder", "layers_2", "pre_self_attention_layer_norm", "scale")
TABLE = ("base", "token_embedder", "embedding")


def deleted(array):
    array.delete()
    return array


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update({(*NORM[:-1], "gain"): s.pop(NORM)}), r"(?s)Missing.*scale.*gain"),
        (lambda s: s.update({NORM: np.ones(47, np.float32)}), r"scale is \[47\]"),
        (lambda s: s.update({TABLE: np.ones((264, 48), np.float32)}), r"embedding is \[264"),
        (lambda s: s.update({NORM: np.ones(48, np.int8)}), "quantized"),
        (lambda s: s.update({NORM: deleted(s[NORM].get_value())}), "donated"),
        (lambda s: s.update({(*NORM[:-1], "kernel_lora_a"): np.ones((2, 2))}), "LoRA"),
        (dict.clear, "Missing"),
    ],
    ids=["renamed", "misshapen", "longer table", "int8", "donated", "stray LoRA", "empty"],
)
def test_a_refused_sync_leaves_the_old_weights_whole(rollout, actor, tiny_llama, damage, message):
    other = rl.actor_of(tiny_llama)
    rl.perturb(other)
    state = dict(nnx.to_flat_state(nnx.state(other)))
    damage(state)
    with pytest.raises(WeightsError, match=message):
        rollout.update_params(state)
    assert gap(rollout, actor) < 1e-4


def test_freed_weights_are_an_error_until_a_good_sync(rollout, actor):
    rollout.release_for_training(free_weights=True)
    core = rollout._runner.executor
    assert not core.weights.by_name() and not core.kv_cache.pools
    with pytest.raises(WeightsError):
        rollout.update_params({})
    rollout.restore_after_training()
    with pytest.raises(RuntimeError, match="update_params"):
        sampled(rollout, GREEDY)
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert gap(rollout, actor) < 1e-4


def test_bad_requests_name_the_remedy_and_harm_nothing(rollout, actor):
    with pytest.raises(ValueError, match="kv_cache_size"):
        sampled(rollout, GREEDY, [[5] * 125])
    with pytest.raises(ValueError, match="empty"):
        sampled(rollout, GREEDY, [[]])
    with pytest.raises(ValueError, match="vocab"):
        sampled(rollout, GREEDY, [[5], [256]])
    with pytest.raises(ConfigError, match="beam_size"):
        sampled(rollout, rollout_config(beam_size=2))
    assert gap(rollout, actor) < 1e-4


def additional(**keys):
    return rollout_config(rollout_vllm_additional_config={"maxtext_config": keys})


def test_a_model_name_and_sizes_among_vllms_arguments_are_held_to_the_actor():
    actor = rl.actor_of(Fixture("qwen3").hf)
    layers = len(actor.base.config.layers)
    right = additional(model_name="qwen3-0.6b", base_num_decoder_layers=layers)
    rollout = MaxTextRollout(actor, None, None, right)
    assert gap(rollout, actor, right) < 1e-4
    with pytest.raises(ConfigError, match="stop needs a tokenizer"):
        sampled(rollout, rollout_config(rollout_vllm_sampling_kwargs={"stop": ["w5"]}))
    for keys, message in [
        ({"model_name": "llama3.1-8b"}, "is a llama model, but the actor is a qwen3 model"),
        ({"base_num_decoder_layers": 1}, f"which gives {layers}"),
        ({"load_parameters_path": "elsewhere"}, "takes its weights from the actor"),
    ]:
        with pytest.raises(ConfigError, match=message):
            MaxTextRollout(actor, None, None, additional(**keys))


def test_a_lora_config_must_describe_the_actor(actor):
    with pytest.raises(ConfigError, match="actor has no LoRA"):
        MaxTextRollout(actor, None, None, rollout_config(rollout_vllm_lora_config={"rank": 4}))
    for wrong in {"rank": 8}, {"rank": 4, "alpha": 4}:
        config = rollout_config(rollout_vllm_lora_config=wrong)
        with pytest.raises(ConfigError, match="but the actor's"):
            MaxTextRollout(rl.with_lora(actor), None, None, config)


def test_lora_synced_twice_does_not_accumulate(actor):
    actor = rl.with_lora(actor)
    config = rollout_config(rollout_vllm_lora_config={"rank": 4, "alpha": 6.0})
    rollout = MaxTextRollout(actor, None, None, config)
    rl.perturb(actor, nnx.LoRAParam)
    assert gap(rollout, actor) > 1e-2
    for kind in nnx.LoRAParam, nnx.LoRAParam, nnx.Param, ...:
        rollout.update_params(nnx.state(actor, kind))
        assert gap(rollout, actor) < 1e-4
    partial = dict(nnx.to_flat_state(nnx.state(actor, nnx.LoRAParam)))
    partial.popitem()
    with pytest.raises(WeightsError, match=r"Missing.*lora_b"):
        rollout.update_params(partial)


def live_state(fixture):
    """What `nnx.state` gives for MaxText's own model: the listed tree, with the stored values."""
    checkpoint = open_checkpoint(fixture.path)
    kinds = {"Param": nnx.Param, "MoEBiasVar": nnx.Variable, "RngCount": nnx.RngCount}
    state = {}
    for path, (kind, shape) in fixture.live_state.items():
        if kind == "RngKey":
            leaf = nnx.RngKey(jax.random.key(0))
        elif path in checkpoint.arrays:
            leaf = kinds[kind](jax.device_put(checkpoint.read(path, None)[0]))
        else:
            leaf = kinds[kind](np.zeros(shape, np.uint32))
        state[tuple(path.split("/"))] = leaf
    return nnx.from_flat_state(state)


def assert_serves(rollout, logits, tolerance=2e-4):
    logps = models.log_softmax(logits / rollout_config().temperature)
    expected = np.take_along_axis(logps[:, :-1], TOKENS[:, 1:, None], 2)
    found = rollout.get_per_token_logps(TOKENS[:, :1], TOKENS[:, 1:])
    assert_close(found, expected[..., 0], tolerance)


QUICK = [Fixture("llama3.1"), Fixture("qwen3", "unscanned"), Fixture("deepseek3")]


@pytest.mark.parametrize(
    "fixture",
    [
        models.slow_unless(c in QUICK, c, in_ci=c in map(Fixture, models.UNLIKE))
        for c in models.CHECKPOINTS
    ],
)
def test_the_live_state_of_maxtexts_own_model_gives_maxtexts_logits(fixture):
    actor = rl.actor_of(fixture.hf)
    rl.perturb(actor, ...)
    rollout = rollout_of(actor, config=initialize(model_name=fixture.model_name))
    state = live_state(fixture)
    rollout.update_params(state)
    assert_serves(rollout, fixture.logits, fixture.tolerance)
    rollout.release_for_training()
    rollout.update_params(nnx.filter_state(state, nnx.Param))  # Which loses a router's bias.
    assert_serves(rollout, fixture.logits, fixture.tolerance)


def test_an_actor_that_is_not_ours_needs_its_config():
    class Foreign(nnx.Module):
        def __init__(self, state):
            for name, node in state.items():
                setattr(self, name, node if isinstance(node, nnx.Variable) else Foreign(node))

    fixture = Fixture("llama3.1")
    actor = Foreign({"base": live_state(fixture)})
    with pytest.raises(ConfigError, match="hf_model_name"):
        rollout_of(actor)
    config = initialize(hf_model_name=fixture.hf, model_name=fixture.model_name)
    assert_serves(rollout_of(actor, config=config), fixture.logits)


@pytest.mark.parametrize(("head_dim", "kernels"), [(64, "0"), (80, "1")])
def test_head_sizes_after_a_sync(head_dim, kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("MAXTEXT_VLLM_CPU_KERNELS", kernels)
    folder = models.random_model(tmp_path, "mistral", head_dim=head_dim, sliding_window=8)
    actor = rl.actor_of(folder)
    rl.perturb(actor)
    rollout = rollout_of(actor)
    rollout.update_params(nnx.state(load_model(folder)))
    assert_serves(rollout, models.reference_logits(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "sampler"),
    [([0], [0]), ([0, 1], [2, 3]), ([3, 2], [0, 1, 2, 3])],
    ids=["one device", "apart", "2 KV heads on 4 shards"],
)
def test_twenty_syncs_hold_no_more_memory_and_survive_donation(trainer, sampler, tiny_llama):
    actor = rl.actor_of(tiny_llama, mesh=rl.mesh_of(trainer, (len(trainer), 1)))
    rollout = rollout_of(actor, mesh=rl.mesh_of(sampler))
    step = jax.jit(lambda state: jax.tree.map(lambda x: x * 1.001, state), donate_argnums=0)
    live = []
    for index in range(20):
        nnx.update(actor, step(nnx.state(actor)))
        with jax.transfer_guard("disallow_explicit"), jax.transfer_guard_device_to_device("allow"):
            rollout.update_params(nnx.state(actor, nnx.Param))
        if index in (1, 19):
            gc.collect()
            live.append(sum(array.nbytes for array in jax.live_arrays()))
    assert live[1] <= live[0]
    assert gap(rollout, actor) < 1e-4
    before = sampled(rollout, GREEDY)
    step(nnx.state(actor))
    assert sampled(rollout, GREEDY) == before


def test_decode_with_tunix_and_its_command(tiny_llama, capsys):
    keys = ["prompt=w7", "use_chat_template=true", "max_target_length=12"]
    config = initialize(["x", f"tokenizer_path={tiny_llama}", *keys])
    text = decode_with_tunix(config, load_model(tiny_llama), rl.mesh_of([0]))
    tokens = [int(word[1:]) for word in text.split()]
    assert len(tokens) == 8
    models.assert_greedy(tiny_llama, [1, 4, 7, 5], tokens)
    assert main(["decode", f"hf_model_name={tiny_llama}", "use_tunix=true", *keys]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == text


def test_verify_rollout_passes_and_can_fail(tiny_llama, capsys):
    command = ["verify", str(tiny_llama), "--rollout", "--length", "16"]
    assert main(command) == 0
    report = capsys.readouterr().out
    tokens, largest = re.search(r"over (\d+) tokens: largest (\S+)", report).groups()
    ratios = re.search(r"mean (\S+), from (\S+) to (\S+)", report).groups()
    assert 4 <= int(tokens) <= 32 and 0 < float(largest) < 1e-4
    assert_close([float(ratio) for ratio in ratios], 1, 1e-4)
    assert main([*command, "--tolerance", "1e-9"]) == 1


def test_vllm_is_told_of_the_actors_own_model_whatever_its_width(tmp_path):
    """transformers refuses this config, and vLLM would cut the length to `seq_length`."""
    folder = models.random_model(tmp_path, "mistral", num_attention_heads=6, hidden_size=40)
    path = folder / "config.json"
    as_llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "seq_length": 4}
    path.write_text(json.dumps(json.loads(path.read_text()) | as_llama))
    actor = rl.actor_of(folder)
    config = rl.rollout_config()
    rollout = MaxTextRollout(actor, None, None, config)
    told = rollout._llm.model_config.hf_config
    assert (told.num_hidden_layers, told.num_attention_heads) == (len(actor.base.config.layers), 6)
    assert rl.gap(rollout, actor, config) < 1e-4
