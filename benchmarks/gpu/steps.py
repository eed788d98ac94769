"""Steps through vLLM with its default flags, each as a share of its floor."""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.common import report, timed
from benchmarks.gpu import models
from benchmarks.gpu.floor import Case, Hardware, apart, floor, measure_hardware
from maxtext_vllm.families import read_config
from maxtext_vllm.families.draft_heads import eagle3_config
from maxtext_vllm.weights import load
from maxtext_vllm.weights.random_weights import RandomWeights

SAMPLED = {"temperature": 0.8, "top_p": 0.95, "logprobs": 0}
STEPS = 32
CASES = (
    Case("prefill", 1, 2048),
    Case("prefill", 1, 16_384),
    Case("decode", 1, 1024),
    Case("decode", 1, 16_384),
    Case("decode", 64, 1024),
    Case("decode", 256, 1024),
    Case("sampled decode", 256, 1024),
)


class Engine:
    """With `loras`, so many adapters take turns in a batch. With `drafts`, an EAGLE-3 head runs."""

    def __init__(
        self, values: models.Values, folder: Path, loras: int, drafts: int, arguments: Any
    ) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        from maxtext_vllm.adapters.vllm.spec_decode import loading

        self._adapters = [
            LoRARequest(str(n), n, models.write_adapter(folder / str(n), values, n))
            for n in range(1, loras + 1)
        ] or [None]
        options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
        if loras:
            options |= {"enable_lora": True, "max_loras": loras, "max_lora_rank": models.LORA_RANK}
        if drafts:
            head = models.write_config(folder / "head", models.eagle3_head(values))
            drafter = {"method": "eagle3", "model": head, "num_speculative_tokens": drafts}
            options["speculative_config"] = drafter
        with (
            mock.patch.object(load, "RandomWeights", models.RandomCodes),
            mock.patch.object(loading, "open_eagle3", _random_head),
        ):
            self.llm = LLM(models.write_config(folder / "model", values), **options | arguments)
        cache = self.llm.llm_engine.vllm_config.cache_config
        self.cache_tokens = cache.num_gpu_blocks * cache.block_size
        self._words = models.FIRST_WORD, read_config(values).vocab.size
        self._rng = np.random.default_rng(0)

    def prompts(self, case: Case) -> list[dict[str, list[int]]]:
        ids = self._rng.integers(*self._words, (case.sequences, case.context))
        return [{"prompt_token_ids": row} for row in ids.tolist()]

    def generate(self, prompts: list[Any], count: int, case: Case) -> float:
        from vllm import SamplingParams

        options = SAMPLED if case.kind == "sampled decode" else {"temperature": 0}
        params = SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **options)
        loras = list(itertools.islice(itertools.cycle(self._adapters), len(prompts)))
        return timed(lambda: self.llm.generate(prompts, params, lora_request=loras, use_tqdm=False))

    def turns(self, case: Case) -> Iterator[float]:
        """The seconds of one step, again and again."""
        prompts = self.prompts(case)
        self.generate(prompts, 2, case)
        while True:
            if case.kind == "prefill":
                yield self.generate(self.prompts(case), 1, case)
            else:  # The prompts are prefix hits, and the difference takes out what they still cost.
                short = self.generate(prompts, 2, case)
                yield (self.generate(prompts, 2 + STEPS, case) - short) / STEPS


def _random_head(files: Any, target: Any) -> RandomWeights:
    """Its drafts are all but never accepted, so a token's time is a step's."""
    return RandomWeights(eagle3_config(files.config(), target), "bfloat16")


def row(values: models.Values, engine: Engine, case: Case, hardware: Hardware, rounds: int) -> Any:
    title = f"{case.kind}, {case.sequences} x {case.context:,}"
    if case.sequences * (case.context + 2 * STEPS) > engine.cache_tokens:
        return [title, "does not fit", "", ""]
    times = [1e3 * seconds for seconds in itertools.islice(engine.turns(case), rounds)]
    median = statistics.median(times)
    least = 1e3 * floor(values, case, hardware)
    spread = f"{median:.2f} ({min(times):.2f}-{max(times):.2f})"
    return [title, spread, f"{least:.2f}", f"{least / median:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models.add_flags(parser)
    parser.add_argument("--weights", choices=models.SCHEMES, default="bfloat16")
    parser.add_argument("--loras", type=int, default=0, help="adapters that share each batch")
    parser.add_argument("--drafts", type=int, default=0, help="from an EAGLE-3 head, in each step")
    parser.add_argument("--longest", type=int, help="leaves out the steps with a longer context")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--arguments", type=json.loads, default={}, help="for vllm.LLM, as JSON")
    args = parser.parse_args()
    values = models.chosen(args)
    if scheme := models.SCHEMES[args.weights]:
        values["quantization_config"] = scheme
    cases = [case for case in CASES if case.context <= (args.longest or case.context)]
    hardware = apart(measure_hardware)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        engine = Engine(values, Path(folder), args.loras, args.drafts, args.arguments)
        title = f"{args.model} in {args.weights}, with {args.loras} adapters and {args.drafts} "
        title += f"drafts, started in {time.perf_counter() - start:.0f} s. {hardware}"
        rows = [row(values, engine, case, hardware, args.rounds) for case in cases]
    report(["Step", "ms", "Floor, ms", "Share"], rows, title)


if __name__ == "__main__":
    main()
