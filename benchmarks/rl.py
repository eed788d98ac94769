"""Weight sync beside a plain copy, and `MaxTextRollout` beside Tunix's own sampler. In float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from transformers import AutoTokenizer
from tunix.generate import sampler
from tunix.models.llama3 import model as llama
from tunix.rl.rollout.base_rollout import RolloutConfig

from benchmarks import workloads
from benchmarks.common import MODEL, in_turn, median_times, report
from benchmarks.workloads import NEW_TOKENS, Generate, Workload
from maxtext_vllm import MaxTextRollout, TunixMaxTextAdapter, load_model
from maxtext_vllm.weights.hub import ModelFiles

ROLLOUT = workloads.WORKLOADS["rollout"]


def through_tunix(model: str) -> Generate:
    """Tunix's Llama with random weights of the model's shapes, and an end token it never gives."""
    values = ModelFiles(model).config()
    config = llama.ModelConfig(
        num_layers=values["num_hidden_layers"],
        vocab_size=values["vocab_size"],
        embed_dim=values["hidden_size"],
        hidden_dim=values["intermediate_size"],
        num_heads=values["num_attention_heads"],
        head_dim=values["hidden_size"] // values["num_attention_heads"],
        num_kv_heads=values["num_key_value_heads"],
        rope_theta=values["rope_theta"],
        norm_eps=values["rms_norm_eps"],
        weight_tying=True,
    )
    with jax.set_mesh(jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))):
        transformer = llama.Llama3(config, rngs=nnx.Rngs(0))
    tokenizer = AutoTokenizer.from_pretrained(model)

    @functools.cache
    def for_length(length: int) -> Any:
        sizes = config.num_layers, config.num_kv_heads, config.head_dim
        cache = sampler.CacheConfig(length + NEW_TOKENS, *sizes)
        return sampler.Sampler(transformer, tokenizer, cache)

    def generate(prompts: np.ndarray, workload: Workload) -> int:
        output = for_length(workload.length)(
            prompt_token_ids=np.repeat(prompts, workload.samples, axis=0),
            max_generation_steps=NEW_TOKENS,
            max_prompt_length=workload.length,
            eos_tokens=[-1],
            **({"temperature": 1.0, "top_p": 1.0, "seed": 0} if workload.temperature else {}),
        )
        return sum(map(len, output.tokens))

    return generate


def main() -> None:
    actor = TunixMaxTextAdapter(load_model(MODEL, dtype="float32"))
    config = RolloutConfig(
        max_tokens_to_generate=NEW_TOKENS,
        max_prompt_length=ROLLOUT.length,
        temperature=1.0,
        return_logprobs=True,
        rollout_vllm_sampling_kwargs={"stop_token_ids": []},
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

    engines = {"ours": ours, "theirs": through_tunix(MODEL)}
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
