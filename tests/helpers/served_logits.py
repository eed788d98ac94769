"""Whole rows of logits, from a vLLM engine."""

import numpy as np

from tests.helpers.engines import generate
from tests.helpers.models import TOKENS

RAW = {"skip_tokenizer_init": True, "logprobs_mode": "raw_logits", "max_logprobs": -1}


def as_array(rows):
    return np.array([[row[token].logprob for token in range(len(row))] for row in rows])


def served_logits(llm):
    results = generate(llm, TOKENS, max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    return [
        as_array([*result.prompt_logprobs[1:], *result.outputs[0].logprobs]) for result in results
    ]
