"""Runs one prompt through vLLM, with the keywords of MaxText's `decode_with_vllm`."""

import contextlib
import inspect
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from maxtext_vllm.adapters.vllm.config import gpus
from maxtext_vllm.adapters.vllm.environment import prepare_environment
from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import LORA_SETTINGS, STORAGE_SETTINGS
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.profiling import profiler
from maxtext_vllm.prompts import generation_budget, sampling_options, templated
from maxtext_vllm.weights.hub import ModelFiles

if TYPE_CHECKING:
    from vllm import LLM

_ICI_AXES = ("autoregressive", "data", "expert", "tensor")


def decode_with_vllm(
    model_name: str | Config | None = None,
    hf_model_name: str | os.PathLike[str] | None = None,
    hf_config_path: str | os.PathLike[str] | None = None,
    load_parameters_path: str | os.PathLike[str] | None = None,
    ici_data_parallelism: int = 1,
    ici_tensor_parallelism: int = 1,
    ici_expert_parallelism: int = 1,
    max_prefill_length: int | None = None,
    max_target_length: int | None = None,
    gpu_memory_utilization: float | None = None,
    enable_expert_parallel: bool = False,
    prompt: str = "I love to",
    decode_sampling_temperature: float | None = None,
    decode_sampling_nucleus_p: float = -1,
    decode_sampling_top_k: int = 0,
    *,
    use_chat_template: bool = False,
    load_format: str = "auto",
    config: Config | None = None,
) -> str:
    """Returns the text of a prompt's completion. docs/settings.md explains each argument.

    The weights are the MaxText checkpoint at `load_parameters_path`, or else those of
    `hf_model_name`. They are random only with `load_format="dummy"`.

    Given one `Config` in place of the rest, as MaxText's now is, it also prints the text.
    """
    given = dict(locals())
    config = given.pop("model_name" if isinstance(model_name, Config) else "config")
    if config is None:
        return decode(make_config(given))
    parameters = inspect.signature(decode_with_vllm).parameters
    if extra := [name for name, value in given.items() if value != parameters[name].default]:
        raise ConfigError(f"A config holds every setting. Give {extra[0]} to initialize instead.")
    text = decode(config)
    print(f"Prompt: {config.prompt}, Generated text: {text}")
    return text


def decode(config: Config) -> str:
    from maxtext_vllm.weights.tokenizer import load_tokenizer

    config.require_text_only("decode")
    tokenizer = load_tokenizer(config)
    ids = templated(config, tokenizer)
    budget = generation_budget(config, len(ids))
    options = sampling_options(config)
    options |= {"seed": config.seed, "stop": config.stop_strings}
    profile = profiler(config)
    prepare_environment()
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=budget, include_stop_str_in_output=True, **options)
    with running_engine(engine_arguments(config, len(ids) + budget)) as llm, profile:
        completion = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)[0].outputs[0]
    if completion.finish_reason == "error":
        raise FloatingPointError(
            "The model's logits are not finite. Check the weights and the dtype."
        )
    return str(completion.text)


def engine_arguments(config: Config, max_length: int) -> dict[str, Any]:
    from maxtext_vllm.sharding import configured_mesh, parallelism_of

    asked = math.prod(getattr(config, f"ici_{axis}_parallelism") for axis in _ICI_AXES)
    gpu_count = asked if asked > 0 else 2  # A size of -1 may stand for several.
    gpus.start_jax(config.hbm_utilization_vllm, gpu_count)
    sizes = parallelism_of(configured_mesh(config))
    whole_experts = sizes["tensor"] == 1 < sizes["expert"]  # As vLLM's own flags can say it.
    if whole_experts:
        sizes |= {"tensor": sizes["expert"], "expert": 1}
    strategy = {"data_parallelism": sizes["data"], "expert_parallelism": sizes["expert"]}
    names = {"enable_dp_attention", "load_parameters_path", "model_name", *STORAGE_SETTINGS}
    keys = config.model_dump(include=names) | config.architecture
    keys |= config.model_dump(include=set(LORA_SETTINGS), exclude_defaults=True)
    additional = config.vllm_additional(keys)
    strategy |= (additional.get("sharding") or {}).get("sharding_strategy") or {}
    paths = {
        "model": config.source,
        "tokenizer": config.tokenizer_path,
        "hf_config_path": config.hf_config_path,
    }
    arguments = {
        **{name: path and ModelFiles(path).for_transformers() for name, path in paths.items()},
        "hf_token": config.token,
        "dtype": config.dtype,
        "load_format": config.load_format,
        "max_model_len": max_length,
        "max_num_seqs": None if "max_num_seqs" in additional["maxtext_config"] else 1,
        "gpu_memory_utilization": config.hbm_utilization_vllm,
        "tensor_parallel_size": sizes["tensor"],
        "enable_expert_parallel": whole_experts,
        "enforce_eager": True,  # One prompt needs few of the shapes that warm-up would compile.
        "language_model_only": True,
        "hf_overrides": config.vllm_hf_overrides,
        "additional_config": additional | {"sharding": {"sharding_strategy": strategy}},
        **config.vllm_arguments(),
    }
    return {name: value for name, value in arguments.items() if value is not None}


@contextlib.contextmanager
def running_engine(arguments: dict[str, Any]) -> Iterator["LLM"]:
    """Starts an engine, yields it, and shuts it down.

    It runs in this process, so that the caller needs no `__main__` guard and gets real errors.
    """
    llm = start_engine(arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def start_engine(arguments: dict[str, Any]) -> "LLM":
    prepare_environment()
    from vllm import LLM

    name = "VLLM_ENABLE_V1_MULTIPROCESSING"
    before = os.environ.get(name)
    os.environ[name] = "0"
    try:
        return LLM(**arguments)
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
