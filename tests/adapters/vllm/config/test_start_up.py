"""Engine flags: each does what it says, or is refused."""

import json
import os

import jax
import numpy as np
import pytest
from vllm import EngineArgs

from maxtext_vllm import decode_with_vllm, load_model
from maxtext_vllm.adapters import plugin
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.vllm.config.model import config_values
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.utils import host
from tests.helpers import models
from tests.helpers.engines import engine, generate, runner_of, tokens_of
from tests.helpers.models import TOKENS, Fixture

LLAMA = Fixture("llama3.1")


def configure(folder=LLAMA.hf, **arguments):
    return EngineArgs(
        model=str(folder), skip_tokenizer_init=True, **arguments
    ).create_engine_config()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enable_lora": True, "lora_dtype": "float16"}, "--lora-dtype"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config with nccl"),
        (
            {"pooler_config": {"use_activation": False}},
            "--pooler-config is for embeddings and scores",
        ),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"load_format": "pt"}, "--load-format pt"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"enable_mm_embeds": True}, "--enable-mm-embeds"),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
        ({"quantization": "awq"}, "--quantization is awq, and the checkpoint is not quantized"),
        ({"device_ids": [0]}, "--device-ids"),
        ({"ignore_patterns": ["*.safetensors"]}, "--ignore-patterns"),
        ({"attention_config": {"flash_attn_version": 3}}, "--attention-config"),
        ({"compilation_config": {"mode": 3}}, "--compilation-config"),
        ({"max_parallel_loading_workers": 2}, "--max-parallel-loading-workers"),
        ({"kernel_config": {"enable_jit_warmup": False}}, "--kernel-config"),
        ({"enable_mfu_metrics": True}, "--enable-mfu-metrics"),
        ({"worker_cls": "a.B"}, "--worker-cls"),
        ({"additional_config": {"maxtext": {}}}, "Did you mean 'maxtext_config'"),
        (
            {"additional_config": {"maxtext_config": {"modelname": "x"}}},
            "Did you mean 'model_name'",
        ),
        (
            {"additional_config": {"maxtext_config": {"model_name": "gemma3-4b"}}},
            "gemma3-4b.*llama",
        ),
        (
            {"max_model_len": 8, "additional_config": {"maxtext_config": {"max_target_length": 9}}},
            "--max-model-len is 8",
        ),
        ({"additional_config": {"maxtext_config": {"profiler": "xplane"}}}, "jax.profiler"),
        ({"hf_overrides": {"hidden_act": "mish"}}, "hidden_act"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_flags_that_are_not_implemented_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(**arguments)


@pytest.mark.parametrize("flags", [{}, {"max_model_len": 96, "max_num_seqs": 3}])
def test_settings_that_are_flags_too(flags):
    keys = {"max_target_length": 96, "max_num_seqs": 3, "async_scheduling": False}
    config = configure(additional_config={"maxtext_config": keys}, **flags)
    assert (config.model_config.max_model_len, config.scheduler_config.max_num_seqs) == (96, 3)
    assert config.scheduler_config.async_scheduling is False


@pytest.mark.parametrize("name", ["gpt2", "unheard_of"])
def test_another_family_is_refused_with_ours_and_the_way_out(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name}))
    with pytest.raises(ValueError, match=rf"{name}.*maxtext-vllm.*llama, mistral.*install"):
        configure(tmp_path)


LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


@pytest.mark.parametrize("saved_by_transformers_5", [False, True])
@pytest.mark.parametrize(
    ("model_type", "in_file", "overrides"),
    [
        ("llama", {"rope_theta": 7e4}, {"rope_theta": 5e6}),
        ("llama", {"rope_theta": 7e4}, {"rope_scaling": LINEAR}),
        ("llama", {"rope_theta": 7e4}, {"rope_parameters": LINEAR | {"rope_theta": 5.0}}),
        ("llama", {"rope_scaling": LINEAR}, {"rope_scaling": None}),
        ("llama", {"rope_scaling": LINEAR}, {"rope_theta": 5e6}),
        ("llama", {"rope_scaling": YARN}, {"original_max_position_embeddings": 16}),
        ("qwen3", {"sliding_window": 8}, WINDOWS),
        ("qwen3", WINDOWS, {"max_window_layers": 2}),
        ("qwen3", {}, {"num_hidden_layers": 1}),
        ("gemma3_text", {}, {"rope_theta": 5e6, "rope_local_base_freq": 500.0}),
        ("gemma3_text", {"rope_theta": 7e4}, {"rope_scaling": LINEAR}),
        ("gemma3_text", {}, {"sliding_window_pattern": 2}),
    ],
    ids=str,
)
def test_an_override_is_as_if_the_file_were_edited(
    model_type, in_file, overrides, saved_by_transformers_5, tmp_path
):
    import transformers

    def as_transformers_reads(values):
        return transformers.AutoConfig.for_model(**json.loads(json.dumps(values))).to_dict()

    base = {"model_type": model_type, "num_hidden_layers": 6, "architectures": ["LlamaForCausalLM"]}
    values = base | in_file
    saved = as_transformers_reads(values) if saved_by_transformers_5 else values
    (tmp_path / "config.json").write_text(json.dumps(saved))
    served = read_config(config_values(configure(tmp_path, hf_overrides=overrides).model_config))
    assert served == read_config(as_transformers_reads(values | overrides)) != read_config(values)


def test_an_override_that_nothing_reads_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'rms_norm_eps'"):
        configure(hf_overrides={"rms_norm_epsilon": 1.0})
    configure(hf_overrides={"architectures": ["MaxTextForCausalLM"], "eos_token_id": 5})


def test_a_top_level_original_length_is_read_as_transformers_reads_it(tmp_path):
    fields = {"rope_scaling": YARN, "original_max_position_embeddings": 16}
    folder = models.random_model(tmp_path, "llama", max_position_embeddings=256, **fields)
    model = load_model(folder)
    models.assert_close(model(TOKENS), models.reference_logits(folder))
    assert read_config(config_values(configure(folder).model_config)) == model.config


def test_a_multimodal_gemma_with_no_processor_is_served_as_text(tmp_path):
    values = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(
        json.dumps(values | {"text_config": models.config_of("gemma3")})
    )
    model_config = configure(tmp_path).model_config
    assert model_config.multimodal_config.language_model_only
    assert read_config(config_values(model_config)) == read_config(models.config_of("gemma3"))


def test_random_weights_only_when_asked_for(tmp_path, compilations):
    folder = models.copy_of("llama3.1", tmp_path / "m", rms_norm_eps=3e-5)
    (folder / "model.safetensors").unlink()
    with pytest.raises(WeightsError, match="no weights"), engine(folder, skip_tokenizer_init=True):
        pass
    arguments = {"load_format": "dummy", "dtype": "bfloat16", "kv_cache_memory_bytes": 20 * 6144}
    with engine(folder, skip_tokenizer_init=True, **arguments) as llm:
        assert "jit(run_layers)" not in compilations, "--enforce-eager still warmed up"
        assert len(tokens_of(generate(llm, [TOKENS[0, :16]], max_tokens=1))[0]) == 1
        assert "jit(run_layers)" in compilations
        assert runner_of(llm).dtype == "bfloat16"
        assert (
            sum(array.nbytes for array in jax.tree.leaves(runner_of(llm).kv_cache.pools))
            == 20 * 6144
        )


def test_config_path_and_memory_share(tmp_path):
    folder = models.copy_of("llama3.1", tmp_path / "m", rms_norm_eps=1.0)
    share = 2**26 / host.memory()[0]
    with engine(
        folder, skip_tokenizer_init=True, hf_config_path=str(LLAMA.hf), gpu_memory_utilization=share
    ) as llm:
        models.assert_greedy(LLAMA.hf, TOKENS[0], tokens_of(generate(llm, TOKENS[:1]))[0])
        assert (
            0.9 * 2**26
            < sum(array.nbytes for array in jax.tree.leaves(runner_of(llm).kv_cache.pools))
            < 2**26
        )


def test_a_second_start_compiles_nothing(tiny_llama):
    events = []

    def listen(event, **details):
        events.append(event.rpartition("/")[2])

    jax.monitoring.register_event_listener(listen)
    for _ in range(2):
        jax.clear_caches()
        events.clear()
        with engine(tiny_llama, enforce_eager=False, max_num_seqs=1, max_num_batched_tokens=1):
            pass
    jax.monitoring.unregister_event_listener(listen)
    assert events.count("cache_hits") == events.count("compile_requests_use_cache") > 10


@pytest.mark.parametrize("listed", [None, "maxtext,register_layers"])
def test_tpu_inferences_plugin_is_kept_out(listed, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"JAX_PLATFORMS": "cpu"} | ({"VLLM_PLUGINS": listed} if listed else {})
    )
    assert plugin.platform() == plugin.PLATFORM
    assert "maxtext" in os.environ["VLLM_PLUGINS"].split(",")
    assert "register_layers" not in os.environ["VLLM_PLUGINS"]
    assert all(os.environ[name] for name in ("TPU_NAME", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_ID"))


def ids(text):
    return [int(word[1:]) for word in text.split()]


def test_decode_with_vllm_loads_real_weights_from_either_place(tiny_llama):
    text = decode_with_vllm(hf_model_name=tiny_llama, prompt="w7 w8", max_target_length=12)
    assert len(ids(text)) == 9
    models.assert_greedy(tiny_llama, [1, 7, 8], ids(text))
    trained = Fixture("llama3.1-sft")
    text = decode_with_vllm(
        "llama3.1-8b",
        tiny_llama,
        None,
        trained.path,
        prompt="w7",
        use_chat_template=True,
        max_target_length=12,
    )
    models.assert_greedy(trained.hf, [1, 4, 7, 5], ids(text))
    with pytest.raises(ConfigError, match="hf_model_name"):
        decode_with_vllm("llama2-7b")


def test_the_decode_command(tiny_llama, capsys):
    keys = [
        "prompt=w7 w8",
        "max_target_length=12",
        "decode_sampling_temperature=2",
        "decode_sampling_top_k=2",
    ]
    assert main(["decode", f"hf_model_name={tiny_llama}", *keys]) == 0
    tokens = ids(capsys.readouterr().out.splitlines()[-1])
    rows = models.reference_rows(tiny_llama, [1, 7, 8], tokens)
    assert set((rows > rows[np.arange(len(tokens)), tokens][:, None]).sum(-1)) == {0, 1}
