"""Each field of a request's body is honoured, harmless or refused. One in no list is refused.

vLLM itself accepts any field, and passes over those that it does not know.
"""

import os
from collections.abc import Mapping, Set
from typing import Any

from maxtext_vllm.adapters.vllm.options import Options
from maxtext_vllm.errors import suggest


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SAMPLING = _names("""
    frequency_penalty ignore_eos include_stop_str_in_output logit_bias min_p presence_penalty
    repetition_penalty seed skip_special_tokens stop stop_token_ids structured_outputs temperature
    top_k top_p
""")
_REQUEST = _names("cache_salt model priority request_id session_id")
_COMPLETING = _names("""
    allowed_token_ids bad_words echo length_penalty logprob_token_ids logprobs max_tokens min_tokens
    n repetition_detection response_format return_token_ids return_tokens_as_token_ids
    spaces_between_special_tokens thinking_token_budget truncate_prompt_tokens truncation_side
    use_beam_search add_special_tokens
""")
_STREAMING = _names(
    "prompt_logprobs routed_experts_prompt_start stream stream_interval stream_options"
)
_TEMPLATE = _names(
    "add_generation_prompt chat_template chat_template_kwargs continue_final_message messages"
)
_MEDIA = _names("media_io_kwargs mm_processor_kwargs")
_BATCH = _SAMPLING | _REQUEST | _COMPLETING | _TEMPLATE | _MEDIA
_BATCH |= _names("""
    documents include_reasoning max_completion_tokens reasoning_effort tool_choice top_logprobs
""")
_CHAT = (
    _BATCH | _STREAMING | _names("kv_transfer_params parallel_tool_calls return_prompt_text tools")
)
_COMPLETION = (
    _SAMPLING
    | _REQUEST
    | _COMPLETING
    | _STREAMING
    | _names("kv_transfer_params prompt prompt_embeds suffix")
)
_RESPONSE = _SAMPLING | _REQUEST | _MEDIA
_RESPONSE |= _names("""
    background chat_template_kwargs enable_response_messages include include_reasoning input
    instructions max_output_tokens parallel_tool_calls previous_input_messages previous_response_id
    kv_transfer_params reasoning stream text tool_choice tools top_logprobs truncation
""")
_COUNT = _names(
    "chat_template_kwargs messages model output_config system thinking tool_choice tools"
)
_MESSAGE = _COUNT | _names("cache_salt max_tokens stop_sequences stream temperature top_k top_p")
_POOLED = _REQUEST - {"session_id"} | _names(
    "truncate_prompt_tokens truncation_side use_activation"
)
_CLASSIFY = _POOLED | _TEMPLATE | _names("add_special_tokens input")
_PAIRS = _POOLED | _names(
    "chat_template_kwargs documents instruction max_tokens_per_doc max_tokens_per_query"
)
_SCORE = _PAIRS | _names("data_1 data_2 items queries text_1 text_2")
_EMBED = _CLASSIFY | _names("dimensions embed_dtype encoding_format endianness")

# The routes that only a pooling model has.
POOLING = {
    "/classify": _CLASSIFY,
    "/pooling": _EMBED | {"task"},
    "/v1/embeddings": _EMBED,
    "/v2/embed": _names(
        "embedding_types input_type max_tokens model output_dimension priority texts truncate"
    ),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _PAIRS | _names("query top_n")),
}
HONOURED: dict[str, frozenset[str]] = {
    "/detokenize": _names("model tokens"),
    "/generative_scoring": _REQUEST - {"session_id"}
    | _names("add_special_tokens apply_softmax item_first items label_token_ids query"),
    "/inference/v1/generate": _REQUEST - {"session_id"}
    | _names("""
        output_mode reasoning_ended reasoning_parser_kwargs return_token_ids sampling_params stream
        stream_options token_ids token_offsets
    """),
    "/tokenize": _TEMPLATE
    | _MEDIA
    | _names("add_special_tokens model prompt return_token_strs tools"),
    "/v1/chat/completions": _CHAT,
    "/v1/chat/completions/batch": _BATCH,
    "/v1/completions": _COMPLETION,
    "/v1/decisions": _names("cache_salt input model questions"),
    "/v1/messages": _MESSAGE,
    "/v1/messages/count_tokens": _COUNT,
    "/v1/responses": _RESPONSE,
    "/v1/systemone": _REQUEST - {"session_id"}
    | _names("chat_template_kwargs instructions questions state"),
}
for _route in "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses":
    HONOURED[f"{_route}/render"] = HONOURED[_route] | {"return_token_offsets"}
# The keys of a field that holds options of its own.
HONOURED_WITHIN = {
    "repetition_detection": _names("max_pattern_size min_count min_pattern_size"),
    "response_format": _names("format json_schema structures triggers type"),
    "structured_outputs": _names("choice grammar json json_object regex structural_tag"),
}

# A hosted service's accounts, storage and caching, and what only /render would leave out.
HARMLESS = _names("""
    access_programs betas billing_policy cache_control context_management diagnostics
    inference_geo metadata prompt_cache_key
    prompt_cache_options prompt_cache_retention return_mm_kwargs safety_identifier
    server_timeout_minutes service_tier speed storage_routing store user user_profile_id
    workspace_id prediction
""")

_LEAVE_OUT = "Leave it out"
REFUSED = {
    **dict.fromkeys(
        _names("""
            audio background_options compaction container conversation
            data dimensions padding
            early_stopping ec_transfer_params fallback_credit_token fallbacks image images
            kv_transfer_params max_tool_calls mcp_servers modalities moderation
            media_io_kwargs mm_processor_kwargs prompt_embeds
            resumption return_token_offsets thread verbosity
            videos vllm_xargs watermarking web_search_options
        """),
        _LEAVE_OUT,
    ),
    **{
        f"guided_{name}": f'Use "structured_outputs": {{"{name}": ...}}'
        for name in ("choice", "grammar", "json", "regex")
    },
    **dict.fromkeys(
        _names("""
            disable_additional_properties disable_any_whitespace guided_decoding_backend
            whitespace_pattern
        """),
        "See the server's --structured-outputs-config",
    ),
    "inputs": "Use texts",
    # A client would choose the hashes of its features, and so could reach another's images.
    **dict.fromkeys(("content_parts", "features"), "Send images to /v1/chat/completions"),
    "best_of": "Use n with logprobs, and choose among the answers",
    "function_call": "Use tool_choice",
    "functions": "Use tools",
    "prompt": _LEAVE_OUT,
    "stream_options": _LEAVE_OUT,
}

# The value at which a field asks for nothing, where that is not an empty or false one.
_NEUTRAL = {
    "length_penalty": 1,
    "modalities": ["text"],
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "tool_choice": "none",
    "top_k": -1,
    "top_p": 1,
    "verbosity": "medium",
}
# vllm-router adds these fields of SGLang's to every request, with values that change nothing.
_FROM_THE_ROUTER = {
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
}
_IGNORED_BY_BEAM_SEARCH = _names("""
    allowed_token_ids bad_words frequency_penalty logit_bias min_p min_tokens presence_penalty
    priority prompt_logprobs repetition_detection repetition_penalty response_format stop
    stop_token_ids structured_outputs thinking_token_budget tool_choice top_k top_p
    kv_transfer_params
""")
IGNORE_FIELDS = "MAXTEXT_VLLM_IGNORE_FIELDS"


def problem_with(route: str, values: Mapping[str, Any], *, pools: bool = False) -> str | None:
    routes = HONOURED | POOLING
    if route == "/invocations" and pools:
        routes[route] = frozenset().union(*POOLING.values())
    elif route == "/invocations":  # vLLM tells by the body which route is meant.
        route = "/v1/chat/completions" if "messages" in values else "/v1/completions"
    if route not in routes:
        return None
    accepted = routes[route] | HARMLESS | set(os.environ.get(IGNORE_FIELDS, "").split(","))
    if values.get("best_of") == (values.get("n") or 1):
        accepted |= {"best_of"}
    accepted |= {name for name, value in _FROM_THE_ROUTER.items() if values.get(name) is value}
    problems = [_unknown(values, accepted, route)]
    for name, known in HONOURED_WITHIN.items():
        if isinstance(values.get(name), dict):
            problems.append(_unknown(values[name], known, name))
    if route not in HONOURED:
        problems.append(_pooling_conflict(values))
    return next(filter(None, problems), None) or _conflict(values)


def _asks(values: Mapping[str, Any], name: str) -> bool:
    return bool(values.get(name)) and values[name] != _NEUTRAL.get(name)


def _unknown(values: Mapping[str, Any], accepted: Set[str], where: str) -> str | None:
    given = (name for name, value in values.items() if value is not None)
    for name, remedy in Options(accepted, frozenset(), REFUSED, _LEAVE_OUT).unheeded(given):
        if name in REFUSED or any(name in names for names in HONOURED.values()):
            if _asks(values, name):
                return f"{name} has no effect in {where}. {remedy}."
        else:
            return (
                f"{name[:100]!r} is not a field of {where}, and would be ignored."
                f"{suggest(name[:100], accepted)} Leave it out."
            )
    return None


def _conflict(values: Mapping[str, Any]) -> str | None:
    """Returns a refusal if the body has fields that are honoured alone, but not together."""
    if values.get("use_beam_search"):
        if ignored := [name for name in _IGNORED_BY_BEAM_SEARCH if _asks(values, name)]:
            return f"vLLM's beam search ignores {min(ignored)}. Leave out one of them."
    elif _asks(values, "length_penalty"):
        return "length_penalty has no effect without use_beam_search. Leave it out."
    if _asks(values, "response_format") and _asks(values, "structured_outputs"):
        return "response_format would override structured_outputs. Give only one of them."
    choice = values.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return "allowed_tools would not keep the model from the others. List only those in tools."
    if forces_a_call(values) and (name := _constraint(values)):
        return f"A required or named tool call would override {name}. Give only one of them."
    wants_logprobs = "message.output_text.logprobs" in str(values.get("include"))
    if "input" in values and _asks(values, "top_logprobs") and not wants_logprobs:
        return 'top_logprobs has no effect without "include": ["message.output_text.logprobs"].'
    return None


def _pooling_conflict(values: Mapping[str, Any]) -> str | None:
    given = values.get("input")
    while isinstance(given, list) and given:
        given = given[0]
    if "messages" in values and values.get("input") is not None:
        return "input and messages are alternatives. Give only one of them."
    if isinstance(given, str | int):
        for name in sorted(_TEMPLATE):
            if values.get(name):
                return f"{name} has no effect on a plain input. Leave it out, or send messages."
    if values.get("encoding_format") in (None, "float"):
        for name, neutral in ("embed_dtype", "float32"), ("endianness", "native"):
            if values.get(name) not in (None, neutral):
                return f'{name} has no effect on floats. Add "encoding_format": "base64".'
    return None


def forces_a_call(values: Mapping[str, Any]) -> bool:
    """Returns whether `tool_choice` requires a call, or names a tool.

    Anthropic's `tool_choice` is always an object, and OpenAI's is one for a named tool.
    """
    choice = values.get("tool_choice")
    if isinstance(choice, dict):
        choice = choice.get("type")
    return choice not in (None, "auto", "none")


def _constraint(values: Mapping[str, Any]) -> str | None:
    """Returns the name of the field that constrains the whole answer, if there is one."""
    for name in "text", "output_config":
        within = values.get(name)
        if isinstance(within, dict) and within.get("format") not in (None, {"type": "text"}):
            return f"{name}.format"
    return next((n for n in ("structured_outputs", "response_format") if _asks(values, n)), None)
