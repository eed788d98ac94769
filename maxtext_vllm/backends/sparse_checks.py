"""Compares a back end's kernels for sparse attention with their plain twins, on the device."""

import dataclasses
import functools
from typing import Any

import numpy as np

from maxtext_vllm.backends.paged import stored_dtype, token_shape
from maxtext_vllm.backends.self_check import SelfCheck
from maxtext_vllm.backends.sparse import Region, SparsePages, token_width
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

_KEYS = 300


def indexer(check: SelfCheck, config: AttentionConfig, pages: SparsePages) -> None:
    if config.indexer and (region := pages.regions(config).get("index keys")):
        top_keys(check, config.indexer.top_k, config.indexer.heads, region)


@functools.cache
def top_keys(check: SelfCheck, top_k: int, heads: int, region: Region) -> None:
    """The operands are small integers, so the scores are exact in any order, and many are equal."""
    random = np.random.default_rng(0)
    line = check.backend.sparse_pages(region.page_size, None).line
    lengths = np.array([2 * top_k + 70, top_k // 2 + 3], np.int32) * region.stride
    columns = cdiv(int(lengths[0]), region.page_size)
    tables = random.permutation(2 * columns).astype(np.int32).reshape(2, columns)
    region = region._replace(table_page_size=region.page_size, apart=False)

    def integers(*shape: int) -> Any:
        return random.integers(-1, 2, shape, np.int8).astype(check.dtype)

    lines = integers(tables.size * region.page_lines, line).view(stored_dtype(check.dtype))
    queries = IndexQueries(integers(8, heads, region.width), integers(8, heads).astype(np.float32))
    positions = np.r_[lengths[0] - 5 : lengths[0], lengths[1] - 1, 0, 0].astype(np.int32)
    starts = np.array([0, 5, 6], np.int32)
    batch = ForwardBatch(positions, positions, starts, lengths, tables)  # type: ignore[arg-type]

    def chosen(backend: Any) -> np.ndarray:
        def choose(queries: IndexQueries, lines: Any, batch: ForwardBatch) -> Any:
            return backend.top_keys(top_k, queries, lines, region, batch)

        return np.sort(check.run(choose, queries, lines, batch))

    if not np.array_equal(chosen(check.backend), chosen(check.plain)):
        raise check.failure("indexer chooses other keys than plain XLA's")


@functools.cache
def sparse_attention(check: SelfCheck, config: AttentionConfig) -> None:
    """A short step splits each list among programs, and a long one does not."""
    random = np.random.default_rng(0)
    dim = token_shape(config)[2]
    config = dataclasses.replace(config, query_scale=dim**-0.5)
    line = check.backend.sparse_pages(1, None).line
    span = cdiv(token_width(config), line)
    lines = check.random(0, _KEYS * span, line).view(stored_dtype(check.dtype))
    sinks = check.random(1, config.heads).astype(np.float32) if config.sinks else None
    for tokens, keys in (2, _KEYS), (8, 70):
        addresses = span * random.integers(0, _KEYS, (tokens, keys), np.int32)
        addresses[random.random(addresses.shape) < 0.2] = -1
        operands = check.random(2, tokens, config.heads, dim), lines, addresses, sinks
        ours, plain = (
            check.run(functools.partial(backend.sparse_attention, config), *operands)
            for backend in (check.backend, check.plain)
        )
        check.require_close("sparse attention", ours, plain)
