import gc
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from maxtext_vllm import ExistingPrefix, initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.jetstream.chunked_prefill import (
    do_chunked_prefill,
    gen_chunked_padded_tokens,
)
from maxtext_vllm.adapters.jetstream.decode import decode_multi
from maxtext_vllm.adapters.jetstream.pages import OutOfPagesError
from maxtext_vllm.errors import ConfigError
from tests.helpers import models, rl
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless

LLAMA = Fixture("llama3.1").hf
PROMPT = TOKENS[0, :20].tolist()


def test_any_order_of_calls_gives_transformers_tokens_and_leaks_no_page():
    driver = Driver(LLAMA, per_device_batch_size=3, pagedattn_num_pages=12)
    slots, pages = st.integers(0, 2), driver.pages

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.prefixes, self.streams = [], {}
            driver.state = driver.engine.init_decode_state()

        def end(self, slot):
            if slot in self.streams:
                models.assert_greedy(LLAMA, *self.streams.pop(slot))

        @rule(pick=st.integers(0, 9), keep=st.integers(0, 40), count=st.integers(1, 20))
        def prefill_or_go_on_from_a_prefix(self, pick, keep, count):
            before, existing = [], None
            if pick < len(self.prefixes):
                before = self.prefixes[pick][0][:keep]
                existing = ExistingPrefix(self.prefixes[pick][1]["cache"], np.array(before))
            new = TOKENS[pick % 2, pick : pick + count].tolist()
            try:
                self.prefixes.append((before + new, driver.prefill(new, existing_prefix=existing)))
            except OutOfPagesError:
                assert pages.free < 3 + len(self.streams)

        @precondition(lambda self: self.prefixes)
        @rule(pick=st.integers(0, 9), slot=slots)
        def insert(self, pick, slot):
            prompt, prefix = self.prefixes[pick % len(self.prefixes)]
            self.end(slot)
            driver.insert(prefix, slot)
            self.streams[slot] = prompt, [prefix["tokens"].item()]

        @precondition(lambda self: self.prefixes)
        @rule(pick=st.integers(0, 9))
        def drop(self, pick):
            del self.prefixes[pick % len(self.prefixes)]

        @rule(slot=slots)
        def release(self, slot):
            self.end(slot)
            driver.engine.release_pages(slot)

        @rule(steps=st.integers(1, 8))
        def generate(self, steps):
            for _ in range(steps):
                try:
                    tokens = driver.step()
                except OutOfPagesError:
                    assert pages.free < len(self.streams)
                    return
                roomy = {slot for slot, (a, b) in self.streams.items() if len(a + b) <= 64}
                assert tokens.keys() == roomy
                for slot, token in tokens.items():
                    self.streams[slot][1].append(token)

        @invariant()
        def only_held_pages_are_in_use(self):
            holders = [prefix["cache"] for _, prefix in self.prefixes]
            holders += filter(None, driver.state["cache"].slots.streams)
            assert pages.count - pages.free == len({p for each in holders for p in each.pages})

        def teardown(self):
            for slot in list(self.streams):
                self.end(slot)
            self.prefixes = driver.state = None
            assert pages.free == pages.count

    run_machine(Machine, settings=settings(max_examples=25, stateful_step_count=30))


def test_slots_that_share_a_recurrent_prefix_each_have_a_state_of_their_own():
    folder = Fixture("qwen3.5").hf
    driver = Driver(folder)
    prefix = driver.prefill(PROMPT)
    streams = {}
    for slot in range(3):  # Each is two steps behind the last.
        driver.insert(prefix, slot)
        streams[slot] = [prefix["tokens"].item()]
        for _ in range(2):
            for each, token in driver.step().items():
                streams[each].append(token)
    for tokens in streams.values():
        models.assert_greedy(folder, PROMPT, tokens)


@pytest.mark.parametrize(
    "name",
    ["llama3.1", "gemma2", "qwen3.5"]
    + [slow_unless(False, n) for n in ("qwen3-next", "gemma4-small", "llama4", "olmo3")],
)
def test_chunked_equals_unchunked_around_every_boundary(name):
    folder = Fixture(name).hf
    driver, expected = Driver(folder), models.reference_logits(folder)[0]
    for length in 1, 15, 16, 17, 31, 32, 33, 47, 48:
        prompt = TOKENS[0, :length]
        whole = driver.prefill(prompt)
        for size in 16, 12:
            chunks = gen_chunked_padded_tokens(prompt, size, driver)
            prefix, first = do_chunked_prefill(driver.engine, driver.params, chunks)
            assert_close(prefix["logits"], whole["logits"], max(1e-5, 2 * Fixture(name).noise))
            assert_close(prefix["logits"][0, 0], expected[length - 1], Fixture(name).tolerance)
            assert first.get_result_at_slot(0).tokens.item() == whole["tokens"].item()
            models.assert_greedy(folder, prompt, driver.complete(prefix, 3))


@pytest.mark.parametrize("generator", ["threefry2x32", "unsafe_rbg"])
def test_samples_of_a_prompt_differ_share_its_pages_and_repeat_with_the_key(generator):
    driver = Driver(LLAMA, decode_sampling_strategy="weighted", decode_sampling_temperature=2)

    def run(key):
        driver.state = driver.engine.init_decode_state()
        prefix, first = driver.engine.prefill_multisampling(
            params=driver.params, padded_tokens=TOKENS[0], true_length=36, rng=key, num_samples=4
        )
        driver.state = driver.engine.bulk_insert(prefix, driver.state, [0, 1, 2, 3])
        steps = [first.get_result_at_slot(0).tokens[:, 0].tolist()]
        del prefix
        steps += [list(driver.step(rng=key).values()) for _ in range(6)]
        assert driver.pages.count - driver.pages.free == 2 + 4
        return list(zip(*steps, strict=True))

    with jax.default_prng_impl(generator):
        samples = run(jax.random.PRNGKey(1))
        assert len(set(samples)) == 4
        assert run(jax.random.key(1)) == samples != run(jax.random.key(2))


@pytest.mark.parametrize(
    ("strategy", "allowed"),
    [("greedy", 1), ("topk", 5), ("nucleus", "p"), ("composite", "both"), ("weighted", 256)],
)
def test_each_strategy_draws_from_its_own_set(strategy, allowed):
    keys = {"decode_sampling_top_k": 5, "decode_sampling_nucleus_p": 0.6, "return_log_prob": True}
    driver = Driver(LLAMA, decode_sampling_strategy=strategy, **keys)
    row = models.log_softmax(models.reference_logits(LLAMA)[0, 19])
    order = np.argsort(-row)
    if isinstance(allowed, str):
        mass = np.exp(row[order[: 5 if allowed == "both" else None]])
        allowed = np.searchsorted(np.cumsum(mass / mass.sum()), 0.6) + 1
    _, result = driver.engine.prefill_multisampling(
        params=driver.params, padded_tokens=PROMPT, true_length=20, num_samples=600
    )
    drawn = result.get_result_at_slot(0)
    assert set(order[: min(allowed, 8)]) <= set(drawn.tokens[:, 0]) <= set(order[:allowed])
    assert_close(drawn.log_prob[:, 0], row[drawn.tokens[:, 0]])
    assert driver.prefill(PROMPT, algorithm="greedy")["tokens"].item() == order[0]


def test_the_state_and_the_prefix_have_maxtexts_fields():
    driver, expected = Driver(LLAMA), models.reference_logits(LLAMA)[0]
    prefix = driver.prefill(PROMPT, return_prompt_logp=True)
    assert_close(prefix["prompt_logp"][0, 1:], models.log_softmax(expected)[range(19), PROMPT[1:]])
    driver.insert({**prefix, "tokens": TOKENS[:1, 20:21]}, 2)
    driver.state, result = driver.engine.generate(driver.params, driver.state)
    assert_close(driver.state["logits"][2, 0], expected[20])
    assert driver.state["next_pos"][:, 0].tolist() == [0, 0, 21, 0]
    data = result.convert_to_numpy().get_result_at_slots((2, 0))
    assert (data.valid.tolist(), data.lengths.tolist()) == ([[1], [0]], [1, 0])


def test_prefixes_cannot_starve_a_running_stream():
    driver, hoard = Driver(LLAMA, per_device_batch_size=1, pagedattn_num_pages=8), []
    prefix = driver.prefill(PROMPT)
    driver.insert(prefix, 0)
    with pytest.raises(OutOfPagesError, match="pagedattn_num_pages"):
        while True:
            hoard.append(driver.prefill([5]))
    tokens = [prefix["tokens"].item(), *(driver.step()[0] for _ in range(44))]
    models.assert_greedy(LLAMA, PROMPT, tokens)
    assert driver.step() == {}


def test_params_from_a_model_and_from_a_maxtext_checkpoint():
    trained = Fixture("llama3.1-sft")
    driver = Driver(LLAMA, load_parameters_path=trained.path, model_name=trained.model_name)
    other = driver.engine.load_params(params=nnx.state(load_model(LLAMA)))
    for params, logits in (driver.params, trained.logits), (other, models.reference_logits(LLAMA)):
        assert_close(driver.prefill(PROMPT, params=params)["logits"][0, 0], logits[0, 19])


@pytest.mark.slow
def test_params_in_16_bits_keep_an_update_that_merging_would_lose(compilations):
    driver = Driver(LLAMA, max_target_length=30, **rl.NARROW)
    plain = rl.actor_of(LLAMA, maxtext_config=rl.NARROW)
    actor = rl.with_lora(nnx.clone(plain))
    expected = [(driver.params, plain(TOKENS)[0][0, 19])]
    for _ in range(2):
        rl.small_update(actor)
        expected.append((driver.engine.load_params(params=actor), actor(TOKENS)[0][0, 19]))
        assert np.abs(expected[-1][1] - expected[-2][1]).max() > 1e-3
    for params, logits in expected:
        assert_close(driver.prefill(PROMPT, params=params)["logits"][0, 0], logits)
    _, driver.params, _ = driver.engine.aot_compile(expected[-1][0])
    compilations.clear()
    first, _ = driver.complete(driver.prefill(PROMPT), 1)
    assert not compilations
    assert_close(driver.state["logits"][0, 0], actor(np.array([[*PROMPT, first]]))[0][0, -1])
    with pytest.raises(ConfigError, match=r"logits_dense/kernel.*module_path"):
        driver.engine.load_params(params=rl.with_lora(plain, ".*logits_dense"))


def test_unscanned_params_of_maxtexts_own_model_are_not_taken_for_transformers():
    fixture, driver = Fixture("llama3.1", "unscanned"), Driver(LLAMA)
    arrays = nnx.to_pure_dict(nnx.state(fixture.load(), nnx.Param))
    params = driver.engine.load_params(params=jax.tree.map(nnx.Param, arrays))
    logits = driver.prefill(PROMPT, params=params, images=None, positions=None)["logits"]
    assert_close(logits[0, 0], fixture.logits[0, 19])
    with pytest.raises(ValueError, match="model_name"):
        driver.engine.load_params(params=arrays)


@pytest.mark.parametrize("devices", [1, models.slow_unless(False, 2)])
def test_nothing_compiles_after_aot_compile(devices, compilations):
    driver = Driver(LLAMA, devices, ici_tensor_parallelism=devices, max_target_length=30)
    generate, driver.params, init = driver.engine.aot_compile(driver.params, pass_rng_shape=True)
    key = jax.random.PRNGKey(0)
    compilations.clear()
    driver.state, tokens = init(key), []
    for slot, length in enumerate([20, 1, 3, 16]):
        prefix = driver.prefill(PROMPT[:length], algorithm="nucleus", nucleus_topp=1e-6, rng=key)
        driver.insert(prefix, slot)
        tokens += [] if slot else [prefix["tokens"].item()]
        driver.state, result = generate(driver.params, driver.state, key)
        tokens.append(result.get_result_at_slot(0).tokens.item())
    assert compilations == []
    models.assert_greedy(LLAMA, PROMPT, tokens)


def test_bad_input_says_what_is_wrong_and_loses_nothing():
    driver = Driver(LLAMA, max_prefill_predict_length=32)
    engine, prefix, old = driver.engine, driver.prefill(PROMPT), driver.state
    driver.insert(prefix, 0)
    foreign = Driver(LLAMA).prefill(PROMPT)
    faults = {
        "empty": lambda: driver.prefill([]),
        "too long": lambda: driver.prefill(TOKENS[0]),
        "beyond padded_tokens": lambda: driver.prefill(PROMPT, true_length=21),
        "vocabulary": lambda: driver.prefill([256]),
        "slot 4 is out of range": lambda: driver.insert(prefix, 4),
        "slot -1 is out of range": lambda: engine.release_pages(-1),
        "donated": lambda: engine.generate(driver.params, old),
        "this engine's prefill": lambda: driver.insert(foreign, 1),
        "not the start": lambda: driver.prefill(
            [5], existing_prefix=ExistingPrefix(prefix["cache"], [9])
        ),
        "load_params": lambda: engine.generate({}, driver.state),
        "sampler": lambda: engine.generate(driver.params, driver.state, print),
        "images": lambda: driver.prefill(PROMPT, images=1),
        "decode_sampling_top_k": lambda: driver.step(algorithm="topk"),
    }
    for message, call in faults.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    gc.collect()
    assert driver.pages.count - driver.pages.free == 2
    models.assert_greedy(LLAMA, PROMPT, [prefix["tokens"].item(), driver.step()[0]])


def test_the_command_interleaves_streams_and_checks_their_number(tiny_llama, capsys):
    keys = [
        f"hf_model_name={tiny_llama}",
        "prompt=w7 w8",
        "max_target_length=12",
        "attention=paged",
    ]
    assert (
        main(["decode", "engine=maxengine", "num_streams=3", "per_device_batch_size=0.5", *keys])
        == 0
    )
    texts = capsys.readouterr().out.splitlines()
    assert texts == texts[:1] * 3 and len(texts[0].split()) == 9
    models.assert_greedy(tiny_llama, [1, 7, 8], [int(word[1:]) for word in texts[0].split()])
    with pytest.raises(ConfigError, match=r"num_streams.*slots"):
        decode_multi(initialize(["x", *keys], num_streams=999))


@pytest.mark.slow
def test_neither_vllm_nor_torch_is_imported(tiny_llama):
    script = (
        "import sys; from maxtext_vllm.adapters.cli.main import main;"
        "assert not main(sys.argv[1:]) and not {'vllm', 'torch'} & set(sys.modules)"
    )
    keys = ["engine=maxengine", "num_streams=1", "max_target_length=6", "use_chat_template=true"]
    command = [sys.executable, "-c", script, "decode", f"hf_model_name={tiny_llama}", "prompt=w7"]
    subprocess.run([*command, *keys], check=True)


def test_prefill_aot_and_the_count_of_pages_in_use(capsys):
    driver = Driver(LLAMA, pagedattn_num_pages=8)
    prefix, result = driver.engine.prefill_aot(driver.params, PROMPT, len(PROMPT))
    result.copy_to_host_async()
    models.assert_greedy(LLAMA, PROMPT, result.get_result_at_slot(0).tokens[0])
    driver.engine.print_stats("held")
    del prefix
    driver.engine.print_stats("dropped")
    held, dropped = capsys.readouterr().out.splitlines()[-2:]
    assert held.startswith("held: 2 of 8") and dropped.startswith("dropped: 0 of 8")
