"""Turns vLLM's completions into Tunix's `RolloutOutput`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tunix.rl.rollout.base_rollout import RolloutOutput

from maxtext_vllm.adapters.tunix.settings import returns_experts
from maxtext_vllm.adapters.tunix.tokens import RolloutTokens, whole_numbers
from maxtext_vllm.compat.tunix.routing import for_every_token

SCORING = {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}


def rollout_output(
    results: list[Any], options: dict[str, Any], rollout_config: Any, tokens: RolloutTokens
) -> RolloutOutput:
    rows = [result.prompt_token_ids for result in results]
    outputs = [result.outputs[0] for result in results]
    tokens.watch_for_pad([*rows, *(output.token_ids for output in outputs)])
    fields = {
        "text": [_text(output, options, tokens) for output in outputs],
        "tokens": [np.array(output.token_ids, np.int32) for output in outputs],
        "left_padded_prompt_tokens": tokens.left_padded(rows, rollout_config.max_prompt_length),
        "prompt_lengths": np.array(list(map(len, rows)), np.int32),
        **_scores(outputs, options["logprobs"]),
    }
    if returns_experts(rollout_config):
        fields["routed_experts"] = [
            for_every_token(output.routed_experts, len(row) + len(output.token_ids))
            for row, output in zip(rows, outputs, strict=True)
        ]
    return RolloutOutput(**{"logits": None, "logprobs": None} | fields)


def _text(output: Any, options: dict[str, Any], tokens: RolloutTokens) -> str:
    """Returns the text of all the tokens, as Tunix's rollouts do, or cut at a stop string."""
    text = tokens.decode(list(output.token_ids))
    if options["include_stop_str_in_output"] or not isinstance(output.stop_reason, str):
        return text
    # vLLM's text continues the prompt's, and so may have a space before its first word.
    return str(output.text if text.startswith(" ") else output.text.removeprefix(" "))


def chosen_logprobs(tokens: Sequence[int], logprobs: Sequence[Any]) -> np.ndarray:
    pairs = zip(tokens, logprobs, strict=True)
    return np.array([given[token].logprob for token, given in pairs], np.float32)


def completion_logprobs(
    prompt_tokens: jax.Array,
    completion_tokens: jax.Array,
    completion_mask: Any,
    pad_id: int,
    score: Callable[[list[list[int]]], list[Any]],
) -> jax.Array:
    """Returns each completion token's log-probability, and 0 for padding.

    `score` gives vLLM's result for each whole sequence, under the options in `SCORING`.
    """
    prompts = np.asarray(prompt_tokens)
    completions = np.asarray(completion_tokens)
    real = np.asarray(completions != pad_id if completion_mask is None else completion_mask, bool)
    rows = [
        whole_numbers(np.concatenate([prompt[prompt != pad_id], completion[kept]]))
        for prompt, completion, kept in zip(prompts, completions, real, strict=True)
    ]
    logps = np.zeros(completions.shape, np.float32)
    for index, result in enumerate(score(rows)):
        first = len(rows[index]) - real[index].sum()
        logps[index, real[index]] = chosen_logprobs(
            rows[index][first:], result.prompt_logprobs[first:]
        )
    return jnp.asarray(logps)


def _scores(outputs: list[Any], best: int | None) -> dict[str, list[np.ndarray]]:
    if best is None:
        return {}
    scores = {"logprobs": [chosen_logprobs(each.token_ids, each.logprobs) for each in outputs]}
    if best > 1:
        ranked = [
            np.array(
                [sorted((-v.logprob, t) for t, v in step.items())[:best] for step in o.logprobs]
            )
            for o in outputs
        ]
        scores["topk_token_ids"] = [each[..., 1].astype(np.int32) for each in ranked]
        scores["topk_logprobs"] = [-each[..., 0].astype(np.float32) for each in ranked]
    return scores
