"""The four workloads, with fresh random prompts each time so that no cache flatters anyone."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import timed
from maxtext_vllm.weights.hub import ModelFiles

NEW_TOKENS = 64
_seeds = itertools.count()


class Workload(NamedTuple):
    prompts: int
    length: int
    samples: int = 1

    @property
    def temperature(self) -> float:
        return 1.0 if self.samples > 1 else 0.0


WORKLOADS = {
    "single": Workload(1, 128),
    "batch": Workload(16, 128),
    "batch-x10": Workload(160, 128),
    "long": Workload(1, 1024),
    "rollout": Workload(1, 256, samples=32),
}
WARM_UP = Workload(1, 8)

type Generate = Callable[[np.ndarray, Workload], int]
"""Runs the prompts, and gives the number of tokens that it generated."""


def rate(generate: Generate, workload: Workload, clock: Callable[..., float] = timed) -> float:
    """Output tokens a second, prefill included."""
    prompts = np.random.default_rng(next(_seeds)).integers(100, 30_000, workload[:2])
    counts = []
    seconds = clock(lambda: counts.append(generate(prompts, workload)))
    assert counts == [workload.prompts * workload.samples * NEW_TOKENS], counts
    return counts[0] / seconds


def through_vllm(model: str, **maxtext_config: Any) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(model, additional_config={"maxtext_config": maxtext_config})

    def generate(prompts: np.ndarray, workload: Workload) -> int:
        params = SamplingParams(
            n=workload.samples,
            temperature=workload.temperature,
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
        )
        results = llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts.tolist()], params, use_tqdm=False
        )
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return generate


def through_maxengine(model: str) -> Generate:
    from maxtext_vllm import MaxEngine, initialize

    engine = MaxEngine(initialize(hf_model_name=model, per_device_batch_size=32))
    _, params, _ = engine.aot_compile(engine.load_params())

    def generate(prompts: np.ndarray, workload: Workload) -> int:
        state, count = engine.init_decode_state(), 0
        sampling = {"algorithm": "weighted"} if workload.temperature else {}
        for prompt in prompts:
            given = {"params": params, "padded_tokens": prompt, "true_length": len(prompt)}
            prefix, _ = engine.prefill_multisampling(
                num_samples=workload.samples, **given, **sampling
            )
            state = engine.bulk_insert(prefix, state, range(count, count + workload.samples))
            count += workload.samples
        for _ in range(NEW_TOKENS - 1):
            state, result = engine.generate(params, state, **sampling)
            count += int(result.data[:, 1].sum())
        return count

    return generate


def through_transformers(model: str) -> Generate:
    import torch
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(prompts: np.ndarray, workload: Workload) -> int:
        ids = torch.from_numpy(prompts)
        sampling = (
            {"top_k": 0, "num_return_sequences": workload.samples} if workload.temperature else {}
        )
        output = loaded.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=NEW_TOKENS,
            min_new_tokens=NEW_TOKENS,
            do_sample=bool(workload.temperature),
            **sampling,
        )
        return int(output[:, workload.length :].numel())

    return generate


def tunix_llama(model: str) -> Any:
    """Tunix's Llama with random weights of the model's shapes."""
    import jax
    from flax import nnx
    from tunix.models.llama3 import model as llama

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
        return llama.Llama3(config, rngs=nnx.Rngs(0))


def through_tunix(model: str) -> Generate:
    """Tunix's Llama, and an end token that it never gives."""
    from transformers import AutoTokenizer
    from tunix.generate import sampler

    transformer = tunix_llama(model)
    config = transformer.config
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
