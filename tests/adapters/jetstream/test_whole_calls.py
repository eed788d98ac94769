"""MaxEngine under threads and Ctrl-C gives the tokens of an undisturbed run."""

import gc
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from maxtext_vllm import OutOfPagesError
from tests.helpers import interrupts
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS, Fixture

LLAMA = Fixture("llama3.1").hf
STEPS = 6


def test_160_streams_with_jetstreams_three_threads():
    driver = Driver(LLAMA)
    engine = driver.engine
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 256, rng.integers(1, 40)).tolist() for _ in range(160)]
    alone = [driver.complete(driver.prefill(prompt), STEPS) for prompt in prompts]
    engine.release_pages(0)
    prefixes, results, free_slots = queue.Queue(4), queue.Queue(4), queue.Queue()
    for slot in range(4):
        free_slots.put(slot)
    streams = {}
    ended = threading.Event()

    def prefill():
        for index, prompt in enumerate(prompts):
            prefixes.put((index, driver.prefill(prompt)), timeout=60)

    def generate():
        while not ended.is_set():
            while not prefixes.empty() and not free_slots.empty():
                slot, (index, prefix) = free_slots.get(), prefixes.get()
                driver.insert(prefix, slot)
                results.put((slot, index, prefix["tokens"].item()), timeout=60)
            results.put(driver.step(), timeout=60)

    def detokenize():
        live = {}
        while len(streams) < len(prompts) or live:
            if isinstance(item := results.get(timeout=60), tuple):
                slot, index, first = item
                live[slot] = streams[index] = [first]
                continue
            for slot in list(live):
                live[slot].append(item.get(slot))
                if len(live[slot]) > STEPS:
                    del live[slot]
                    free_slots.put(slot)
                    time.sleep(0.002)  # In JetStream's order, and so late that the slot is reused.
                    engine.free_resource(slot)

    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(work) for work in (prefill, generate, detokenize)]
        try:
            threads[-1].result()
        finally:
            ended.set()
            while not threads[1].done():
                results.empty() or results.get()
        [thread.result() for thread in threads]
    assert [streams[index] for index in range(len(prompts))] == alone


def script(driver, disturbed):
    """Sampled with the engine's own seeds, over page ends, shared pages and a replaced stream."""
    engine, params = driver.engine, driver.params
    engine.load_params(np.array([0, 1], np.uint32), params=params)
    state = engine.init_decode_state()
    seen = []
    for length, slots in (14, [0, 1]), (31, [2]), (5, [0]):
        given = {"params": params, "padded_tokens": TOKENS[0], "true_length": length}
        prefix, first = disturbed(lambda: engine.prefill(**given, temperature=1.0))  # noqa: B023
        state = disturbed(lambda: engine.bulk_insert(prefix, state, slots))  # noqa: B023
        seen.append(first.data.tolist())
        for _ in range(4):
            state, result = disturbed(lambda: engine.generate(params, state, temperature=1.0))  # noqa: B023
            seen.append((result.data.tolist(), np.asarray(state["logits"]).tobytes()))
    return seen


@pytest.fixture(scope="module")
def driver():
    return Driver(LLAMA)


def assert_no_page_is_lost(driver):
    gc.collect()
    driver.engine.release_pages(0)  # It waits for whatever is being taken back.
    assert driver.pages.free == driver.pages.count


def test_an_interrupt_before_every_line(driver):
    expected = script(driver, lambda call: call())
    count = 0

    def disturbed(call):
        nonlocal count
        for line in range(1, 1000):
            try:
                with interrupts.at_line(line):
                    return call()
            except KeyboardInterrupt:
                count += 1
        raise AssertionError("It never ends.")

    assert script(driver, disturbed) == expected
    assert count > 200
    assert_no_page_is_lost(driver)


def test_60_signals_at_random_moments(driver):
    expected = script(driver, lambda call: call())
    rng = random.Random(0)
    count = 0

    def disturbed(call):
        nonlocal count
        result = None
        for delay in rng.uniform(0, 0.002), rng.uniform(0, 0.004), 600:
            try:
                with interrupts.after(delay):
                    result = call()
            except KeyboardInterrupt:
                count += result is None
            if result is not None:
                break
        return result

    while count < 60:
        assert script(driver, disturbed) == expected
    assert_no_page_is_lost(driver)


def test_a_call_that_fails_uses_up_no_seed():
    def first_tokens(fail):
        driver = Driver(LLAMA, pagedattn_num_pages=2)
        if fail:
            with pytest.raises(OutOfPagesError):
                driver.prefill(TOKENS[0, :40], temperature=2.0)
        return [driver.prefill([5], temperature=2.0)["tokens"].item() for _ in range(4)]

    assert first_tokens(fail=True) == first_tokens(fail=False)


def test_a_dropped_engine_ends_its_thread():
    before = set(threading.enumerate())
    Driver(LLAMA).prefill([5])
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "engine"]
