"""Each field of vLLM's `SamplingParams` is honoured, harmless or refused. None is ignored.

These checks run in the front end, where an error is one request's HTTP 400.
"""

import itertools
import math
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from maxtext_vllm.adapters.vllm.config.pooling_models import PROMPT_LENGTH
from maxtext_vllm.adapters.vllm.kv_transfer.settings import CONNECTOR
from maxtext_vllm.adapters.vllm.options import Options, refuse
from maxtext_vllm.compat.vllm.sampling_params import verify_fields

HONOURED = frozenset(
    """
    allowed_token_ids bad_words detokenize flat_logprobs frequency_penalty ignore_eos
    include_stop_str_in_output logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n
    output_kind presence_penalty prompt_logprobs repetition_detection repetition_penalty seed
    skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    stream_interval structured_outputs temperature thinking_token_budget top_k top_p
    routed_experts_prompt_start
    extra_args
    """.split()
)
# vLLM's own bookkeeping.
HARMLESS = frozenset(
    """
    _all_stop_token_ids _bad_words_token_ids _eos_token_id _watermarking_skipped
    output_text_buffer_length skip_clone
    """.split()
)
_TRANSFER = "kv_transfer_params"
_NOT_IMPLEMENTED = "is not implemented. Leave it out"
REFUSED = {
    "prompt_logprob_start": _NOT_IMPLEMENTED,
    "prompt_logprob_token_ids": "is not implemented. Use prompt_logprobs",
    "trace_decode_token_ids": "is not implemented. Use prompt_logprobs",
    "watermarking": _NOT_IMPLEMENTED,
}
_UNHEEDED = Options(HONOURED, HARMLESS, REFUSED, _NOT_IMPLEMENTED).unheeded(
    SamplingParams.__struct_fields__
)


def check_options(params: SamplingParams | PoolingParams) -> None:
    if isinstance(params, PoolingParams):
        _check_pooling(params)
        return
    verify_fields(params)
    for name, reason in _UNHEEDED:
        if getattr(params, name):
            refuse(name, reason)
    if (params.extra_args or {}).keys() - {_TRANSFER}:
        refuse("extra_args", "(vllm_xargs) has no effect here. Leave it out")
    if not isinstance((params.extra_args or {}).get(_TRANSFER) or {}, dict):
        refuse(_TRANSFER, "must be an object. Send it as the prefill server gave it")
    if params.seed is not None and params.seed < -1 < params.seed + params.n:
        refuse("seed", "would count up to -1, which means none, for one of n. Use 0 or more")
    for name in "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties":
        if getattr(params.structured_outputs, name, None):
            refuse(name, "has no effect in a request. See --structured-outputs-config")
    if params.structured_outputs and params.ignore_eos:
        refuse("ignore_eos", "would go on with free text after a structured output. Leave it out")
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        refuse(
            "skip_reading_prefix_cache", "must be true with prompt_logprobs: a hit has no logits"
        )
    if not 1e-6 <= params.repetition_penalty <= 1e6:
        refuse("repetition_penalty", "would overflow the logits. Keep it from 1e-6 to 1e6")
    if any(math.isnan(bias) or bias > 1e30 for bias in (params.logit_bias or {}).values()):
        refuse("logit_bias", "holds a NaN or an overflowing value. Keep each from -100 to 100")
    for name in params.__struct_fields__:
        value = getattr(params, name)
        if name == "seed" and value is not None:
            value = [value, value + params.n]
        try:  # As vLLM will, to send it to the engine's process.
            msgspec.msgpack.encode(value)
        except (OverflowError, UnicodeError):
            refuse(name, "holds a number over 64 bits, or half of a surrogate pair. Correct it")


def _check_pooling(params: PoolingParams) -> None:
    """Refuses the pooling options that would be ignored. vLLM refuses those of other tasks."""
    for name in "late_chunking_params", "late_interaction_params":
        if getattr(params, name):
            refuse(name, _NOT_IMPLEMENTED)
    for key, value in (params.extra_kwargs or {}).items():
        if not (
            key == PROMPT_LENGTH and params.task == "embed" and type(value) is int and value >= 0
        ):
            refuse("extra_kwargs", _NOT_IMPLEMENTED)
    if params.task not in ("classify", "embed") and params.skip_reading_prefix_cache is False:
        refuse("skip_reading_prefix_cache", f"must be true in {params.task}: a hit has no output")


def check_request(request: Any, vllm_config: VllmConfig) -> None:
    """Checks an `EngineCoreRequest`, from any route or method, and picks its grammar library."""
    size = vllm_config.model_config.get_vocab_size()
    ids = request.prompt_token_ids
    if ids and request.prompt_is_token_ids:
        ids = list(itertools.compress(ids, request.prompt_is_token_ids))
    # vLLM goes by the tokenizer, which may have more tokens than the model, or be absent.
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < size:
            reason = f"holds token id {token}, outside the model's vocabulary of {size}"
            refuse("prompt", f"{reason}. Remove that token, or use the model's own tokenizer")
    if request.priority and vllm_config.scheduler_config.policy != "priority":
        refuse("priority", "has no effect unless the engine has --scheduling-policy priority")
    if not -(2**63) <= request.priority < 2**63:
        refuse("priority", "does not fit in 64 bits")
    if (params := request.sampling_params) is None:
        return
    transfer = vllm_config.kv_transfer_config
    has_peers = transfer and transfer.kv_connector == CONNECTOR
    if (params.extra_args or {}).get(_TRANSFER) and not has_peers:
        refuse(_TRANSFER, "has no effect without --kv-transfer-config. Leave it out")
    beside_images = any(each.modality == "prompt_embeds" for each in request.mm_features or ())
    has_embeddings = beside_images or request.prompt_embeds is not None
    if has_embeddings and params.prompt_logprobs is not None:
        refuse("prompt_logprobs", "has no tokens to score in prompt_embeds. Leave it out")
    if params.routed_experts_prompt_start and not vllm_config.aux_output_config.enabled:
        refuse(
            "routed_experts_prompt_start", "has no effect without --enable-return-routed-experts"
        )
    if structured := params.structured_outputs:
        structured._backend = _backend_for(params, vllm_config)


def _backend_for(params: SamplingParams, vllm_config: VllmConfig) -> str:
    # Not at the top: most servers never import the grammar libraries in their front end.
    from vllm.v1.structured_output import backend_outlines

    from maxtext_vllm.adapters.vllm.structured_output.planning import plan_for
    from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError

    try:
        plan = plan_for(params.structured_outputs, vllm_config.structured_outputs_config)
    except GrammarError as error:
        raise VLLMValidationError(str(error), parameter="structured_outputs") from None
    # That check would expand a schema to a regex, which has no bound on its length.
    if plan.backend == "outlines" and params.structured_outputs.json is None:
        backend_outlines.validate_structured_output_request_outlines(params)
    return plan.backend
