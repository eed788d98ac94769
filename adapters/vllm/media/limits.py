"""The room that an engine needs for images and prompt embeddings."""

from vllm.config import VllmConfig

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.vision.architecture import MediaConfig, TowerConfig
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.runtime.media.embeddings import MediaLimits


def media_limits(
    vllm_config: VllmConfig, config: ModelConfig, tower: TowerConfig | None
) -> MediaLimits | None:
    takes_embeddings = vllm_config.model_config.enable_prompt_embeds
    if takes_embeddings and (config.vocab.layer_inputs or config.reads_token_ids):
        raise ConfigError(
            "This model's layers read each token's id, which prompt embeddings lack. Drop "
            "--enable-prompt-embeds."
        )
    if tower is None:
        return MediaLimits(MediaConfig(config.vocab.embed_dim)) if takes_embeddings else None
    # Not at the top: an engine for text never needs them.
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    budget = MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
    longest = tower.tile_tokens or max(budget.mm_max_toks_per_item.values())
    longest = min(longest, vllm_config.model_config.max_model_len)
    if tower.media.two_way:
        _require_whole_frames(vllm_config, longest)
    return MediaLimits(tower.media, tower, budget.encoder_cache_size, longest)


def trainers_limits(vllm_config: VllmConfig, images: ImageTable) -> MediaLimits:
    """Returns the limits of a rollout's engine, which has no tower of its own."""
    longest = min(images.longest_frame, vllm_config.model_config.max_model_len)
    if images.config.two_way:
        _require_whole_frames(vllm_config, longest)
    return MediaLimits(images.config, longest_frame=longest, images=images)


def _require_whole_frames(vllm_config: VllmConfig, longest: int) -> None:
    scheduler = vllm_config.scheduler_config
    drafts = vllm_config.speculative_config
    needs = {
        "max_num_batched_tokens": longest
        + (drafts.max_num_new_slots_for_drafting if drafts else 0),
        "max_num_scheduled_tokens": longest,
        "long_prefill_token_threshold": longest,
    }
    for name, least in needs.items():
        if (getattr(scheduler, name) or least) < least:
            raise ConfigError(
                f"This model's images have up to {longest} tokens that see each other, and so must "
                f"share a step. Raise --{name.replace('_', '-')} to {least}, or add "
                "--language-model-only."
            )
