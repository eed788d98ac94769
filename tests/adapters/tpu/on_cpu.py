"""Checks that import tpu-inference, which changes a process for good. test_tpu.py runs them.

Its real worker and runner are put on a CPU by two substitutions: no TPU compiler options, and a
memory figure. Naming the devices gives a plain mesh.
"""

import dataclasses
import os
import re
import sys
from pathlib import Path
from unittest import mock

from tests.helpers import offline

offline.apply()
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM would choose its second model runner.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", SKIP_JAX_PRECOMPILE="1")
os.environ["MAXTEXT_VLLM_TPU_WORKER"] = "tpu-inference"
for name in "VLLM_PLUGINS", "VLLM_USE_V2_MODEL_RUNNER":
    os.environ.pop(name, None)

from maxtext_vllm.utils import host  # noqa: E402

host.on_tpu = lambda: True


def lowered(
    values,
    tensor,
    layouts=None,
    head=None,
    expert=1,
    dp_attention=False,
    kind="TPU v6 lite",
    **keys,
):
    """The forward program, once all of the step's are lowered. With no libtpu, that is the end.

    `head` makes a draft head's config from the model's. The program is then the head's.
    """
    import jax
    import numpy as np

    from maxtext_vllm import initialize
    from maxtext_vllm.backends.select import serving_backend
    from maxtext_vllm.families import read_config
    from maxtext_vllm.families.common.quantization import read_scheme
    from maxtext_vllm.families.towers import read_tower, tower_family
    from maxtext_vllm.runtime.compilation import aot
    from maxtext_vllm.runtime.drafts.draft_runner import draft_runner
    from maxtext_vllm.runtime.media.embeddings import MediaLimits
    from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
    from maxtext_vllm.sharding import serving_mesh
    from maxtext_vllm.weights.huggingface.checkpoint import expected_layouts
    from tests.helpers.runners import serving_on

    chip = mock.Mock(device_kind=kind, platform="tpu")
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
    limits = Limits(256, 8, 64, dp_attention=dp_attention, taps=taps, max_drafts=3 if draft else 0)
    if tower_family(values):
        tower = read_tower(values, config)
        limits = dataclasses.replace(limits, media=MediaLimits(tower.media, tower, 256, 64))
    settings = initialize(**{"dtype": "bfloat16"} | keys)
    backend = serving_backend(mock.Mock(**{"devices.flat": [chip]}), np.dtype("float32"))
    with serving_on(backend):
        runner = ModelRunner.build(config, mesh, limits, settings)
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
        if tower := runner.tower:
            tower.weights.update(tower.preparer.abstract(np.float32))
            traced[0] = aot.trace_forward(runner, 64, num_pages=16, media=True)
            in_tower = tower.trace(runner.encoder_cache, tower.buckets.largest)
            assert all(each.lower(lowering_platforms=("tpu",)) for each in in_tower)
        if drafter:
            drafter.weights.update(drafter.preparer.abstract(np.float32))
            traced += [aot.trace_head(drafter, 8), *aot.trace_features(drafter, runner, 64)]
            traced += aot.trace_acceptance(drafter, 64)
            traced.insert(0, aot.trace_forward(drafter, 64, num_pages=16))
        programs = [each.lower(lowering_platforms=("tpu",)) for each in traced]
    assert len(programs) > 2
    if kind != "TPU v4" and not drafter:
        step, _, *samplers = (dict(each._lowering._compiler_options_kvs) for each in programs)
        threshold = step["xla_tpu_sparse_core_all_reduce_offload_min_size_in_bytes"]
        assert int(threshold) == {"TPU v6 lite": 128, "TPU7x": 64}[kind] << 20
        assert all(
            "xla_tpu_enable_sparse_core_collective_offload_all_gather" in s for s in samplers
        )
    return programs[0].as_text()


def lowering():
    from tests.helpers.published import SMALL, SMALL_MOE

    for values, tensor in (SMALL, 2), (SMALL_MOE, 1):
        forward = lowered(values, tensor)
        assert "tpu_custom_call" in forward and "RPA" in forward
        assert ("gmm_v2" in forward) == (values is SMALL_MOE)
        assert forward.count("tf.aliasing_output") + forward.count("jax.buffer_donor") == 3


def chips_and_formats():
    import base64

    from tests.helpers.published import SMALL, SMALL_MOE

    assert "tpu_custom_call" not in lowered(SMALL_MOE, 1, kind="TPU v4")
    assert "RPA" in lowered(
        SMALL | {"model_type": "mistral", "sliding_window": 32}, 2, kind="TPU7x"
    )
    in_float32 = lowered(SMALL, 1, dtype="float32")
    kernels = re.findall(r"body\\22: ?\\22([^\\]+)", in_float32)
    assert kernels and all(b"contract_precision<fp32>" in base64.b64decode(k) for k in kernels)
    in_int8 = lowered(SMALL_MOE, 1, quantization="int8")
    assert "gmm_v2" in in_int8 and "ragged_dot" not in in_int8
    four_bits = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}
    assert "ragged_dot" not in lowered(SMALL_MOE | four_bits, 1)


def vision_models():
    """On the eight chips of a v6e-8, with images in the step."""
    import jax

    from tests.helpers.published import GEMMA_31B_VISION, QWEN_VL_30B

    jax.config.update("jax_num_cpu_devices", 8)
    for values in QWEN_VL_30B, GEMMA_31B_VISION:
        assert "RPA" in lowered(values, 8)


def speculation():
    """On the four chips of a v6e-4."""
    from maxtext_vllm.families.draft_heads import eagle3_config, mtp_config
    from tests.helpers import published

    eagle = lowered(published.SMALL, 4, head=lambda c: eagle3_config(published.SMALL_EAGLE, c))
    mtp = lowered(published.QWEN_35B | {"num_hidden_layers": 4}, 4, head=lambda c: mtp_config(c, c))
    assert "RPA" in eagle and "RPA" in mtp and "gmm_v2" in mtp


def published_shapes():
    """One of each kind of layer."""
    import numpy as np

    from maxtext_vllm.model.transformer import HEAD
    from maxtext_vllm.quant.coded import Layout
    from tests.helpers import published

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


def sparse_models():
    from tests.helpers import published

    streams = ["_mixes_collapse_kernel", "sinkhorn", "_post_kernel"]
    for values, kernels in (
        (published.GLM_53_FLASH, [*streams, "_chunk_kda_fwd"]),
        (published.DEEPSEEK_V4_284B, streams),
        (published.DEEPSEEK_V32_FP8, []),
        (published.GLM_52, []),
        (published.QWEN_38_FLASH, ["gdn"]),
    ):
        forward = lowered(values | {"num_hidden_layers": 4}, 1, expert=4, dp_attention=True)
        names = set(re.findall(r'kernel_name = "([^"]*)"', forward))
        assert all(kernel in " ".join(names) for kernel in [*kernels, "gmm_v2"]), names
        assert "ragged_dot" not in forward


def pod():
    """Each kind of layer, on the 64 chips of a v6e-64. It must be the process's first check."""
    import jax

    from tests.helpers import published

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

    from tests.helpers import models
    from tests.helpers.engines import core_of, engine, generate, tokens_of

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


def windows():
    """Its runner keeps every page of a windowed layer, so a prefix hit reads ours too."""
    substitute()
    import tempfile

    from maxtext_vllm.backends import self_check
    from tests.adapters.tpu import our_worker

    flags = {"async_scheduling": False, "block_size": 256, **our_worker.LONG}
    flags["additional_config"] = {"sharding": {"sharding_strategy": {"device_indexes": [0]}}}
    with tempfile.TemporaryDirectory() as root:
        folder = our_worker.tiny_gemma3(our_worker.Path(root))
        with our_worker.interpreted_engine(folder, **flags) as llm:
            assert self_check.paged_attention.cache_info().currsize == 2
            our_worker.assert_prefix_hits_are_right(llm, folder)


def scheduling():
    """Siblings that get one token each, grammars out of id order, and `logprobs=0`."""
    substitute()
    import tempfile

    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    from tests.helpers import models
    from tests.helpers.engines import engine, generate, tokens_of

    with tempfile.TemporaryDirectory() as root:
        folder, prompt = models.copy_of("llama3.1", Path(root, "m")), models.TOKENS[0, :17]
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
    from maxtext_vllm.adapters.tpu import model
    from maxtext_vllm.backends.base import Backend
    from tests.helpers.runners import serving_on

    with (
        serving_on(Backend("tpu")),
        mock.patch.object(model, "FusedCacheAttention", wraps=model.FusedCacheAttention) as made,
        mock.patch.object(model.logger, "warning") as warning,
    ):
        serve("deepseek3", 2, enable_expert_parallel=True)
    assert made.call_args.kwargs["key_tile"] == 512
    assert "latent attention" in warning.call_args.args[0]
    serve("gpt-oss", 1)


def tunix():
    """A dummy load, then a sync from a model in MaxText's form. LoRA needs float32."""
    substitute()
    import tempfile

    import pytest
    from flax import nnx
    from tunix.rl.rollout.vllm_rollout import VllmRollout

    from maxtext_vllm import TunixMaxTextAdapter
    from tests.helpers import models, rl

    with tempfile.TemporaryDirectory() as root:
        folder = models.copy_of("llama3.1", Path(root, "m"))
        actor = TunixMaxTextAdapter(models.Fixture("llama3.1-sft").load())
        config = rl.rollout_config(rollout_vllm_model_version=str(folder))
        config.rollout_vllm_kwargs |= {"dtype": "float32"}
        rollout = VllmRollout(
            actor, models.write_tokenizer(folder), 128, rl.mesh_of([0, 1]), config
        )
        assert rl.gap(rollout, actor, config) < 1e-4
        rl.perturb(actor)
        rollout.update_params(nnx.state(actor, nnx.Param))
        assert rl.gap(rollout, actor, config) < 1e-4
        with pytest.raises(ValueError, match="Missing"):
            rollout.update_params({})
        config.rollout_vllm_kwargs |= {"dtype": "bfloat16"}
        tokenizer = rl.tokenizer_of(folder)
        with pytest.raises(ValueError, match=r"rounds small updates away\. Unset MAXTEXT_VLLM"):
            VllmRollout(rl.with_lora(actor), tokenizer, 128, rl.mesh_of([0, 1]), config)


if __name__ == "__main__":
    for check in sys.argv[1:]:
        globals()[check]()
