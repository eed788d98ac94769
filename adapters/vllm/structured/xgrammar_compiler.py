"""Compiles for xgrammar in another process, since nothing else can stop it once it has begun.

That process imports xgrammar once, and forks for each grammar. The kernel ends a fork that passes
its time. It ends itself when its input closes, as it does when the engine dies.
"""

import functools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgrammar

COMPILE_SECONDS = 5.0
STEP_SECONDS = 0.25
_REHEARSED_STEPS = 32


class XgrammarCompiler:
    """For one thread. `infos` are the vocabulary without its special tokens, and with them."""

    def __init__(self, infos: Sequence[xgrammar.TokenizerInfo], compact: bool) -> None:
        self._infos = infos
        self._compact = compact
        self._process: subprocess.Popen[bytes] | None = None
        self.compile = functools.lru_cache(maxsize=32)(self._compile)

    def _compile(self, syntax: str, grammar: str, special: bool) -> xgrammar.CompiledGrammar | str:
        """The grammar, or why there is none."""
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        assert self._process.stdout
        _send(self._process.stdin, (special, syntax, grammar, self._compact))
        compiled, text = pickle.load(self._process.stdout)
        if not compiled:
            return str(text)
        return xgrammar.CompiledGrammar.deserialize_json(text, self._infos[special])

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the engine, and `close` ends the fork too.
        )
        os.setpriority(os.PRIO_PROCESS, process.pid, 19)  # The model comes first.
        _send(process.stdin, [info.serialize_json() for info in self._infos])
        return process

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _send(pipe: Any, value: Any) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    jobs: Any = sys.stdin.buffer
    infos = list(map(xgrammar.TokenizerInfo.deserialize_json, pickle.load(jobs)))
    while jobs.peek(1):
        special, *job = pickle.load(jobs)
        if not (child := os.fork()):
            try:
                _send(replies, _attempt(infos[special], *job))
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1]:
            reason = f"it took over {COMPILE_SECONDS:g} s to compile, or {STEP_SECONDS} s a token"
            _send(replies, (False, reason))


def _attempt(
    info: xgrammar.TokenizerInfo, syntax: str, grammar: str, compact: bool
) -> tuple[bool, str]:
    options = {"any_whitespace": False, "separators": (",", ":")}
    try:
        signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
        compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        method = getattr(compiler, f"compile_{syntax}")
        compiled = method(grammar, **options if compact and syntax == "json_schema" else {})
        text = compiled.serialize_json()
        _rehearse(compiled, info.vocab_size)
        return True, text
    except Exception as error:
        return False, str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _rehearse(compiled: xgrammar.CompiledGrammar, vocab_size: int) -> None:
    """A step cannot be stopped either, so the first slow one had better be here."""
    matcher = xgrammar.GrammarMatcher(compiled)
    mask = np.zeros(xgrammar.get_bitmask_shape(1, vocab_size), np.int32)
    rng = np.random.default_rng(0)
    for _ in range(_REHEARSED_STEPS):
        signal.setitimer(signal.ITIMER_PROF, STEP_SECONDS)
        matcher.fill_next_token_bitmask(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        if not len(allowed) or not matcher.accept_token(int(rng.choice(allowed))):
            return
        if matcher.is_terminated():
            return


if __name__ == "__main__":
    _serve()
