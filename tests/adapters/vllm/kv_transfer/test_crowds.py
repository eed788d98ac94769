"""Transfers and offloads with many requests in a step, and little room for their pages."""

import socket

import numpy as np
import pytest
from vllm import SamplingParams

from tests.helpers import models
from tests.helpers.engines import generate
from tests.helpers.hosts import free_port
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.served_logits import as_array
from tests.helpers.transfers import Pair, model_named, pair_of, side, wait_until

WIDE = {"max_model_len": 128, "max_num_batched_tokens": 256, "max_num_seqs": 16}
FOR_DECODE = {"kv_transfer_params": {"do_remote_decode": True}}


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, 256, count).tolist()


def add(llm, name, prompt, extra_args, **options):
    params = SamplingParams(**{"temperature": 0, "extra_args": extra_args} | options)
    llm.llm_engine.add_request(str(name), {"prompt_token_ids": prompt}, params)


def results_of(llm, until=lambda results: False):
    """Steps the engine until it is idle. That fails if it hangs."""
    results, engine = {}, llm.llm_engine

    def step():
        results.update({each.request_id: each for each in engine.step() if each.finished})
        return until(results) or not engine.has_unfinished_requests()

    wait_until(step, seconds=120)
    return results


def assert_all_right(folder, pair, prompts, offers):
    for index, (prompt, offer) in enumerate(zip(prompts, offers, strict=True)):
        add(pair.decode, index, prompt, {"kv_transfer_params": offer}, max_tokens=3, logprobs=-1)
    results = results_of(pair.decode)
    for index, prompt in enumerate(prompts):
        (output,) = results[str(index)].outputs
        expected = models.reference_rows(folder, prompt, output.token_ids)
        assert_close(as_array(output.logprobs), expected)


@pytest.mark.parametrize(
    "name", [slow_unless(name == "llama3.1", name) for name in ("llama3.1", "gemma3", "hybrid")]
)
def test_pages_that_another_request_computes_or_copies_in_the_same_step(name, tmp_path):
    """All but the last token of a prompt can be such a hit."""
    folder = model_named(name, tmp_path)
    with pair_of(folder, WIDE, WIDE | {"enable_prefix_caching": False}) as pair:
        shared = tokens(0, 64)
        prompts = [shared + tokens(1, 20), [*shared, 9], [*shared[:32], 8], shared[:20]]
        results = generate(pair.prefill, prompts, max_tokens=1, extra_args=FOR_DECODE)
        offers = [result.kv_transfer_params for result in results]
        for length in 65, 70:
            prompts.append(tokens(length, length))
            offers.append(pair.offer(prompts[-1], n=2, temperature=1))
        # The first of two is gone before the second starts, from a copy of its pages.
        for steps in 1, 2, 3:
            prompts.append(tokens(steps + 2, 70))
            for id_ in "gone", "kept":
                add(pair.prefill, id_, prompts[-1], FOR_DECODE, max_tokens=1)
            early = [each for _ in range(steps) for each in pair.prefill.llm_engine.step()]
            pair.prefill.llm_engine.abort_request(["gone"])
            results = {each.request_id: each for each in early} | results_of(pair.prefill)
            offers.append(results["kept"].kv_transfer_params)
        assert_all_right(folder, pair, prompts, offers)
        assert sum(pair.computed) == 3 * len(prompts)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pages"), [("gemma3", 70), ("mistral", 10)])
def test_a_lost_transfer_gets_room_though_loaded_requests_wait_behind_it(name, pages, tmp_path):
    folder, prompts = model_named(name, tmp_path), [tokens(seed, 120) for seed in range(8)]
    flags = WIDE | {"max_num_batched_tokens": 128}
    with pair_of(folder, flags, flags | {"num_gpu_blocks_override": pages}) as pair:
        offers = list(map(pair.offer, prompts))
        for index in 0, 4:
            offers[index]["ticket"] = f"lost{index}"
        assert_all_right(folder, pair, prompts, offers)
        assert sum(pair.computed) < 4 * 120


@pytest.mark.slow
def test_a_silent_peer_or_a_long_prompt_harms_no_other_request():
    folder, port = Fixture("llama3.1").hf, free_port()
    flags = WIDE | {"num_gpu_blocks_override": 200}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        other = silent.getsockname()[1]
        peers = ["127.0.0.1", f"127.0.0.1:{other}"]
        with (
            side(folder, "kv_producer", port, flags, timeout_seconds=600) as prefill,
            side(folder, "kv_consumer", port, flags, peers=peers, timeout_seconds=600) as decode,
        ):
            pair = Pair(prefill, decode, [])
            pair.offers._room = 6
            for seed in range(12):
                offer = pair.offer(tokens(seed, 40)) | {"remote_port": other}
                add(decode, seed, tokens(seed, 40), {"kv_transfer_params": offer}, max_tokens=1)
            pair.offers._by_prompt.clear()
            offer = pair.offer(tokens(20, 40), n=3, temperature=1)
            assert not pair.offer(tokens(21, 120))["ticket"]
            samples = {"n": 3, "temperature": 1, "max_tokens": 1}
            add(decode, "healthy", tokens(20, 40), {"kv_transfer_params": offer}, **samples)
            assert results_of(decode, until=bool)["healthy"].num_cached_tokens >= 32
            wait_until(lambda: not len(pair.offers))  # Each sample's claim is given up.
