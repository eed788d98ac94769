"""Our worker under the TPU's platform, on a CPU. test_tpu.py runs these in a process of their own.

An engine that is spawned imports this module again, and so sees the same host.
"""

import asyncio
import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path

from tests.helpers import offline

offline.apply()
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", CUDA_VISIBLE_DEVICES="")

from maxtext_vllm.utils import host  # noqa: E402

host.on_tpu = lambda: True
host.tpu_chips = lambda: host.TpuChips(total=4, devices_each=1)

WINDOW = 200
LONG = {"max_model_len": 2048, "max_num_batched_tokens": 2048, "skip_tokenizer_init": True}
GEMMA = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": WINDOW}
PAIR = ["sliding_attention", "full_attention"]


@contextlib.contextmanager
def interpreted_engine(folder, **flags):
    import vllm  # noqa: F401  It must find its platform before tpu-inference is imported.

    from maxtext_vllm.backends.tpu.backend import TpuServingBackend
    from tests.helpers.engines import engine
    from tests.helpers.runners import serving_on
    from tests.helpers.tpu_interpreter import interpreted

    with interpreted(), serving_on(TpuServingBackend()), engine(folder, **flags) as llm:
        yield llm


def assert_transformers_logprobs(folder, result):
    import numpy as np

    from tests.helpers import models

    (output,) = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids]
    expected = models.log_softmax(models.reference_logits(folder, [tokens[:-1]])[0])
    rows = [*(result.prompt_logprobs or [None])[1:], *output.logprobs]
    gaps = [
        abs(entry.logprob - reference[token])
        for row, reference in zip(rows, expected[-len(rows) :], strict=True)
        for token, entry in row.items()
    ]
    print(f"{len(rows)} rows, largest gap {np.max(gaps):.1e}")
    assert np.max(gaps) < 2e-4


def assert_prefix_hits_are_right(llm, folder):
    """The first prompt's early pages lie behind the window of its last block of queries."""
    import numpy as np

    from tests.helpers.engines import generate

    first, other = np.random.default_rng(0).integers(3, 256, (2, 1800)).tolist()
    prompts = first, first[:512] + other[:20], first[:768] + other[:600]
    for prompt, hit in zip(prompts, (0, 512, 768), strict=True):
        (result,) = generate(llm, [prompt], max_tokens=2, logprobs=20)
        assert result.num_cached_tokens == hit
        assert_transformers_logprobs(folder, result)


def tiny_gemma3(root):
    from tests.helpers import models

    return models.random_model(root / "gemma3", "gemma3_text", layer_types=PAIR, **GEMMA)


def assert_runs_tpu_kernels(llm):
    from tests.helpers.engines import runner_of

    assert {type(each).__name__ for each in runner_of(llm).kv_cache.layout.kernels} == {
        "TpuAttention"
    }


def gemma3_after_a_prefix_hit(root):
    folder = tiny_gemma3(root)
    with interpreted_engine(folder, **LONG) as llm:
        assert_runs_tpu_kernels(llm)
        assert_prefix_hits_are_right(llm, folder)


def tiny_gemma4(root):
    from tests.helpers import models

    # With a narrow input for each layer, a norm would magnify rounding in rows that come near 0.
    sizes = {"global_head_dim": 32, "hidden_size_per_layer_input": 64}
    layers = {"layer_types": PAIR * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    return models.random_model(
        root / "gemma4", "gemma4_text", vocab_size_per_layer_input=256, **sizes, **layers, **GEMMA
    )


def gemma4_with_shared_kv(root):
    import numpy as np

    from tests.helpers.engines import generate, runner_of

    folder, prompt = tiny_gemma4(root), np.random.default_rng(0).integers(3, 256, 1800)
    with interpreted_engine(folder, **LONG) as llm:
        assert_runs_tpu_kernels(llm)
        assert list(runner_of(llm).config.cache_owners) == [0, 1, 0, 1]
        (result,) = generate(llm, [prompt], max_tokens=3, logprobs=5, prompt_logprobs=5)
    assert_transformers_logprobs(folder, result)


def configure(folder, **flags):
    from vllm import EngineArgs

    flags = {"model": str(folder), "skip_tokenizer_init": True, "max_model_len": 64} | flags
    return EngineArgs(**flags).create_engine_config()


def choice_of_worker(root):
    """Ours for every family that we have. Any other gets tpu-inference's model and options."""
    from unittest import mock

    import pytest
    import torch
    from vllm import SamplingParams
    from vllm.model_executor.models import ModelRegistry
    from vllm.platforms import current_platform

    from maxtext_vllm.adapters.vllm.config import arguments
    from tests.helpers import models

    def worker_of(config):
        return config.parallel_config.worker_cls.rpartition(".")[2]

    warnings = []
    logging.getLogger(arguments.__name__).addFilter(lambda r: warnings.append(r.getMessage()))
    llama = models.Fixture("llama3.1").hf
    reward = root / "reward"
    models.with_score_head("qwen3", reward, "Sequence", num_labels=1)
    only_ours = [models.Fixture("qwen3.5").hf, models.Fixture("gemma4-small").hf, reward]
    for folder in llama, *only_ours:
        config = configure(folder, enable_sleep_mode=True)
        assert worker_of(config) == "MaxTextWorker" and config.cache_config.block_size == 64
    assert (
        configure(models.copy_of("llama3.1", root / "f16", dtype="float16")).model_config.dtype
        == torch.bfloat16
    )
    current_platform.validate_request({}, SamplingParams(seed=1))
    assert not warnings

    gpt2 = models.random_model(root / "gpt2", "gpt2")
    unread = models.copy_of("llama3.1", root / "unread", hidden_act="mish")
    for folder, cause in (gpt2, "gpt2"), (unread, "hidden_act"):
        config = configure(folder, enable_mfu_metrics=True)
        assert worker_of(config) == "TPUWorker" and config.cache_config.enable_prefix_caching
        assert "maxtext" not in str(config.scheduler_config.scheduler_cls)
        assert "maxtext" not in repr(ModelRegistry.models[config.model_config.architecture])
        assert "tpu-inference's own model serves" in warnings[-1] and cause in warnings.pop()
        current_platform.validate_request({}, SamplingParams(min_p=0.1))
    with pytest.raises(ValueError, match="only these families"):
        configure(gpt2, additional_config={"maxtext_config": {"model_name": "llama2-7b"}})
    windowed = models.random_model(root / "phimoe", "phimoe", sliding_window=16)
    assert not configure(windowed).cache_config.enable_prefix_caching
    with pytest.raises(ValueError, match="Drop --enable-prefix-caching"):
        configure(windowed, enable_prefix_caching=True)
    assert worker_of(configure(llama)) == "MaxTextWorker"

    for name, value in ("TPU_MULTIHOST_BACKEND", "ray"), ("MODEL_IMPL_TYPE", "vllm"):
        with mock.patch.dict(os.environ, {name: value}), pytest.raises(ValueError, match=name):
            configure(llama)
    with mock.patch.dict(os.environ, MAXTEXT_VLLM_TPU_WORKER="tpu-inference"):
        config = configure(llama)
        assert worker_of(config) == "TPUWorker"
        assert config.model_config.architectures == ["MaxTextForCausalLM"]
        for folder in only_ours:
            with pytest.raises(
                ValueError, match=r"only in its own worker\. Unset MAXTEXT_VLLM_TPU"
            ):
                configure(folder)
        with pytest.raises(ValueError, match="no enable_dp_attention"):
            configure(llama, additional_config={"maxtext_config": {"enable_dp_attention": True}})


def features(root):
    """Some of what tpu-inference's runner lacks, over two devices."""
    import pytest

    from tests.helpers import models
    from tests.helpers.engines import engine, generate, tokens_of

    folder, prompt = models.Fixture("qwen3.5").hf, models.TOKENS[0, :9]
    flags = {"skip_tokenizer_init": True, "enable_sleep_mode": True, "tensor_parallel_size": 2}
    with engine(folder, **flags) as llm:
        llm.sleep()
        llm.wake_up()
        models.assert_greedy(folder, prompt, tokens_of(generate(llm, [prompt], max_tokens=4))[0])
        options = {"temperature": 1, "seed": 3, "presence_penalty": 1, "allowed_token_ids": [5, 6]}
        first, second = tokens_of(generate(llm, [prompt] * 2, max_tokens=4, **options))
        assert first == second and set(first) <= {5, 6}
    with (
        pytest.raises(ValueError, match=r"LLM\(data_parallel_size=2\)"),
        engine(folder, skip_tokenizer_init=True, data_parallel_size=2),
    ):
        pass


def rollouts(root):
    from flax import nnx
    from tunix.rl.rollout.vllm_rollout import VllmRollout

    from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter
    from tests.helpers import models, rl

    folder = models.copy_of("llama3.1", root / "llama")
    tokenizer = models.write_tokenizer(folder)
    mesh = rl.mesh_of([0, 1])
    for build in (
        lambda actor, config: VllmRollout(actor, tokenizer, 128, mesh, config),
        lambda actor, config: MaxTextRollout(
            rollout_actor=actor, tokenizer=tokenizer, mesh=mesh, rollout_config=config
        ),
    ):
        actor = TunixMaxTextAdapter(models.Fixture("llama3.1-sft").load())
        config = rl.rollout_config(rollout_vllm_model_version=str(folder))
        config.rollout_vllm_kwargs |= {"dtype": "float32"}
        rollout = build(actor, config)
        rl.perturb(actor)
        rollout.update_params(nnx.state(actor, nnx.Param))
        assert rl.gap(rollout, actor, config) < 1e-4


class ShowsChips:
    def show_chips(self, folder):
        names = "TPU_VISIBLE_CHIPS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_PORT"
        Path(folder, str(os.getpid())).write_text(" ".join(os.environ[name] for name in names))


def replicas(root):
    """Two spawned engines of two devices each."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from tests.helpers import models
    from tests.helpers.engines import SMALL

    folder, prompt = models.Fixture("llama3.1").hf, models.TOKENS[0, :9].tolist()
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2}
    extension = {"worker_extension_cls": "tests.adapters.tpu.our_worker.ShowsChips"}
    arguments = AsyncEngineArgs(str(folder), skip_tokenizer_init=True, **sizes | extension | SMALL)

    async def ask():
        llm = AsyncLLM.from_engine_args(arguments)
        try:
            for rank in 0, 1:
                params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
                request = {"prompt_token_ids": prompt}, params, str(rank)
                *_, last = [each async for each in llm.generate(*request, data_parallel_rank=rank)]
                models.assert_greedy(folder, prompt, last.outputs[0].token_ids)
            await llm.collective_rpc("show_chips", args=(str(root),))
        finally:
            llm.shutdown()

    asyncio.run(ask())
    assert {path.read_text() for path in root.iterdir()} == {"0,1 1,2,1 8476", "2,3 1,2,1 8478"}


if __name__ == "__main__":
    for name in "VLLM_PLUGINS", "VLLM_USE_V2_MODEL_RUNNER", "VLLM_WORKER_MULTIPROC_METHOD":
        os.environ.pop(name, None)
    for check in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[check](Path(scratch))
