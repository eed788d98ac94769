"""A runner for a draft model or head, beside its target's."""

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.source import Source


def keeps_every_page(config: ModelConfig) -> bool:
    """Returns whether the model has a full-attention layer, whose cache group keeps every page.

    A model with none keeps every page only if all its layers are in one group.
    """
    mixers = (layer.attention for layer in config.layers)
    return any(each.cache_spec().kind == "full" or each.keeps_entries_apart for each in mixers)


def check_draft_model(config: ModelConfig) -> None:
    if config.delta_net:
        raise ConfigError("A draft model cannot have recurrent layers. Choose another, or ngram.")


def draft_runner(
    source: Source | ModelConfig, target: ModelRunner, max_length: int, *, progress: bool = False
) -> ModelRunner:
    """Builds a drafter's runner, with the target's mesh, dtype and page size.

    A draft head is quantized as the target is. On an accelerator a drafter starts before the host
    knows how many drafts were rejected, and so takes rewinds.
    """
    config = source if isinstance(source, ModelConfig) else source.config
    settings = target.preparer.settings
    if not config.vocab.draft_head:
        settings = Config(dtype=settings.dtype)
    elif settings.quantize_activations and not settings.quantization:  # The head may be floats.
        settings = settings.model_copy(update={"quantize_activations": None})
    groups = target.plan.attention_groups
    if ShardingPlan.of(config, target.plan.mesh, groups > 1).attention_groups != groups:
        raise ConfigError(
            f"With enable_dp_attention the model's KV cache is in {groups} groups, and the "
            "drafter's KV heads give another number. Use ngram, or drop enable_dp_attention."
        )
    layout = target.kv_cache.layout
    limits = Limits(
        max_length=min(max_length, target.limits.max_length),
        max_sequences=target.limits.max_sequences,
        max_tokens=target.limits.max_tokens,
        page_size=layout.groups[layout.full_group].page_size,
        dp_attention=groups > 1,
        max_drafts=target.limits.max_drafts,
        rewinds=target.backend.fuses_step,
        uncut_tokens=target.token_buckets.largest if config.vocab.draft_head else 0,
    )
    return ModelRunner.build(source, target.plan.mesh, limits, settings, progress=progress)
