"""The engine's grammars, walked at random with no model."""

import re

import numpy as np
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request

from maxtext_vllm.adapters.vllm.structured_output.manager import GrammarManager
from maxtext_vllm.adapters.vllm.structured_output.planning import plan_for
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError

END = 2


class Grammars:
    """For SmolLM2's tokenizer."""

    def __init__(self, folder, **settings):
        arguments = EngineArgs(model=str(folder), max_model_len=64)
        self.config = arguments.create_engine_config()
        self.config.structured_outputs_config.__dict__.update(settings)
        self.manager = GrammarManager(self.config)
        self.tokens = self.manager._vocabulary.tokens
        self._mask = self.manager.allocate_token_bitmask(1)
        # So that walks end, and meet quotes, escapes and control characters often.
        lengths = np.array([len(token) for token in self.tokens])
        odd = np.array([bool(re.search(rb'[]"\\}\x00-\x1f,]', token)) for token in self.tokens])
        blank = np.array([token.isspace() for token in self.tokens])
        self._weights = np.where(lengths == 1, 200.0, 1.0) * np.where(odd & ~blank, 30, 1)
        self._weights[blank & (lengths > 1)] = 0.1
        self._weights[END] = 3000

    def start(self, stop_token_ids=(END,), **constraint):
        structured = StructuredOutputsParams(**constraint)
        structured._backend = plan_for(structured, self.config.structured_outputs_config).backend
        params = SamplingParams(structured_outputs=structured, stop_token_ids=list(stop_token_ids))
        self.request = Request("r", [1], params, None)
        self.backend = structured._backend
        self.manager.grammar_init(self.request)
        return self.request.structured_output_request._grammar.result()

    def allowed(self, grammar):
        grammar.fill_bitmask(self._mask, 0)
        return np.flatnonzero(np.unpackbits(self._mask.numpy().view(np.uint8), bitorder="little"))

    def walk(self, seed, length=150, **constraint):
        """The text, or None if it is unfinished. Raises what the request's client would be told."""
        grammar = self.start(**constraint)
        rng = np.random.default_rng(seed)
        self.text = b""
        for _ in range(length):
            allowed = self.allowed(grammar)
            weights = self._weights[allowed]
            token = int(rng.choice(allowed, p=weights / weights.sum())) if len(allowed) else None
            if token is None or not grammar.accept_tokens("r", [token]):
                raise GrammarError(self.request.stop_reason or "dead end")
            if token == END:
                return self.text.decode(errors="replace")
            self.text += self.tokens[token]
        return None

    def accepts(self, text, **constraint):
        grammar = self.start(**constraint)
        tokens = [*self.manager.tokenizer.encode(text, add_special_tokens=False), END]
        return all(t in self.allowed(grammar) and grammar.accept_tokens("r", [t]) for t in tokens)
