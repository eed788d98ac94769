"""Weight sync beside a plain copy, and `MaxTextRollout` beside Tunix's own sampler. In float32.

With `--threads`: 16 threads with one prompt each, beside one call with all 16.
"""

import argparse
import concurrent.futures
import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from transformers import AutoTokenizer
from tunix.rl.rollout.base_rollout import RolloutConfig

from benchmarks import workloads
from benchmarks.common import MODEL, in_turn, median_times, report, timed
from benchmarks.workloads import NEW_TOKENS, Workload
from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter, load_model

ROLLOUT = workloads.WORKLOADS["rollout"]
BATCH = workloads.WORKLOADS["batch"]


def threads_beside_one_call(rounds: int) -> None:
    actor = TunixMaxTextAdapter(load_model(MODEL, dtype="float32"))
    config = RolloutConfig(
        max_tokens_to_generate=NEW_TOKENS,
        max_prompt_length=BATCH.length,
        temperature=0.0,
        return_logprobs=True,
        rollout_vllm_sampling_kwargs={"ignore_eos": True},
    )
    rollout = MaxTextRollout(actor, AutoTokenizer.from_pretrained(MODEL), None, config, pad_id=-1)
    prompts = np.random.default_rng(0).integers(100, 30_000, (BATCH.prompts, BATCH.length))
    texts = set()

    def generate(rows: np.ndarray) -> list[str]:
        return list(rollout.generate(None, config, prompt_token_ids=rows).text)

    def from_threads(rows: np.ndarray) -> list[str]:
        with concurrent.futures.ThreadPoolExecutor(len(rows)) as pool:
            return [text for (text,) in pool.map(generate, rows[:, None])]

    def seconds(run: Callable[[np.ndarray], list[str]]) -> float:
        rollout.update_params(nnx.state(actor, nnx.Param))  # It drops the prefix cache.
        return timed(lambda: texts.add(tuple(run(prompts))))

    cases = {"threads": lambda: seconds(from_threads), "call": lambda: seconds(generate)}
    threads, call = (times[1:] for times in in_turn(cases, rounds + 1).values())
    ratios = [first / second for first, second in zip(threads, call, strict=True)]
    row = [
        f"{statistics.median(threads):.2f}",
        f"{statistics.median(call):.2f}",
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        "yes" if len(texts) == 1 else "no",
    ]
    report([f"{BATCH.prompts} threads, s", "One call, s", "Ratio", "Same texts"], [row])


def sync_and_rollout() -> None:
    actor = TunixMaxTextAdapter(load_model(MODEL, dtype="float32"))
    config = RolloutConfig(
        max_tokens_to_generate=NEW_TOKENS,
        max_prompt_length=ROLLOUT.length,
        temperature=1.0,
        return_logprobs=True,
        rollout_vllm_sampling_kwargs={"ignore_eos": True},
    )
    rollout = MaxTextRollout(actor, AutoTokenizer.from_pretrained(MODEL), None, config, pad_id=-1)
    state = nnx.state(actor, nnx.Param)
    copy = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))
    cases = {
        "sync": lambda: rollout.update_params(state),
        "copy": lambda: jax.block_until_ready(copy(state)),
    }
    sync, plain = median_times(cases, 7).values()

    def ours(prompts: np.ndarray, workload: Workload) -> int:
        rows = np.repeat(prompts, workload.samples, axis=0)
        return sum(map(len, rollout.generate(None, config, prompt_token_ids=rows).tokens))

    engines = {"ours": ours, "theirs": workloads.through_tunix(MODEL)}
    rates = {name: functools.partial(workloads.rate, run, ROLLOUT) for name, run in engines.items()}
    fast, slow = (values[-1] for values in in_turn(rates, 2).values())  # The first compiles.
    rows = [
        [
            "sync, ms; a plain copy",
            f"{1e3 * sync:.0f}",
            f"{1e3 * plain:.0f}",
            f"{sync / plain:.2f}x",
        ],
        ["rollout, tokens/s; Tunix's sampler", f"{fast:.1f}", f"{slow:.1f}", f"{fast / slow:.2f}x"],
    ]
    report(["", "Ours", "Reference", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", action="store_true")
    parser.add_argument("--rounds", type=int, default=5, help="of --threads")
    args = parser.parse_args()
    if args.threads:
        threads_beside_one_call(args.rounds)
    else:
        sync_and_rollout()


if __name__ == "__main__":
    main()
