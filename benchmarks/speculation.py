"""Tokens a second for one stream with each kind of draft, beside none. Prefill is included."""

import argparse
import functools
import inspect
import itertools
import multiprocessing
import statistics
import textwrap
from typing import Any, NamedTuple

from benchmarks.common import MODELS, in_turn, report, timed

_NGRAM = {"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 5}
DRAFTS = {
    "none": None,
    "ngram-5": {**_NGRAM, "num_speculative_tokens": 5},
    "ngram-7": {**_NGRAM, "num_speculative_tokens": 7},
    "135M": {"method": "draft_model", "model": MODELS[0], "num_speculative_tokens": 3},
}
TITLES = {
    "ngram-5": "5 n-gram drafts",
    "ngram-7": "7 n-gram drafts",
    "135M": "3 drafts from the 135M model",
}
NEW_TOKENS = 128
_PASSAGE = (
    "The harbour opens at six, when the first boats come in with the night's catch. Buyers walk "
    "along the quay with notebooks, and by seven the auction has begun in the old customs house. "
    "Most of the fish leaves by road before noon. What remains is sold at the market behind the "
    "church, where the stalls stay open until the light fails. In winter the fleet is smaller, and "
    "on days of heavy weather the auction does not take place at all. The town then mends its nets."
)


class Text(NamedTuple):
    question: str
    answer_starts: str = ""
    temperature: float = 0.0


def texts() -> dict[str, Text]:
    code = textwrap.dedent(inspect.getsource(textwrap.TextWrapper._fix_sentence_endings))
    rename = f"Rename `chunks` to `pieces`, and give the whole function:\n```python\n{code}```"
    return {
        "editing code": Text(rename, "```python\ndef _fix_sentence_endings(self, pieces):"),
        "editing prose": Text(f'Copy this, with "port" for "harbour":\n{_PASSAGE}', "The port"),
        "an explanation": Text("Explain in detail why the sky is blue, and why sunsets are red."),
        "a sampled story": Text("Write a long story about a lighthouse keeper.", temperature=1.0),
    }


def generate(llm: Any, text: Text, seed: int) -> tuple[float, list[int]]:
    from vllm import SamplingParams

    chat = [{"role": "user", "content": text.question}]
    prompt = llm.get_tokenizer().apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    params = SamplingParams(temperature=text.temperature, seed=seed, max_tokens=NEW_TOKENS)
    llm.reset_prefix_cache()
    results: list[Any] = []
    seconds = timed(
        lambda: results.extend(llm.generate(prompt + text.answer_starts, params, use_tqdm=False))
    )
    return seconds, list(results[0].outputs[0].token_ids)


def race(engines: dict[str, Any], text: Text, rounds: int) -> list[str]:
    """The first engine's rate, each other's over it, and whether their tokens were the same."""
    tokens: dict[str, list[list[int]]] = {name: [] for name in engines}

    def rate(name: str) -> float:
        seconds, generated = generate(engines[name], text, seed=len(tokens[name]))
        tokens[name].append(generated)
        return len(generated) / seconds

    cases = {name: functools.partial(rate, name) for name in engines}
    plain, *others = in_turn(cases, rounds).values()
    cells = [f"{statistics.median(plain):.1f}"]
    for rates in others:
        ratios = [ours / theirs for ours, theirs in zip(rates, plain, strict=True)]
        cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
    same = all(a == b for a, b in itertools.pairwise(tokens.values()))
    return [*cells, "yes" if same else "no"]


def main() -> None:
    from vllm import LLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--drafts", nargs="+", choices=[*DRAFTS][1:], default=[*DRAFTS][1:])
    args = parser.parse_args()
    limits = {"max_model_len": 1024, "max_num_seqs": 4}
    engines = {
        name: LLM(MODELS[1], speculative_config=DRAFTS[name], **limits)
        for name in ["none", *args.drafts]
    }
    rows = [[name, *race(engines, text, args.rounds)] for name, text in texts().items()]
    report(["Text", "No drafts, tokens/s", *map(TITLES.get, args.drafts), "Same tokens"], rows)
    for process in multiprocessing.active_children():  # vLLM's, which this one's end would await.
        process.terminate()


if __name__ == "__main__":
    main()
