"""The weights of the drafter that `--speculative-config` names, and a runner for them."""

from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.config.speculative_flags import draft_files
from maxtext_vllm.config import Config
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.runtime.drafts.draft_runner import check_draft_model, draft_runner
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.source import Source
from maxtext_vllm.weights.draft_heads import open_eagle3, open_mtp
from maxtext_vllm.weights.load import open_weights


def open_draft(vllm_config: VllmConfig, target: ModelConfig) -> Source | None:
    config = vllm_config.speculative_config
    if (files := draft_files(vllm_config)) is None:
        return None
    if config.method != "draft_model":
        return (open_mtp if config.method == "mtp" else open_eagle3)(files, target)
    source = open_weights(files.config(), files, Config())
    check_draft_model(source.config)
    return source


def load_draft(vllm_config: VllmConfig, source: Source, target: ModelRunner) -> ModelRunner:
    if source.config.vocab.draft_head:
        return draft_runner(source, target, target.limits.max_length)
    longest = vllm_config.speculative_config.draft_model_config.max_model_len
    return draft_runner(source, target, longest, progress=vllm_config.load_config.use_tqdm_on_load)
