"""Turns text into token ids as transformers does, and the decoding settings into options.

Every front end and the trainer tokenize through this module.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

DEFAULT_NEW_TOKENS = 128
_CONTENT = "Content0"  # Stands for a message, in a conversation that shows the template's own text.


def encode(tokenizer: Any, text: str, add_special_tokens: bool | None = None) -> list[int]:
    """Encodes text. Plain text gets the tokenizer's special tokens; a chat template's gets none.

    Tunix gives a rollout both kinds as strings. So by default the text itself says which it is.
    """
    if add_special_tokens is None:
        add_special_tokens = bool(tokenizer.encode("")) and not _is_templated(tokenizer, text)
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))


def _is_templated(tokenizer: Any, text: str) -> bool:
    """Returns whether the text starts with BOS, or has what the template puts around a chat."""
    if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
        return True
    return any(
        (opening + closing).strip() and text.startswith(opening) and closing in text[len(opening) :]
        for opening, closing in _frames(tokenizer)
    )


def _frames(tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Yields what the template writes before the first message's content, and after the last's."""
    conversations = (["user"], ["system", "user"]) if tokenizer.chat_template else ()
    # Tunix's cluster turns thinking off, which many templates then close their prompt with.
    variants: list[dict[str, Any]] = [{}, {"enable_thinking": False}]
    for roles, options in itertools.product(conversations, variants):
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            parts = chat_text(tokenizer, messages, **options).split(_CONTENT)
        except ConfigError:  # Some templates take no system message.
            continue
        if len(parts) > 1:
            yield parts[0], parts[-1]


def chat_text(
    tokenizer: Any, messages: Sequence[Any], *, place: str = "these messages", **options: Any
) -> str:
    """Returns the prompt for the assistant's next turn. An error calls the messages `place`."""
    try:
        text: str = tokenizer.apply_chat_template(
            messages, tokenize=False, **{"add_generation_prompt": True} | options
        )
    except Exception as error:  # A template raises what it likes.
        raise ConfigError(f"The chat template does not take {place}: {error}") from None
    return text


def templated(config: Config, tokenizer: Any) -> list[int]:
    """Returns the ids of `config.prompt`, in the chat template if `use_chat_template` is set."""
    if not config.use_chat_template:
        if config.system_prompt:
            raise ConfigError("system_prompt needs use_chat_template=true.")
        return encode(tokenizer, config.prompt, None if config.add_bos else False)
    if not tokenizer.chat_template:
        raise ConfigError(
            "use_chat_template is set, but the tokenizer has no chat template. Unset it, or set "
            "tokenizer_path to an instruction-tuned model."
        )
    turns = ("system", config.system_prompt), ("user", config.prompt)
    messages = [{"role": role, "content": text} for role, text in turns if text or role == "user"]
    return encode(tokenizer, chat_text(tokenizer, messages), add_special_tokens=False)


def end_tokens(of_tokenizer: int | None, of_model: Iterable[int]) -> list[int]:
    """Returns the model's end tokens and, as in vLLM, the tokenizer's, which ends a chat's turn."""
    return list(dict.fromkeys(id_ for id_ in (of_tokenizer, *of_model) if id_ is not None))


def generation_budget(config: Config, prompt_length: int) -> int:
    """Returns how many tokens may be generated. A prompt that is too long is refused, never cut."""
    if not prompt_length:
        raise ConfigError("The prompt is empty. Set prompt.")
    if prompt_length > (config.prefill_limit or prompt_length):
        raise ConfigError(
            f"The prompt has {prompt_length} tokens, over max_prefill_length "
            f"(max_prefill_predict_length) of {config.prefill_limit}. Raise that."
        )
    if config.max_target_length is None:
        return DEFAULT_NEW_TOKENS
    if prompt_length >= config.max_target_length:
        raise ConfigError(
            f"The prompt has {prompt_length} tokens, and max_target_length, which counts "
            f"them too, is {config.max_target_length}. Raise that."
        )
    return config.max_target_length - prompt_length


def up_to_stop(config: Config, text: str) -> str:
    """Cuts the text after the first stop string to be completed, as MaxText's rollouts do."""
    ends = (text.index(stop) + len(stop) for stop in config.stop_strings or () if stop in text)
    return text[: min(ends, default=len(text))]


def sampling_options(config: Config) -> dict[str, Any]:
    """Returns the temperature, `top_p` and `top_k`.

    With no strategy, every setting applies; with one, only those that MaxText uses for it do.
    """
    strategy = config.decode_sampling_strategy
    temperature = config.decode_sampling_temperature
    p = config.decode_sampling_nucleus_p
    k = config.decode_sampling_top_k
    uses_p, uses_k = (strategy in (None, name, "composite") for name in ("nucleus", "topk"))
    if strategy and uses_p and p <= 0:
        raise ConfigError(
            f"decode_sampling_strategy={strategy} needs decode_sampling_nucleus_p above 0."
        )
    if strategy and uses_k and k <= 0:
        raise ConfigError(
            f"decode_sampling_strategy={strategy} needs decode_sampling_top_k above 0."
        )
    if temperature is None:
        temperature = 1.0 if strategy or p > 0 or k > 0 else 0.0
    return {
        "temperature": 0.0 if strategy == "greedy" else temperature,
        "top_p": p if uses_p and p > 0 else 1.0,
        "top_k": k if uses_k and k > 0 else 0,
    }
