"""The weights of the drafter that `--speculative-config` names, and a runner for them."""

from vllm.config import VllmConfig

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.source import Source
from maxtext_vllm.weights.draft_heads import open_eagle3, open_mtp
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights


def open_draft(vllm_config: VllmConfig, target: ModelConfig) -> Source | None:
    """None where drafts need no weights."""
    config = vllm_config.speculative_config
    if config is None or config.method == "ngram":
        return None
    model = vllm_config.model_config
    revision = config.revision or (model.revision if config.model == model.model else None)
    files = ModelFiles(config.model, revision, model.hf_token, vllm_config.load_config.download_dir)
    if config.method != "draft_model":
        return (open_mtp if config.method == "mtp" else open_eagle3)(files, target)
    source = open_weights(files.config(), files, Config())
    if source.config.delta_net:
        raise ConfigError("A draft model cannot have recurrent layers. Choose another, or ngram.")
    return source


def load_draft(vllm_config: VllmConfig, source: Source, target: ModelRunner) -> ModelRunner:
    """It has the target's mesh, dtype and pages. A head is quantized as the target is."""
    longest = target.limits.max_length
    settings = target.preparer.settings
    is_head = source.config.vocab.draft_head is not None
    if not is_head:
        longest = min(longest, vllm_config.speculative_config.draft_model_config.max_model_len)
        settings = Config(dtype=settings.dtype)
    layout = target.kv_cache.layout
    limits = Limits(
        max_length=longest,
        max_sequences=target.limits.max_sequences,
        max_tokens=target.limits.max_tokens,
        page_size=layout.groups[layout.full_group].page_size,
    )
    progress = vllm_config.load_config.use_tqdm_on_load and not is_head
    return ModelRunner.build(source, target.plan.mesh, limits, settings, progress=progress)
