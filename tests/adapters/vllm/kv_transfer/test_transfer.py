"""A prefill and a decode engine in this process, with a real connection between them."""

import functools
import socket
import time

import numpy as np
import pytest
import zmq
from safetensors.numpy import load_file, save_file
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

from maxtext_vllm.adapters.vllm.kv_transfer import exchange, wire
from maxtext_vllm.adapters.vllm.kv_transfer.settings import is_peer
from maxtext_vllm.backends.gpu.backend import GpuBackend
from tests.helpers import loras, models
from tests.helpers import sparse_models as sparse
from tests.helpers import vision_models as vision
from tests.helpers.engines import core_of, engine, generate
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.runners import gpu
from tests.helpers.served_logits import RAW, as_array
from tests.helpers.transfers import (
    PROMPTS,
    assert_every_page_is_free,
    hybrid_model,
    model_named,
    pair_of,
    side,
    transfer_config,
    wait_until,
)

TWO, FOUR = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 4}
INT8 = {"additional_config": {"maxtext_config": {"quantize_kvcache": True}}}
NO_CACHE = {"enable_prefix_caching": False}
DATA = {"additional_config": {"sharding": {"sharding_strategy": {"data_parallelism": 2}}}}
EXPERTS = {"enable_expert_parallel": True}
LONG_PAGES = {"block_size": 64}


CASES = {
    "dense": ("llama3.1", {}, {}),
    "dense, 1 to 4": ("llama3.1", {}, FOUR),
    "windowed, 2 to 1": ("gemma3", TWO, {}),
    "only windows": ("mistral", NO_CACHE, {}),
    "latent, 1 to 2": ("deepseek3", {}, TWO),
    "hybrid": ("hybrid", NO_CACHE, NO_CACHE),
    "hybrid, 1 to 2": ("hybrid", LONG_PAGES, LONG_PAGES | TWO),
    "experts and data": (sparse.KIMI, LONG_PAGES | FOUR | EXPERTS, LONG_PAGES | TWO | DATA),
    "compressed": (sparse.V4, {}, TWO),
    "n-grams": (sparse.QWEN, {}, {}),
}


@pytest.mark.parametrize(
    "case", [slow_unless(case == "dense", case, "1" in case) for case in CASES]
)
def test_the_decode_side_computes_one_token_of_the_prompt(case, tmp_path):
    name, *flags = CASES[case]
    folder = model_named(name, tmp_path)
    with pair_of(folder, *flags) as pair:
        turn = [*PROMPTS[0], 9, 8, 7, *PROMPTS[1][:30]]  # Both sides have its start.
        for prompt in *PROMPTS, turn, PROMPTS[1], [5, 6], [7]:
            pair.assert_right(folder, prompt, pair.offer(prompt), [5])
        wait_until(lambda: not len(pair.offers))


@pytest.mark.slow
def test_an_8_bit_cache_between_unlike_kernels():
    folder = Fixture("llama3.1").hf
    with pair_of(folder, INT8, INT8 | TWO) as pair:
        (found,) = pair.answer(PROMPTS[0], pair.offer(PROMPTS[0]))
        (expected,) = generate(pair.prefill, PROMPTS[:1], max_tokens=5, logprobs=-1)[0].outputs
        assert sum(pair.computed) == 5
    assert_close(as_array(found.logprobs), as_array(expected.logprobs))


@pytest.mark.slow
def test_with_drafts_on_recurrent_layers(tmp_path):
    folder, prompt = hybrid_model(tmp_path), [3, 4, 5, 4, 3] * 14
    ngrams = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    with pair_of(folder, *[{"speculative_config": ngrams}] * 2) as pair:
        pair.assert_right(folder, prompt, pair.offer(prompt), range(5, 21))


@pytest.mark.slow
def test_an_adapter_gets_only_its_own_pages(tmp_path):
    folder, flags = Fixture("llama3.1").hf, {"enable_lora": True, **NO_CACHE}
    made = loras.peft_adapter(folder, tmp_path)
    adapter = LoRARequest("a", 1, str(made.adapter))
    with pair_of(folder, flags, flags) as pair:
        of_the_base = pair.offer(PROMPTS[0])
        for llm in pair.prefill, pair.decode:
            llm.generate = functools.partial(llm.generate, lora_request=adapter)
        pair.assert_right(made.merged, PROMPTS[0], of_the_base, [74])
        pair.assert_right(made.merged, PROMPTS[0], pair.offer(PROMPTS[0]), [5])


@pytest.mark.slow
def test_the_gpus_pages_fit_the_cpus_kernels(tmp_path):
    folder = hybrid_model(tmp_path)
    backend = GpuBackend(gpu=gpu(), kernels="triton", gives_way=False)
    with pair_of(folder, LONG_PAGES, LONG_PAGES, backend=backend) as pair:
        pair.assert_right(folder, PROMPTS[0][:20], pair.offer(PROMPTS[0][:20]), [5])


@pytest.mark.parametrize(
    "name", [slow_unless(False, x, x == "gemma3") for x in ("gemma3", "qwen3-vl")]
)
def test_an_image_gets_only_its_own_pages(name, tiny_vision):
    folder, flags = tiny_vision(name), {"max_model_len": 256, "max_num_batched_tokens": 32}
    flags |= {"skip_tokenizer_init": False, "logprobs_mode": "raw_logprobs", **NO_CACHE}
    marker, images = vision.marker(name), [vision.picture(0)]

    def ask(llm, text, images, params):
        return vision.ask(llm, [(text, images)], extra_args={"kv_transfer_params": params})[0]

    with pair_of(folder, flags, flags) as pair:
        for text in f"look at {marker} and say", f"look at {marker}":
            for shown in images, [vision.picture(1)]:
                offer = ask(pair.prefill, text, images, {"do_remote_decode": True})
                pair.computed.clear()
                result = ask(pair.decode, text, shown, offer.kv_transfer_params)
                assert vision.gap(folder, text, result, images=shown) < vision.TOLERANCE
                assert (sum(pair.computed) == 3) == (shown is images)


@pytest.fixture(scope="module")
def shared():
    with pair_of(Fixture("llama3.1").hf, decode=NO_CACHE, timeout_seconds=3) as pair:
        yield pair


def damaged(self, message, answer=wire.Offers._answer):
    frames = answer(self, message)
    if len(frames) > 2:
        frames[-1][-1] ^= 1
    return frames


def swapped(self, message, answer=wire.Offers._answer):
    frames = answer(self, message)
    return [frames[0], *frames[:0:-1]]


def late(self, message, answer=wire.Offers._answer):
    frames = answer(self, message)
    time.sleep(4 * (len(frames) > 1))
    return frames


@pytest.mark.parametrize("fault", [damaged, swapped, pytest.param(late, marks=pytest.mark.slow)])
def test_a_faulty_transfer_is_computed_again(shared, fault, monkeypatch, log):
    monkeypatch.setattr(wire.Offers, "_answer", fault)
    shared.assert_right(Fixture("llama3.1").hf, PROMPTS[0], shared.offer(PROMPTS[0]), [74])
    assert "is computed again" in log.text
    wait_until(lambda: not len(shared.offers))


def test_a_wrong_ticket_or_anothers_prompt_gets_no_page(shared):
    folder, params = Fixture("llama3.1").hf, shared.offer(PROMPTS[0])
    shared.assert_right(folder, PROMPTS[0], params | {"ticket": "é"}, [74])
    shared.assert_right(folder, [*PROMPTS[0][:-2], 1, 2], params, [74])
    wait_until(lambda: not len(shared.offers))  # It expires.


def test_stray_messages_do_not_stop_the_prefill_side(shared):
    params = shared.offer(PROMPTS[0])
    with zmq.Context.instance().socket(zmq.REQ) as stray:
        stray.connect(f"tcp://127.0.0.1:{params['remote_port']}")
        for frames in [b""], [b"\xc1", b"x"], [b"\x82\xa6ticket\xa1\xff\xa6prompt\xa0"]:
            stray.send_multipart(frames)
            assert stray.poll(10_000) and len(stray.recv_multipart()) == 1
    shared.assert_right(Fixture("llama3.1").hf, PROMPTS[0], params, [5])


def test_samples_share_an_offer(shared):
    params = shared.offer(PROMPTS[0], n=3, temperature=1)
    assert len(shared.offers) == 1
    shared.assert_right(Fixture("llama3.1").hf, PROMPTS[0], params, [15], n=3, temperature=1)


@pytest.mark.parametrize("steps", range(4))
def test_an_abort_in_mid_transfer_frees_both_sides(shared, steps, monkeypatch):
    monkeypatch.setitem(exchange._PIECE_BYTES, True, 1)
    extra = {"kv_transfer_params": shared.offer(PROMPTS[2])}
    decode = shared.decode.llm_engine
    decode.add_request("gone", {"prompt_token_ids": PROMPTS[2]}, SamplingParams(extra_args=extra))
    for _ in range(steps):
        time.sleep(0.01)
        decode.step()
    decode.abort_request(["gone"])
    assert_every_page_is_free(shared.decode)
    wait_until(lambda: not shared.offers.ticket(extra["kv_transfer_params"]["prompt"]))


def test_a_range_of_ports_names_every_replica():
    config = KVTransferConfig(**transfer_config("kv_consumer", 1, peers=["10.0.0.0/24:70-72"]))
    assert [port for port in range(80) if is_peer(config, "10.0.0.9", port)] == [70, 71, 72]


def test_only_a_named_peer_is_dialled(shared):
    params = shared.offer(PROMPTS[0])
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        port = other.getsockname()[1]
        for change in {"remote_port": port}, {"remote_host": "localhost"}, {"remote_host": None}:
            assert "not among the peers" in shared.refusal(params | change)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert "kv_transfer_params is wrong" in shared.refusal(params | {"remote_port": "80"})
    assert "not for a kv_consumer" in shared.refusal({"do_remote_decode": True})
    shared.assert_right(Fixture("llama3.1").hf, PROMPTS[0], params, [5])
    with pytest.raises(Exception, match="peers would keep the old"):
        shared.decode.collective_rpc("reload_weights")


@pytest.mark.parametrize(
    "named",
    [
        "the weights",
        *(slow_unless(False, x) for x in ("block-size", "quantize_kvcache", "rms_norm_eps")),
    ],
)
def test_sides_that_differ_are_refused_by_name(named, tmp_path):
    folder = models.random_model(tmp_path / "one", "llama")
    fields = {"rms_norm_eps": 1e-3} if named == "rms_norm_eps" else {}
    other = sparse.with_fields(folder, tmp_path / "other", **fields)
    if named == "the weights":
        tensors = load_file(other / "model.safetensors")
        tensors["model.layers.0.mlp.up_proj.weight"][7, 9] += np.float32(1e-3)
        save_file(tensors, other / "model.safetensors")
    flags = {"block-size": LONG_PAGES, "quantize_kvcache": INT8}.get(named)
    with pair_of(folder, decode=flags, other=other) as pair:
        params = pair.offer(PROMPTS[0])
        assert named in pair.refusal(params).partition("server differs in")[2]
        pair.answer(
            PROMPTS[0], params | {"server": core_of(pair.decode).scheduler.connector._server}
        )
        assert sum(pair.computed) == 74


@pytest.mark.parametrize(
    ("role", "extra", "named"),
    [
        ("kv_producer", {"host": "0.0.0.0"}, "could not reach"),
        ("kv_producer", {"peers": []}, "with peers"),
        ("kv_consumer", {"peers": ["prefill.local"]}, "not an IPv4"),
        ("kv_consumer", {"peer": []}, "unknown field `peer`"),
        ("kv_consumer", {"timeout_seconds": 0}, "timeout_seconds"),
    ],
)
def test_wrong_settings_are_refused(role, extra, named):
    with pytest.raises(Exception, match=named), side(Fixture("llama3.1").hf, role, 1, {}, **extra):
        pass


def test_an_engine_with_no_connector_refuses_the_parameters():
    with engine(Fixture("llama3.1").hf, **RAW) as llm, pytest.raises(Exception, match="no effect"):
        generate(llm, [[1]], extra_args={"kv_transfer_params": {"do_remote_decode": True}})
