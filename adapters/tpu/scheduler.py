"""vLLM's schedulers, with the additions that tpu-inference's runner needs."""

from vllm.v1.core.sched import async_scheduler

from maxtext_vllm.adapters.vllm.structured.pacing import PacesGrammars
from maxtext_vllm.compat.admission import RefusesWhatCannotRun
from maxtext_vllm.compat.engine_threads import GuardsThreads
from maxtext_vllm.compat.tpu_grammar_order import SortsGrammarMasks
from maxtext_vllm.compat.tpu_prefix_sharing import SharesPagesNextStep


class Scheduler(
    GuardsThreads, RefusesWhatCannotRun, PacesGrammars, SharesPagesNextStep, SortsGrammarMasks
):
    pass


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
