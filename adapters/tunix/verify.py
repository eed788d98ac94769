"""Samples with the rollout, and scores the same tokens with the trainer."""

from typing import Any

import numpy as np
from flax import nnx
from tunix.rl import common
from tunix.rl.rollout.base_rollout import RolloutConfig

from maxtext_vllm.adapters.tunix.model import NO_TOKEN, TunixMaxTextAdapter
from maxtext_vllm.adapters.tunix.rollout import MaxTextRollout
from maxtext_vllm.config import Config
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.sharding import configured_mesh
from maxtext_vllm.utils.integers import cdiv

_PROMPTS = 2
_SAMPLES = 2


def log_ratios(actor: nnx.Module, output: Any, pad_id: int, config: Any) -> np.ndarray:
    """Returns each token's log-probability under Tunix's trainer, less the sampler's."""
    completions = np.full((len(output.tokens), config.max_tokens_to_generate), pad_id, np.int32)
    for row, tokens in zip(completions, output.tokens, strict=True):
        row[: len(tokens)] = tokens
    trainer = common.compute_per_token_logps(
        *nnx.split(actor),
        prompt_tokens=output.left_padded_prompt_tokens,
        completion_tokens=completions,
        pad_id=pad_id,
        eos_id=pad_id,
        temperature=config.temperature,
    )
    pairs = zip(np.asarray(trainer), output.logprobs, strict=True)
    return np.concatenate([ours[: len(theirs)] - theirs for ours, theirs in pairs])


def sample_and_score(model: Transformer, settings: Config, tokens: np.ndarray) -> np.ndarray:
    """Samples at temperature 1, and returns the samples' `log_ratios`.

    The prompts are up to half of `tokens`, and up to as many tokens are sampled.
    """
    half = len(tokens) // 2
    config = RolloutConfig(
        max_tokens_to_generate=half,
        max_prompt_length=half,
        kv_cache_size=len(tokens),
        temperature=1.0,
        seed=0,
        return_logprobs=True,
        rollout_vllm_kwargs={"enforce_eager": True},
    )
    actor = TunixMaxTextAdapter(model)
    rollout = MaxTextRollout(actor, None, configured_mesh(settings), config, config=settings)
    prompts = [tokens[: cdiv(half, n)].tolist() for n in range(1, _PROMPTS + 1)] * _SAMPLES
    output = rollout.generate(None, config, prompt_token_ids=prompts)
    return log_ratios(actor, output, NO_TOKEN, config)
