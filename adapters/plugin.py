"""vLLM's two entry points. It calls them while it is being imported, so this imports little."""

import functools
import logging
import re
from typing import Any

from maxtext_vllm.adapters.vllm.environment import check_worker_choice, prepare_environment
from maxtext_vllm.adapters.vllm.rl import tunix_actors
from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.utils import host
from maxtext_vllm.utils.versions import warn_if_untested

PLATFORM = "maxtext_vllm.adapters.vllm.platform.MaxTextPlatform"
TPU_PLATFORM = "maxtext_vllm.adapters.tpu.platform.MaxTextTpuPlatform"


def platform() -> str:
    """Returns the qualified name of the platform class that vLLM is to use.

    It must not raise: vLLM would take that for a no, and fall back to the TPU.
    """
    prepare_environment()
    tunix_actors.install()  # `register` is called only after Tunix has begun to make its rollout.
    return TPU_PLATFORM if host.on_tpu() else PLATFORM


def register() -> None:
    """Makes `MaxTextForCausalLM` known to vLLM, and on a TPU to tpu-inference."""
    check_worker_choice()
    prepare_environment()
    warn_if_untested("vllm-tpu", "jax", "flax")
    logging.getLogger("vllm.entrypoints.serve.utils.api_utils").addFilter(_hide_token)
    if host.on_tpu():
        warn_if_untested("tpu-inference")
        from maxtext_vllm.adapters.tpu import platform as tpu_platform

        tpu_platform.register()
    from maxtext_vllm.adapters.vllm.config import model

    model.register()
    _install_checks()


@functools.cache
def _install_checks() -> None:
    from maxtext_vllm.adapters.vllm.config import arguments, engine_flags, model, own_configs
    from maxtext_vllm.adapters.vllm.media import connector
    from maxtext_vllm.adapters.vllm.server import refusals, renderers
    from maxtext_vllm.compat.vllm import modelopt, processor_cache, renamed_configs, routed_experts
    from maxtext_vllm.compat.vllm.engine import engine_core
    from maxtext_vllm.compat.vllm.front_end import beam_search, request_state
    from maxtext_vllm.compat.vllm.processes import start_errors

    own_configs.register()
    renderers.register()
    connector.register()
    processor_cache.keep_in_front_end(model.is_ours)
    hooks.check_engine_arguments(arguments.prepare_arguments)
    hooks.check_every_request(refusals.check_request, model.end_tokens)
    hooks.leave_grammars_unchecked()
    engine_core.check_before_sleep(engine_flags.check_sleep)
    engine_core.replace_grammar_manager(_grammar_manager, model.is_ours)
    engine_core.show_requests_to_worker()
    beam_search.stop_at_every_end_token(model.end_tokens)
    request_state.install()
    when_imported("vllm.renderers.online_renderer", _enforce_tool_schemas)
    when_imported("vllm.entrypoints.pooling.factories", _tokenize_pooling_inputs)
    when_imported("vllm.entrypoints.pooling.scoring.serving", _compare_tokens_in_front_end)
    modelopt.leave_algorithms_unchecked()
    renamed_configs.keep_transformers_names()
    routed_experts.leave_check_to_worker()
    start_errors.carry_engine_errors()


def _enforce_tool_schemas(module: Any) -> None:
    from maxtext_vllm.compat.vllm.front_end import tool_calls

    tool_calls.enforce_schemas()


def _tokenize_pooling_inputs(module: Any) -> None:
    from maxtext_vllm.adapters.vllm.server.pooling_inputs import PoolingInputs
    from maxtext_vllm.compat.vllm.front_end import pooling_inputs

    pooling_inputs.tokenize_with(PoolingInputs)


def _compare_tokens_in_front_end(module: Any) -> None:
    from maxtext_vllm.compat.vllm.front_end import pooling_inputs

    pooling_inputs.compare_tokens_in_front_end(module)


def _grammar_manager(vllm_config: Any) -> Any:
    from maxtext_vllm.adapters.vllm.structured_output.manager import GrammarManager

    return GrammarManager(vllm_config)


def _hide_token(record: logging.LogRecord) -> bool:
    """Masks MaxText's `hf_access_token`, which vLLM would log among its arguments."""
    record.msg = re.sub(r"(?<='hf_access_token': ')[^']+", "***", record.getMessage())
    record.args = ()
    return True
