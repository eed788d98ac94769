"""vLLM's schedulers, with the additions that tpu-inference's runner needs."""

from vllm.v1.core.sched import async_scheduler

from maxtext_vllm.adapters.vllm.structured_output.pacing import PacesGrammars
from maxtext_vllm.compat.tpu_inference.grammar_order import SortsGrammarMasks
from maxtext_vllm.compat.tpu_inference.prefix_sharing import SharesPagesNextStep
from maxtext_vllm.compat.vllm.engine.admission import RefusesWhatCannotRun
from maxtext_vllm.compat.vllm.engine.engine_threads import GuardsThreads


class Scheduler(
    GuardsThreads, RefusesWhatCannotRun, PacesGrammars, SharesPagesNextStep, SortsGrammarMasks
):
    pass


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
