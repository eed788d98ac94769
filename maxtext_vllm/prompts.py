"""From the decoding settings to token ids, a length and sampling options, for every front end."""

from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

DEFAULT_NEW_TOKENS = 128


def encode(tokenizer: Any, text: str) -> list[int]:
    """As the tokenizer would, but a text that already starts with BOS does not get a second."""
    ids: list[int] = tokenizer.encode(text)
    bos = tokenizer.bos_token_id
    return ids[1:] if ids[:2] == [bos, bos] else ids


def templated(config: Config, tokenizer: Any) -> list[int]:
    if not config.use_chat_template:
        if config.system_prompt:
            raise ConfigError("system_prompt needs use_chat_template=true.")
        if not config.add_bos:
            return list(tokenizer.encode(config.prompt, add_special_tokens=False))
        return encode(tokenizer, config.prompt)
    if not tokenizer.chat_template:
        raise ConfigError(
            "use_chat_template is set, but the tokenizer has no chat template. Unset it, or set "
            "tokenizer_path to an instruction-tuned model."
        )
    turns = ("system", config.system_prompt), ("user", config.prompt)
    messages = [{"role": role, "content": text} for role, text in turns if text or role == "user"]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False))


def generation_budget(config: Config, prompt_length: int) -> int:
    """How many tokens may be generated. A prompt is never cut."""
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
    """As in MaxText's rollouts, the first stop string to be completed stays in the text."""
    ends = (text.index(stop) + len(stop) for stop in config.stop_strings or () if stop in text)
    return text[: min(ends, default=len(text))]


def sampling_options(config: Config) -> dict[str, Any]:
    """With no strategy, every setting applies; with one, those that MaxText uses for it."""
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
