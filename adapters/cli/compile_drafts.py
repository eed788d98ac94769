"""What `--speculative-config` adds to `maxtext-vllm compile`."""

import argparse
import dataclasses
from typing import Literal

import pydantic

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.families.draft_heads import eagle3_config, mtp_config
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.runtime.drafts.draft_runner import (
    check_draft_model,
    draft_runner,
    keeps_every_page,
)
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import expected_layouts


class _Flag(pydantic.BaseModel, extra="forbid"):
    method: Literal["ngram", "draft_model", "eagle3", "mtp"]
    num_speculative_tokens: pydantic.PositiveInt
    model: str | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None


@dataclasses.dataclass(frozen=True)
class Drafts:
    """The number of drafts for each sequence, and the model that makes them, if one does."""

    count: int = 0
    config: ModelConfig | None = None
    files: ModelFiles | None = None

    @classmethod
    def asked_for(cls, args: argparse.Namespace, target: ModelConfig, settings: Config) -> "Drafts":
        if args.speculative_config is None:
            return cls()
        try:
            flag = _Flag.model_validate_json(args.speculative_config)
        except pydantic.ValidationError as error:
            faults = (" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
            raise ConfigError(f"--speculative-config: {'; '.join(faults)}.") from None
        if flag.method == "ngram":
            return cls(flag.num_speculative_tokens)
        if not flag.model and flag.method != "mtp":
            raise ConfigError(f'--speculative-config needs a "model" for {flag.method}.')
        files = ModelFiles(flag.model or args.model, token=settings.token)
        if flag.method == "eagle3":
            config = eagle3_config(files.config(), target)
        elif flag.method == "mtp":
            config = mtp_config(read_config(files.config()), target)
        else:
            config = read_config(files.config())
            check_draft_model(config)
        return cls(flag.num_speculative_tokens, config, files)

    def target_limits(self, limits: Limits, target: ModelConfig) -> Limits:
        if not self.config:
            return limits
        head = self.config.vocab.draft_head
        taps = head.taps if head else ()
        groups = keeps_every_page(target)
        return dataclasses.replace(limits, cache_groups=groups, taps=taps, max_drafts=self.count)

    def abstract_runner(self, target: ModelRunner) -> tuple[ModelRunner | None, int]:
        """Returns the drafter's runner, if any, and the bytes of its own weights on each device.

        An MTP layer borrows the target's embedding and head, which are not counted.
        """
        if not (self.config and self.files):
            return None, 0
        head = self.config.vocab.draft_head
        longest = target.limits.max_length if head else self.config.max_positions
        runner = draft_runner(self.config, target, longest)
        scheme = read_scheme(self.files.config())
        layouts = expected_layouts(self.config, scheme) if scheme else {}
        runner.weights.update(runner.preparer.abstract(runner.dtype, layouts))
        if not head or head.kind != "mtp":
            return runner, runner.weights.nbytes
        borrowed = {EMBEDDING, HEAD} & target.weights.outer.keys()
        runner.weights.free(borrowed)
        own_bytes = runner.weights.nbytes
        runner.weights.update({name: target.weights.outer[name] for name in borrowed})
        return runner, own_bytes
