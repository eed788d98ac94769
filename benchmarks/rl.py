"""Weight sync beside a plain copy, and `MaxTextRollout` beside Tunix's own sampler. In float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from transformers import AutoTokenizer
from tunix.rl.rollout.base_rollout import RolloutConfig

from benchmarks import workloads
from benchmarks.common import MODEL, in_turn, median_times, report
from benchmarks.workloads import NEW_TOKENS, Workload
from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter, load_model

ROLLOUT = workloads.WORKLOADS["rollout"]


def main() -> None:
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


if __name__ == "__main__":
    main()
