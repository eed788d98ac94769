"""Ends a beam at any of the model's end tokens.

vLLM's beam search asks the tokenizer for its one, and runs past the others. This can go when it
reads generation_config.json, as its other requests do.
"""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks

_PACKAGE = "vllm.entrypoints.generate.beam_search"


class _AnyOf(int):
    """An integer equal to each of the tokens. vLLM only compares it, and reports the first."""

    _tokens: list[int]

    def __new__(cls, tokens: Iterable[int | None]) -> "_AnyOf":
        known = [token for token in tokens if token is not None]
        self = super().__new__(cls, known[0])
        self._tokens = known
        return self

    def __eq__(self, token: object) -> bool:
        return token in self._tokens

    __hash__ = int.__hash__


class _With:
    """An object, with some of its attributes replaced."""

    def __init__(self, inner: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def stop_at_every_end_token(end_tokens: Callable[[Any], Sequence[int]]) -> None:
    """Ends a beam at each id that `end_tokens` returns when it is given vLLM's `ModelConfig`."""

    def knowing_ends(searcher: Any) -> Any:
        listed = hooks.is_active() and end_tokens(searcher.renderer.model_config)
        if not listed:
            return searcher
        tokenizer = searcher.renderer.get_tokenizer()
        knowing = _With(tokenizer, eos_token_id=_AnyOf([tokenizer.eos_token_id, *listed]))
        return _With(searcher, renderer=_With(searcher.renderer, get_tokenizer=lambda: knowing))

    def patch_server(module: ModuleType) -> None:
        @patch(module.BeamSearchOnlineMixin, "beam_search")
        def search(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
            return original(knowing_ends(self), *args, **kwargs)

    def patch_llm(module: ModuleType) -> None:
        @patch(module.BeamSearchOfflineMixin, "beam_search")
        def search(original: Any, self: Any, prompts: Any, params: Any, *a: Any, **kw: Any) -> Any:
            # A grammar needs the tokenizer itself, and allows no end token but that one's.
            searcher = self if params.structured_outputs else knowing_ends(self)
            return original(searcher, prompts, params, *a, **kw)

    when_imported(f"{_PACKAGE}.online", patch_server)
    when_imported(f"{_PACKAGE}.offline", patch_llm)
