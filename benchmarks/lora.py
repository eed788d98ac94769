"""A batch in which two adapters and the base take turns, beside one on the base alone."""

import argparse
import functools
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import MODEL, in_turn, report, timed
from maxtext_vllm.adapters.vllm.decode import running_engine

RANK = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 64


def random_adapter(folder: Path, seed: int) -> str:
    """On every projection of every layer."""
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(folder / str(seed))
    return str(folder / str(seed))


def rate(llm: Any, adapters: list[Any], rng: np.random.Generator) -> float:
    from vllm import SamplingParams

    rows = rng.integers(100, 30_000, (len(adapters), PROMPT_TOKENS)).tolist()
    prompts = [{"prompt_token_ids": row} for row in rows]
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    seconds = timed(lambda: llm.generate(prompts, params, lora_request=adapters, use_tqdm=False))
    return len(adapters) * NEW_TOKENS / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    arguments = {"model": MODEL, "max_model_len": 256, "max_num_seqs": 24, "enforce_eager": True}
    arguments |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": RANK}
    rng = np.random.default_rng(0)
    rows = []
    with tempfile.TemporaryDirectory() as folder, running_engine(arguments) as llm:
        from vllm.lora.request import LoRARequest

        adapters = [LoRARequest(str(n), n, random_adapter(Path(folder), n)) for n in (1, 2)]
        for count in 3, 24:
            mixed = list(itertools.islice(itertools.cycle([*adapters, None]), count))
            batches = {"mixed": mixed, "base": [None] * count}
            cases = {
                name: functools.partial(rate, llm, each, rng) for name, each in batches.items()
            }
            ours, base = (rates[1:] for rates in in_turn(cases, rounds + 1).values())
            ratios = [first / second for first, second in zip(ours, base, strict=True)]
            medians = (f"{statistics.median(rates):.1f}" for rates in (ours, base))
            ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
            rows.append([count, *medians, ratio])
    report(["Sequences", "With adapters, tokens/s", "Base alone", "Ratio"], rows)


if __name__ == "__main__":
    main()
