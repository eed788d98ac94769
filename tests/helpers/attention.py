"""Attention as it is defined."""

import numpy as np

from maxtext_vllm.runtime.batching import pack, padded


def forward_batch(chunks, num_tokens, num_sequences, width):
    rows = [chunk.pages for chunk in chunks] + [[]] * (num_sequences - len(chunks))
    tables = np.stack([padded(pages, width) for pages in rows])
    return pack(chunks, num_tokens, num_sequences)._replace(block_tables=tables)


def by_definition(config, q, k, v, sinks, last_visible=None):
    """One whole sequence, in float64."""
    q, k, v = (np.repeat(x.astype(float), config.heads // x.shape[1], axis=1) for x in (q, k, v))
    scores = np.einsum("qhd,shd->hqs", q, k) * config.query_scale
    if config.soft_cap:
        scores = config.soft_cap * np.tanh(scores / config.soft_cap)
    age = np.arange(len(q))[:, None] - np.arange(len(q))
    seen = age >= 0 if last_visible is None else np.arange(len(q)) <= last_visible[:, None]
    weights = np.exp(scores) * (seen & (age < (config.window or len(q))))
    if config.chunk:
        chunks = np.arange(len(q)) // config.chunk
        weights *= chunks[:, None] == chunks
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hqs,shd->qhd", weights / total, v)
