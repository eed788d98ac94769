"""Quantized checkpoints, and vLLM's flags for quantization."""

import numpy as np
import pytest

from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.utils import host
from tests.helpers import models, quantized
from tests.helpers.engines import engine, runner_of
from tests.helpers.models import Fixture, assert_close, log_softmax, slow_unless
from tests.helpers.quantized import DATA, FORMATS, expected_logprobs
from tests.helpers.runners import in_two_chunks, runner_for
from tests.helpers.served_logits import RAW, served_logits


@pytest.mark.parametrize("name", [slow_unless(n == "int4", n) for n in FORMATS])
def test_a_quantized_checkpoint_needs_no_flag(name):
    with engine(DATA / name, **RAW) as llm:
        assert_close(log_softmax(served_logits(llm)[0]), expected_logprobs(name)[0], 0.02)


@pytest.mark.parametrize("name", [slow_unless(False, n) for n in ("nvfp4-llama4", "mixed")])
def test_modelopt_with_only_its_own_file(name, tmp_path):
    folder = quantized.as_older_modelopt(f"modelopt/{name}", tmp_path / "m")
    with engine(folder, quantization="modelopt_fp4", **RAW) as llm:
        logprobs = log_softmax(served_logits(llm)[0])
    assert_close(logprobs, expected_logprobs(f"modelopt/{name}")[0])


def update(llm, folder):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"path": str(folder)}})
    llm.finish_weight_update()


def test_quantized_weights_stay_so_through_a_reload_and_an_update(tmp_path, monkeypatch):
    def assert_serves(name):
        assert_close(log_softmax(served_logits(llm)[0]), expected_logprobs(name)[0], 0.02)
        assert runner_of(llm).weights.nbytes == runner_for(DATA / name).weights.nbytes

    floats = tmp_path / "floats"
    assert main(["convert", str(DATA / "gptq"), str(floats), "--to", "huggingface"]) == 0
    with engine(DATA / "gptq", enable_sleep_mode=True, **RAW) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        assert_serves("gptq")
        update(llm, DATA / "gptq-int8")
        with monkeypatch.context() as patch:
            patch.setattr(host, "memory", lambda: (2**40, 0))
            with pytest.raises(ValueError, match="not quantized as the old ones"):
                update(llm, floats)
        assert_serves("gptq-int8")
        update(llm, floats)
        assert_close(served_logits(llm), models.reference_logits(floats))


def test_the_flag_may_name_the_checkpoints_method_and_no_other():
    with engine(DATA / "awq", quantization="awq_marlin", tensor_parallel_size=2, **RAW) as llm:
        assert_close(log_softmax(served_logits(llm)[0]), expected_logprobs("awq")[0], 0.02)
    message = "--quantization is gptq, and the checkpoint is awq"
    with pytest.raises(ValueError, match=message), engine(DATA / "awq", quantization="gptq", **RAW):
        pass


def test_quantization_fp8_rounds_the_weights():
    folder = Fixture("qwen3").hf
    with engine(folder, quantization="fp8", **RAW) as llm:
        assert_close(served_logits(llm), in_two_chunks(runner_for(folder, quantization="fp8")))


def test_kv_cache_dtype_fp8_shrinks_the_cache():
    folder = Fixture("llama3.1").hf
    with engine(folder, kv_cache_dtype="fp8", **RAW) as llm:
        errors = served_logits(llm) - models.reference_logits(folder)
        page_bytes = runner_of(llm).kv_cache.page_bytes
    assert page_bytes * 16 == runner_for(folder).kv_cache.page_bytes * 5
    assert 1e-3 < np.std(errors) < 0.12  # Four times int8's bound: FP8 has 3 bits of mantissa.
