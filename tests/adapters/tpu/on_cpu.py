"""Checks that import tpu-inference, which changes a process for good. test_tpu.py runs them.

Its real worker and runner are put on a CPU by two substitutions: no TPU compiler options, and a
memory figure. Naming the devices gives a plain mesh.
"""

import os
import re
import sys
from unittest import mock

from tests import offline

offline.apply()
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM would choose its second model runner.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", SKIP_JAX_PRECOMPILE="1")
for name in "VLLM_PLUGINS", "VLLM_USE_V2_MODEL_RUNNER":
    os.environ.pop(name, None)

from maxtext_vllm import host  # noqa: E402

host.on_tpu = lambda: True


def kernel():
    """Our back end, with tpu-inference's references in place of its kernels, on their caches."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    from tpu_inference.kernels.ragged_paged_attention.v3 import kernel, kernel_hd64

    from maxtext_vllm.architecture import AttentionConfig, Rope
    from maxtext_vllm.backends.tpu.attention import TpuAttention, serves
    from maxtext_vllm.runtime.batching import SequenceChunk
    from tests.attention import by_definition, forward_batch

    references = kernel.ref_ragged_paged_attention, kernel_hd64.ref_ragged_paged_attention_hd64
    attend, rng, tables = TpuAttention(16, *references), np.random.default_rng(0), [[3, 1], [0, 2]]
    for dim, fancy in (64, False), (64, True), (128, False), (128, True), (80, True):
        extras = {"window": 8, "soft_cap": 2.0, "sinks": dim == 64} if fancy else {}
        config = AttentionConfig(4, 2, dim, Rope(1e4), dim**-0.5, **extras)
        sinks = rng.standard_normal(4, np.float32) if config.sinks else None
        whole = [[rng.standard_normal((24, h, dim), np.float32) for h in (4, 2, 2)] for _ in tables]
        pool = jax.tree.map(
            lambda page: jnp.zeros((4, *page.shape)), attend.page(config, jnp.dtype("float32"))
        )
        for spans in (slice(0, 23), slice(0, 5)), (slice(23, 24), slice(5, 24)):
            pairs = list(zip(whole, spans, strict=True))
            runs = [
                SequenceChunk([0] * (s.stop - s.start), s.start, t)
                for s, t in zip(spans, tables, strict=True)
            ]
            flat = [jnp.concatenate([x[i][span] for x, span in pairs]) for i in range(3)]
            mixed, pool = attend(
                config, *flat, sinks, pool, forward_batch(runs, len(flat[0]), 3, 2)
            )
            expected = np.concatenate([by_definition(config, *x, sinks)[s] for x, s in pairs])
            np.testing.assert_allclose(mixed, expected, atol=1e-5)
    with_sinks = AttentionConfig(4, 2, 128, Rope(1e4), 1, sinks=True)
    assert not serves(with_sinks, jnp.dtype("float32"), quantized=False)


def lowered(values, tensor, layouts=None, head=None, expert=1, dp_attention=False):
    """The forward program, once all of the step's are lowered. With no libtpu, that is the end.

    `head` makes a draft head's config from the model's. The program is then the head's.
    """
    import types

    import jax
    import numpy as np

    from maxtext_vllm import initialize
    from maxtext_vllm.backends.tpu.backend import TpuServingBackend
    from maxtext_vllm.families import read_config
    from maxtext_vllm.families.quantization import read_scheme
    from maxtext_vllm.runtime import aot
    from maxtext_vllm.runtime.draft_runner import draft_runner
    from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
    from maxtext_vllm.sharding import serving_mesh
    from maxtext_vllm.weights.huggingface import expected_layouts
    from tests.runners import serving_on

    chip = types.SimpleNamespace(device_kind="TPU v6 lite", platform="tpu")
    device = jax.sharding.AbstractDevice(chip.device_kind, 1, chip.platform)

    @property
    def described(mesh):
        return jax.sharding.AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device
        )

    mesh = serving_mesh(tensor=tensor, expert=expert)
    config = read_config(values)
    scheme = read_scheme(values)
    layouts = expected_layouts(config, scheme) if scheme else layouts or {}
    draft = head and head(config)
    taps = draft.vocab.draft_head.taps if draft else ()
    limits = Limits(256, 8, 64, dp_attention=dp_attention, taps=taps)
    with serving_on(TpuServingBackend()):
        runner = ModelRunner.build(config, mesh, limits, initialize(dtype="bfloat16"))
        drafter = draft and draft_runner(draft, runner, 256)
    jax.clear_caches()  # Some hold the mesh as it was described before.
    with (
        mock.patch.object(jax, "devices", lambda *_: [chip]),
        mock.patch.object(jax.sharding.Mesh, "abstract_mesh", described),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        runner.weights.update(runner.preparer.abstract(np.float32, layouts))
        traced = [aot.trace_forward(runner, 64, num_pages=16), aot.trace_head(runner, 8)]
        traced += aot.trace_samplers(runner, 8)
        if drafter:
            drafter.weights.update(drafter.preparer.abstract(np.float32))
            traced += [aot.trace_head(drafter, 8), *aot.trace_features(drafter, runner, 64)]
            traced.insert(0, aot.trace_forward(drafter, 64, num_pages=16))
        forward, *rest = (each.lower(lowering_platforms=("tpu",)).as_text() for each in traced)
    assert len(rest) > 1
    return forward


def lowering():
    from tests.published import SMALL, SMALL_MOE

    for values, tensor in (SMALL, 2), (SMALL_MOE, 1):
        forward = lowered(values, tensor)
        assert "tpu_custom_call" in forward and "RPA" in forward
        assert ("gmm_v2" in forward) == (values is SMALL_MOE)
        assert forward.count("tf.aliasing_output") + forward.count("jax.buffer_donor") == 3


def speculation():
    """On the four chips of a v6e-4."""
    from maxtext_vllm.families.draft_heads import eagle3_config, mtp_config
    from tests import published

    eagle = lowered(published.SMALL, 4, head=lambda c: eagle3_config(published.SMALL_EAGLE, c))
    mtp = lowered(published.QWEN_35B | {"num_hidden_layers": 4}, 4, head=lambda c: mtp_config(c, c))
    assert "RPA" in eagle and "RPA" in mtp and "gmm_v2" in mtp


def published_shapes():
    """One of each kind of layer."""
    import numpy as np

    from maxtext_vllm.quant.coded import Layout
    from maxtext_vllm.transformer import HEAD
    from tests import published

    for values, layers, kernels in (
        (published.QWEN_35B, 4, ["RPA", "gdn", "gmm_v2"]),
        (published.GEMMA_31B, 6, ["RPA"]),
        (published.DEEPSEEK_V3_FP8, 4, ["MLA", "gmm_v2"]),
    ):
        forward = lowered(values | {"num_hidden_layers": layers}, 2)
        names = set(re.findall(r'kernel_name = "([^"]*)"', forward))
        assert all(kernel in " ".join(names) for kernel in kernels), names
        assert "ragged_dot" not in forward
    # A kernel for a quantized head could not be partitioned.
    lowered(published.SMALL, 2, {HEAD: Layout("fp8", 128, np.dtype("float32"))})


def pod():
    """Each kind of layer, on the 64 chips of a v6e-64. It must be the process's first check."""
    import jax

    from tests import published

    jax.config.update("jax_num_cpu_devices", 64)
    for values in published.DEEPSEEK_V3_FP8, published.KIMI_K2_FP8:
        forward = lowered(values | {"num_hidden_layers": 4}, 1, expert=64, dp_attention=True)
        assert all(name in forward for name in ("MLA", "gmm_v2", "all_to_all"))


def substitute():
    import vllm  # noqa: F401  Resolves the platform.
    from tpu_inference import utils
    from tpu_inference.models.common import compiler_options

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("tpu_inference"):
            for name in {"get_step_fn_compiler_options", "get_sampling_compiler_options"} & set(
                vars(module)
            ):
                setattr(module, name, dict)
    assert compiler_options.get_step_fn_compiler_options() == {}
    utils.hbm_usage_bytes = lambda devices: [(0, 2**24)] * len(devices)


def serve(name, chips, *, orbax=False, **flags):
    import pytest
    from vllm.exceptions import VLLMValidationError

    from tests import models
    from tests.engines import core_of, engine, generate, tokens_of

    fixture, prompts = models.Fixture(name), [models.TOKENS[0, :30], models.TOKENS[1, :5]]
    keys = {"load_parameters_path": str(fixture.path), "model_name": fixture.model_name}
    additional = {
        "sharding": {"sharding_strategy": {"device_indexes": list(range(chips))}},
        "maxtext_config": keys if orbax else {},
    }
    flags |= {"async_scheduling": False, "skip_tokenizer_init": True, "tensor_parallel_size": chips}
    with engine(fixture.hf, additional_config=additional, **flags) as llm:
        worker = core_of(llm).model_executor.driver_worker.worker
        assert type(worker).__name__ == "TPUWorker" and "served" in worker.model_runner.state
        for prompt, tokens in zip(
            prompts, tokens_of(generate(llm, prompts, max_tokens=6)), strict=True
        ):
            models.assert_greedy(fixture.hf, prompt, tokens)
        for options in {"min_p": 0.1}, {"presence_penalty": 1}, {"logit_bias": {5: 1}}, {"seed": 1}:
            with pytest.raises(VLLMValidationError, match=next(iter(options))):
                generate(llm, prompts, temperature=1, **options)


def worker():
    substitute()
    serve("llama3.1", 2, orbax=True)


def fallback():
    """A model that we lack gets tpu-inference's own, and its options. Its kernels need a TPU."""
    substitute()
    import logging
    import tempfile

    import pytest
    from tpu_inference.models.common import model_loader
    from vllm import EngineArgs, SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.platforms import current_platform

    from maxtext_vllm.adapters.vllm import arguments
    from tests import models

    def configure(folder, **flags):
        flags |= {"model": str(folder), "skip_tokenizer_init": True, "max_model_len": 64}
        return EngineArgs(**flags).create_engine_config()

    def model_of(config):
        return model_loader._get_model_architecture(config.model_config.hf_config).__module__

    warnings = []
    logging.getLogger(arguments.__name__).addFilter(lambda r: warnings.append(r.getMessage()))
    params = SamplingParams(min_p=0.1)
    with tempfile.TemporaryDirectory() as root:
        gpt2 = models.random_model(models.Path(root, "gpt2"), "gpt2")
        config = configure(gpt2, enable_mfu_metrics=True)
        assert config.model_config.architectures == ["GPT2LMHeadModel"]
        assert "maxtext" not in str(config.scheduler_config.scheduler_cls)
        assert "tpu-inference's own model serves" in warnings.pop()
        current_platform.validate_request({}, params)
        with pytest.raises(ValueError, match="only these families"):
            configure(gpt2, additional_config={"maxtext_config": {"model_name": "llama2-7b"}})
        unread = models.copy_of("llama3.1", models.Path(root, "m"), hidden_act="mish")
        assert model_of(configure(unread)).startswith("tpu_inference")
        assert "hidden_act" in warnings.pop()
    assert model_of(configure(models.Fixture("llama3.1").hf)).startswith("maxtext_vllm")
    assert not warnings
    with pytest.raises(VLLMValidationError, match="min_p"):
        current_platform.validate_request({}, params)


def scheduling():
    """Siblings that get one token each, grammars out of id order, and `logprobs=0`."""
    substitute()
    import tempfile

    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    from tests import models
    from tests.engines import engine, generate, tokens_of

    with tempfile.TemporaryDirectory() as root:
        folder, prompt = models.copy_of("llama3.1", models.Path(root, "m")), models.TOKENS[0, :17]
        models.write_tokenizer(folder)
        flags = {"async_scheduling": False, "max_num_batched_tokens": 64, "block_size": 16}
        strategy = {"sharding": {"sharding_strategy": {"device_indexes": [0]}}}
        with engine(folder, additional_config=strategy, **flags) as llm:
            for hits in [0, 0], [16, 16]:
                results = generate(llm, [prompt] * 2, max_tokens=3, logprobs=0)
                assert [result.num_cached_tokens for result in results] == hits
                assert len(results[0].outputs[0].logprobs) == 3
                models.assert_greedy(folder, prompt, tokens_of(results)[1])
            steps, chosen = llm.llm_engine, {}
            for word in "w9", "w8":
                only = StructuredOutputsParams(choice=[word])
                steps.add_request(word, "w5", SamplingParams(max_tokens=1, structured_outputs=only))
            while steps.has_unfinished_requests():
                chosen |= {out.request_id: list(out.outputs[0].token_ids) for out in steps.step()}
            assert chosen == {"w9": [9], "w8": [8]}


def experts():
    substitute()
    serve("deepseek3", 2, enable_expert_parallel=True)
    serve("gpt-oss", 1)


def tunix():
    """A dummy load, then a sync from a model in MaxText's form."""
    substitute()
    import tempfile

    import pytest
    from flax import nnx
    from tunix.rl.rollout.vllm_rollout import VllmRollout

    from maxtext_vllm import TunixMaxTextAdapter
    from tests import models, rl

    with tempfile.TemporaryDirectory() as root:
        folder = models.copy_of("llama3.1", models.Path(root, "m"))
        actor = TunixMaxTextAdapter(models.Fixture("llama3.1-sft").load())
        config = rl.rollout_config(rollout_vllm_model_version=str(folder))
        config.rollout_vllm_kwargs |= {"dtype": "float32"}
        rollout = VllmRollout(
            actor, models.write_tokenizer(folder), 128, rl.mesh_of([0, 1]), config
        )
        assert rl.gap(rollout, actor) < 1e-4
        rl.perturb(actor)
        rollout.update_params(nnx.state(actor, nnx.Param))
        assert rl.gap(rollout, actor) < 1e-4
        with pytest.raises(ValueError, match="Missing"):
            rollout.update_params({})


if __name__ == "__main__":
    for check in sys.argv[1:]:
        globals()[check]()
