"""Our cache groups, as vLLM's scheduler is told of them.

vLLM only hands out page numbers, and we lay out the memory. So each group is described as one
layer, whose page is as large as all that a number costs.
"""

import logging
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheSpec,
    MambaSpec,
    SlidingWindowSpec,
)

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.kv_cache.cache_layout import CacheGroup
from maxtext_vllm.runtime.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_NULL_PAGE = 0
# With or without prefix caching. In its other mode vLLM sizes the cache for one state a sequence,
# and yet admits a prompt only if there is room for a state in each of its pages.
_STATE_MODE = "align"


def prepare_scheduler(vllm_config: VllmConfig, executor: ModelRunner) -> None:
    """Checks and adjusts the scheduler's config for a model with recurrent layers.

    vLLM would find these settings in a model's class. This process has yet to make its scheduler.
    """
    cache = vllm_config.cache_config
    scheduler = vllm_config.scheduler_config
    if not executor.config.delta_net:
        return
    if scheduler.disable_hybrid_kv_cache_manager:
        raise ConfigError(
            "A model with recurrent layers needs cache groups. Drop "
            "--disable-hybrid-kv-cache-manager."
        )
    if cache.enable_prefix_caching and not scheduler.enable_chunked_prefill:
        raise ConfigError(
            "With recurrent layers, prefix caching needs chunked prefill. Drop "
            "--no-enable-chunked-prefill, or add --no-enable-prefix-caching."
        )
    _refuse_state_flags(vllm_config)
    logger.info("A page has %d tokens, so that a recurrent state fits in one.", executor.page_size)
    cache.mamba_cache_mode = _STATE_MODE
    # vLLM holds tokens back for a draft model, and would wait forever for room for a whole page.
    if speculative := vllm_config.speculative_config:
        room = scheduler.max_num_batched_tokens - speculative.max_num_new_slots_for_drafting
        scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, room)
    # A state is kept only where a step ends. On a CPU a step that ends at every page is no slower.
    if cache.enable_prefix_caching and executor.plan.on_cpu:
        scheduler.long_prefill_token_threshold = (
            scheduler.long_prefill_token_threshold or executor.page_size
        )


def count_every_groups_pages(cache: Any, executor: ModelRunner) -> None:
    """Scales the size of the KV cache that vLLM reports by the number of attention groups.

    vLLM has sized one group's pages, and so has checked that a sequence fits there.
    """
    if (groups := executor.plan.attention_groups) == 1:
        return
    cache.num_gpu_blocks *= groups
    cache.kv_cache_size_tokens *= groups
    cache.kv_cache_max_concurrency *= groups
    tokens = f"{cache.kv_cache_size_tokens:,}"
    logger.info(
        "Each of %d attention groups has such a KV cache: %s tokens in all.", groups, tokens
    )


def _refuse_state_flags(vllm_config: VllmConfig) -> None:
    """Refuses the flags that would change how a recurrent state is kept.

    For any other model they mean nothing.
    """
    cache = vllm_config.cache_config
    rounds_at_random = vllm_config.mamba_config.enable_stochastic_rounding
    given = {
        "--mamba-block-size": cache.mamba_block_size is not None,
        "--mamba-cache-dtype": cache.mamba_cache_dtype != "auto",
        "--mamba-ssm-cache-dtype": cache.mamba_ssm_cache_dtype not in ("auto", "float32"),
        "--enable-mamba-cache-stochastic-rounding": rounds_at_random,
        "--use-replayssm": cache.use_replayssm,
    }
    if refused := [flag for flag, is_given in given.items() if is_given]:
        raise ConfigError(
            f"maxtext-vllm does not implement {refused[0]}. Drop it: a recurrent state is float32, "
            "and is kept at the ends of pages."
        )


def cache_specs(executor: ModelRunner, draft: ModelRunner | None = None) -> dict[str, KVCacheSpec]:
    page_bytes = sum(runner.kv_cache.page_bytes for runner in (executor, draft) if runner)
    layout = executor.kv_cache.layout
    return {_name(group): _spec(group, page_bytes) for group in layout.groups}


def _name(group: CacheGroup) -> str:
    return f"layers.{group.layers[0]}.{group.spec.kind}"


def _spec(group: CacheGroup, page_bytes: int) -> KVCacheSpec:
    kind, size = group.spec
    if kind == "state":
        return MambaSpec(
            block_size=group.page_size,
            shapes=((page_bytes,),),
            dtypes=(torch.uint8,),
            mamba_cache_mode=_STATE_MODE,
        )
    page = {
        "block_size": group.page_size,
        "num_kv_heads": 1,
        "head_size": page_bytes // group.page_size,
        "head_size_v": 0,
        "dtype": torch.uint8,
        "page_size_padded": page_bytes if page_bytes % group.page_size else None,
    }
    if kind == "full":
        return FullAttentionSpec(**page)
    # If chunks may start inside a page, vLLM reports prefix hits whose pages it has freed. A window
    # of the same size keeps all that a chunk needs.
    if kind == "chunk" and size % group.page_size == 0:
        return ChunkedLocalAttentionSpec(**page, attention_chunk_size=size)
    return SlidingWindowSpec(**page, sliding_window=size)


class PageLists:
    """Keeps a request's list of pages for each of our groups, from vLLM's for each of its own."""

    def __init__(self, executor: ModelRunner, config: KVCacheConfig) -> None:
        theirs = {
            (*group.layer_names, group.kv_cache_spec.block_size): index
            for index, group in enumerate(config.kv_cache_groups)
        }
        groups = executor.kv_cache.layout.groups
        # A KeyError here would be vLLM's merging groups, whose layers share their memory.
        self.places = [theirs[_name(group), group.page_size] for group in groups]
        self._recurrent = [group.spec.kind == "state" for group in groups]

    def empty(self) -> tuple[list[int], ...]:
        return tuple([] for _ in self.places)

    def extend(self, tables: tuple[list[int], ...], block_ids: tuple[list[int], ...]) -> None:
        for table, place, recurrent in zip(tables, self.places, self._recurrent, strict=True):
            table += _without_gaps(block_ids[place]) if recurrent else block_ids[place]


def _without_gaps(pages: list[int]) -> list[int]:
    """Returns a recurrent state's pages, with each null page replaced by the next real one.

    A state has a page only where vLLM's step ends. A pass that ends sooner takes the next.
    """
    filled = list(pages)
    for index in reversed(range(len(filled) - 1)):
        if filled[index] == _NULL_PAGE:
            filled[index] = filled[index + 1]
    return filled
