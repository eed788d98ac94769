"""Compiles for xgrammar within a budget, and tries the result's first steps."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import xgrammar

from maxtext_vllm.adapters.vllm.structured_output.compile_process import (
    STEP_SECONDS,
    CompileProcess,
    Failure,
    allow_seconds,
)

_REHEARSED_STEPS = 32


class XgrammarCompiler(CompileProcess):
    """Compiles for xgrammar in another process.

    `infos` are the vocabulary without its special tokens, and with them.
    """

    def __init__(self, infos: Sequence[xgrammar.TokenizerInfo], compact: bool) -> None:
        super().__init__(functools.partial(_load, [i.serialize_json() for i in infos], compact))
        self._infos = infos
        self.compile = functools.lru_cache(maxsize=32)(self._compile)

    def _compile(
        self, syntax: str, grammar: str, special: bool
    ) -> xgrammar.CompiledGrammar | Failure:
        if isinstance(result := self.run(syntax, grammar, special), Failure):
            return result
        return xgrammar.CompiledGrammar.deserialize_json(result, self._infos[special])


def _load(serialized: Sequence[str], compact: bool) -> Callable[[str, str, bool], str]:
    infos = list(map(xgrammar.TokenizerInfo.deserialize_json, serialized))
    options = {"any_whitespace": False, "separators": (",", ":")}

    def compile_(syntax: str, grammar: str, special: bool) -> str:
        compiler = xgrammar.GrammarCompiler(infos[special], max_threads=1, cache_enabled=False)
        method = getattr(compiler, f"compile_{syntax}")
        compiled = method(grammar, **options if compact and syntax == "json_schema" else {})
        text: str = compiled.serialize_json()
        _rehearse(compiled, infos[special].vocab_size)
        return text

    return compile_


def _rehearse(compiled: xgrammar.CompiledGrammar, vocab_size: int) -> None:
    """Takes a grammar's first steps at random, each under a time limit.

    A step cannot be stopped in the engine, so the first slow one had better be here.
    """
    matcher = xgrammar.GrammarMatcher(compiled)
    mask = np.zeros(xgrammar.get_bitmask_shape(1, vocab_size), np.int32)
    rng = np.random.default_rng(0)
    for _ in range(_REHEARSED_STEPS):
        allow_seconds(STEP_SECONDS)
        matcher.fill_next_token_bitmask(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        if not len(allowed) or not matcher.accept_token(int(rng.choice(allowed))):
            return
        if matcher.is_terminated():
            return
