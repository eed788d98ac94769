"""vLLM engines in this process."""

from maxtext_vllm.adapters.vllm.decode import running_engine

SMALL = {
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "enforce_eager": True,
    "use_tqdm_on_load": False,
}


def engine(folder, **arguments):
    return running_engine({"model": str(folder), **SMALL, **arguments})


def generate(llm, prompts, params=None, **options):
    """Greedy and to full length, unless told otherwise."""
    from vllm import SamplingParams

    params = params or SamplingParams(**{"temperature": 0, "ignore_eos": True, **options})
    return llm.generate(
        [{"prompt_token_ids": [int(t) for t in p]} for p in prompts], params, use_tqdm=False
    )


def tokens_of(results):
    return [list(output.token_ids) for result in results for output in result.outputs]


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def runner_of(llm):
    return core_of(llm).model_executor.driver_worker.worker.model_runner.executor
