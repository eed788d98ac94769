"""Has Tunix's agents write a later turn as the chat template does within a conversation.

`DefaultChatTemplateParser` renders each message as a conversation of its own, so every turn would
repeat the BOS and the default system message. This can go when it heeds `is_first_msg`.
"""

import functools
import types
from typing import Any

from maxtext_vllm.compat.patch import patch

_ANSWER = "Answer0"  # Stands for the turn that was sampled.
_BEFORE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": _ANSWER}]


@functools.cache
def continue_conversations() -> None:
    from tunix.rl.agentic import utils
    from tunix.rl.agentic.parser.chat_template_parser.parser import DefaultChatTemplateParser

    @patch(utils, "convert_single_message")
    def convert(
        original: Any,
        msg: Any,
        tokenizer: Any,
        parser: Any,
        is_first: bool = False,
        *rest: Any,
        **options: Any,
    ) -> Any:
        later = not is_first and msg["role"] in ("user", "tool")
        if later and isinstance(parser, DefaultChatTemplateParser):
            parser = types.SimpleNamespace(parse=functools.partial(_continuation, parser))
        return original(msg, tokenizer, parser, is_first, *rest, **options)


def _continuation(
    parser: Any, messages: list[Any], add_generation_prompt: bool, is_first_msg: bool
) -> str:
    """Returns the text that follows an answer and the end token that was sampled with it."""
    text: str = parser.parse([*_BEFORE, *messages], add_generation_prompt, True)
    text = text.split(_ANSWER, 1)[-1]
    added = map(str, getattr(parser.tokenizer, "added_tokens_decoder", {}).values())
    if end := next(
        (token for token in added if token.strip() and text.lstrip().startswith(token)), None
    ):
        text = text.lstrip().removeprefix(end)
    if add_generation_prompt:
        return text
    separator = text.removesuffix(text.lstrip())  # The next message starts with it.
    return text.removesuffix(separator)
