"""A tokenizer's tokens as bytes, in the forms that the two grammar libraries take."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import llguidance
import numpy as np
import xgrammar
from vllm.config import VllmConfig
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from maxtext_vllm.utils.integers import cdiv


class Vocabulary:
    """The bytes of each token, and masks of tokens.

    vLLM knows each kind of tokenizer's bytes, so they are taken from its xgrammar back end.
    """

    def __init__(self, vllm_config: VllmConfig, tokenizer: Any) -> None:
        self.size: int = vllm_config.model_config.get_vocab_size()
        backend = XgrammarBackend(vllm_config, tokenizer=tokenizer, vocab_size=self.size)
        self.without_special = _tokenizer_info(backend.compiler)
        self.with_special = _tokenizer_info(backend.full_vocab_compiler)
        self.tokens: list[bytes] = self.with_special.decoded_vocab[: self.size]
        self.tokens += [b""] * (self.size - len(self.tokens))
        plain = self.without_special.decoded_vocab[: self.size]
        self._special = {*getattr(tokenizer, "all_special_ids", ())}
        self._special |= {token for token, text in enumerate(plain) if text != self.tokens[token]}
        self.end = self.size  # llguidance needs an end token. A request has its own.
        self.ordinary = ~self.mask_of(self._special)
        self.special_as_text = self._for_llguidance([])

    @functools.cached_property
    def special_by_name(self) -> llguidance.LLTokenizer:
        return self._for_llguidance([token for token in self._special if token < self.size])

    def mask_of(self, tokens: Iterable[int]) -> np.ndarray:
        flags = np.zeros(32 * cdiv(self.size, 32), bool)
        flags[[token for token in tokens if token < self.size]] = True
        return np.packbits(flags, bitorder="little").view(np.int32)

    def _for_llguidance(self, special: list[int]) -> llguidance.LLTokenizer:
        tokens = _Tokens([*self.tokens, b"<end>"], [*special, self.end], self.end)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))


@dataclasses.dataclass
class _Tokens:
    """What `llguidance.TokenizerWrapper` wraps."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Returns no tokens: llguidance tokenizes only when it forces text, which is off."""
        return []


def _tokenizer_info(compiler: xgrammar.GrammarCompiler) -> xgrammar.TokenizerInfo:
    return compiler.compile_grammar('root ::= ""').tokenizer_info
