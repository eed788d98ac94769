"""Each key of `--speculative-config` is honoured, harmless or refused."""

import contextlib
import dataclasses
from typing import Any, get_args

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.config.speculative import MTPModelTypes
from vllm.transformers_utils.config import maybe_override_with_speculators

from maxtext_vllm.adapters.vllm.config.model import config_values
from maxtext_vllm.adapters.vllm.options import Options
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.draft_heads import eagle3_config
from maxtext_vllm.weights.hub import ModelFiles, read_json

METHODS = "ngram", "draft_model", "eagle3", "mtp"
_HONOURED = frozenset(
    """
    code_revision disable_eagle_block_drop draft_tensor_parallel_size max_model_len method model
    num_speculative_tokens num_speculative_tokens_per_batch_size prompt_lookup_max
    prompt_lookup_min revision
    """.split()
)
# vLLM's own bookkeeping, and ways to draft that cannot change a token here.
_HARMLESS = frozenset(
    """
    disable_padded_drafter_batch draft_model_config draft_parallel_config
    draft_sample_method enforce_eager target_model_config target_parallel_config
    use_local_argmax_reduction
    """.split()
)


def resolve_speculator(arguments: Any) -> None:
    """If the model is a head of the speculators library, serves its verifier and drafts with it.

    vLLM does so too, but only after our checks, and it would seek the verifier at the head's
    revision.
    """
    path = None
    with contextlib.suppress(ConfigError):  # A later check says what is wrong with the model.
        path = ModelFiles(arguments.model, arguments.revision, arguments.hf_token).find(
            "config.json"
        )
    if not (path and read_json(path).get("speculators_config")):
        return
    arguments.model, tokenizer, drafts = maybe_override_with_speculators(
        arguments.model,
        arguments.tokenizer,
        arguments.trust_remote_code,
        arguments.revision,
        arguments.speculative_config,
        arguments.hf_token,
    )
    arguments.tokenizer = arguments.tokenizer or tokenizer
    arguments.speculative_config = {"revision": arguments.revision, **drafts}
    arguments.revision = None


def complete_arguments(arguments: Any) -> None:
    """Checks the speculative method, and turns async scheduling off for n-grams.

    Their search needs the last step's tokens on the host, and leaves the device nothing to do. And
    vLLM would keep room in each step for drafts that most requests do not have.
    """
    if not (arguments.speculative_config or arguments.spec_method or arguments.spec_model):
        return
    method = arguments.spec_method or (arguments.speculative_config or {}).get("method")
    _check_method(method)
    if method != "ngram":
        return
    if arguments.async_scheduling:
        raise ConfigError(
            "--async-scheduling does not work with the method ngram in --speculative-config. Drop "
            "it, or draft with a model."
        )
    arguments.async_scheduling = False


def check(vllm_config: VllmConfig) -> None:
    if (config := vllm_config.speculative_config) is None:
        return
    _check_method(config.method)
    if vllm_config.model_config.runner_type != "generate":
        raise ConfigError("A pooling model generates nothing. Drop --speculative-config.")
    defaults = {field.name: field.default for field in dataclasses.fields(SpeculativeConfig)}
    for name, remedy in Options(_HONOURED, _HARMLESS, {}, "Drop it").unheeded(defaults):
        if getattr(config, name) != getattr(defaults[name], "default", defaults[name]):
            raise ConfigError(
                f"maxtext-vllm does not implement {name} in --speculative-config. {remedy}."
            )
    if config.max_model_len and config.method != "draft_model":
        raise ConfigError("Only a draft model has a max_model_len of its own. Drop it.")
    tensor = vllm_config.parallel_config.tensor_parallel_size
    if config.draft_tensor_parallel_size not in (None, tensor):
        raise ConfigError("A draft model has the target's mesh. Drop draft_tensor_parallel_size.")
    if config.method == "eagle3" and (files := draft_files(vllm_config)):
        # Before the target's weights are downloaded.
        eagle3_config(files.config(), read_config(config_values(vllm_config.model_config)))


def draft_files(vllm_config: VllmConfig) -> ModelFiles | None:
    """Returns the drafter's files, or None where drafts need no weights."""
    config = vllm_config.speculative_config
    if config is None or config.method == "ngram":
        return None
    model = vllm_config.model_config
    revision = config.revision or (model.revision if config.model == model.model else None)
    return ModelFiles(config.model, revision, model.hf_token, vllm_config.load_config.download_dir)


def _check_method(method: str | None) -> None:
    if method not in (None, *METHODS, *get_args(MTPModelTypes)):
        raise ConfigError(
            f"maxtext-vllm does not implement the method {method} in --speculative-config. Use "
            f"one of: {', '.join(METHODS)}."
        )
