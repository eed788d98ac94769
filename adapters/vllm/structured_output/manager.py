"""vLLM's manager of grammars, with a back end for each request rather than one for the engine."""

import functools
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xgrammar
from vllm.config import VllmConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from maxtext_vllm.adapters.vllm.structured_output.checked_grammar import CheckedGrammar, reason_for
from maxtext_vllm.adapters.vllm.structured_output.compile_process import Failure
from maxtext_vllm.adapters.vllm.structured_output.guidance_grammar import GuidanceGrammar
from maxtext_vllm.adapters.vllm.structured_output.outlines_trial import OutlinesTrial
from maxtext_vllm.adapters.vllm.structured_output.planning import Plan, plan_for, summary
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError
from maxtext_vllm.adapters.vllm.structured_output.vocabulary import Vocabulary
from maxtext_vllm.adapters.vllm.structured_output.xgrammar_compiler import XgrammarCompiler
from maxtext_vllm.compat.vllm.engine.failed_requests import blame_client

logger = logging.getLogger(__name__)


class GrammarManager(StructuredOutputManager):
    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        self._config = vllm_config.structured_outputs_config
        self._xgrammar: XgrammarCompiler | None = None
        self._trial: OutlinesTrial | None = None
        # Its own queue, so that a slow compile holds up none of llguidance's.
        self._xgrammar_executor = ThreadPoolExecutor(max_workers=1)
        if self._config.backend == "outlines":  # One process compiles them all.
            self.executor = self._xgrammar_executor
        model = vllm_config.model_config
        if not (model.skip_tokenizer_init or model.enforce_eager):
            try:  # It holds the GIL for a second or so, which no request should wait for.
                _ = self._vocabulary
            except Exception as error:
                logger.warning("This tokenizer allows no structured output: %s", error)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.vllm_config, self.tokenizer)

    def grammar_init(self, request: Request) -> None:
        if (structured := request.structured_output_request) is None:
            return
        if (backend := structured.params._backend) not in ("guidance", "xgrammar"):
            super().grammar_init(request)
            return
        self.backend = self  # vLLM asks it only for a bitmask, and to end.
        executor = self._xgrammar_executor if backend == "xgrammar" else self.executor
        structured.grammar = executor.submit(self._create_grammar, request)

    def _create_grammar(self, request: Request) -> CheckedGrammar:
        refuse = functools.partial(blame_client, weakref.proxy(request))
        try:
            if request.is_finished():
                raise GrammarError("The request was aborted before its turn to compile.")
            plan = plan_for(request.structured_output_request.params, self._config)
            matcher = self._matcher(request, plan)
            stop_tokens = request.sampling_params.all_stop_token_ids
            return CheckedGrammar(matcher, plan, self._vocabulary, refuse, stop_tokens)
        except Exception as error:
            refuse(reason := reason_for(error))
            raise GrammarError(reason) from None

    def _matcher(self, request: Request, plan: Plan) -> Any:
        vocabulary = self._vocabulary
        stop_tokens = request.sampling_params.all_stop_token_ids
        if plan.backend == "guidance":
            return GuidanceGrammar(plan, vocabulary, stop_tokens)
        if plan.backend == "outlines":
            self._trial = self._trial or OutlinesTrial(self.backend.vocabulary.inner)
            kind, text = request.structured_output_request.structured_output_key
            _require_compiled(plan, self._trial.attempt(kind.name, text))
            return super()._create_grammar(request)
        infos = vocabulary.without_special, vocabulary.with_special
        compact = self._config.disable_any_whitespace
        self._xgrammar = self._xgrammar or XgrammarCompiler(infos, compact)
        compiled = self._xgrammar.compile(plan.syntax, plan.grammar, plan.special_tokens_as_text)
        _require_compiled(plan, compiled)
        matcher = xgrammar.GrammarMatcher(compiled, override_stop_tokens=list(stop_tokens) or None)
        return XgrammarGrammar(vocab_size=vocabulary.size, matcher=matcher, ctx=compiled)

    def allocate_token_bitmask(self, rows: int) -> Any:
        return xgrammar.allocate_token_bitmask(rows, self._vocabulary.size)

    def clear_backend(self) -> None:
        self._xgrammar_executor.shutdown(wait=False, cancel_futures=True)
        for process in filter(None, (self._xgrammar, self._trial)):
            process.close()
        super().clear_backend()

    def destroy(self) -> None:
        """Does nothing. vLLM calls this on its back end, which may be this manager."""


def _require_compiled(plan: Plan, result: object) -> None:
    if isinstance(result, Failure):
        reason = summary(result.reason)
        raise GrammarError(f"{plan.backend} refuses the grammar: {reason}. Simplify it.")
