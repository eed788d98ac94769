"""Refuses tools and documents that the chat template would leave out of the prompt.

This can go when vLLM or transformers does that.
"""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers import hf

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks


def refuse_what_is_left_out() -> None:
    @patch(hf, "safe_apply_chat_template")
    def apply(original: Any, *args: Any, **options: Any) -> Any:
        prompt = original(*args, **options)
        for name in ("tools", "documents") if hooks.is_active() else ():
            if options.get(name) and _attempt(original, *args, **options | {name: None}) == prompt:
                raise VLLMValidationError(
                    f"The chat template ignores {name}, so the model would never see them. Leave "
                    "them out, or start the server with a --chat-template that shows them.",
                    parameter=name,
                )
        return prompt


def _attempt(render: Any, *args: Any, **options: Any) -> Any:
    try:
        return render(*args, **options)
    except VLLMValidationError:  # The template needs what was taken away.
        return None
