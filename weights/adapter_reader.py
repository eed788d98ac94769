"""Reads a LoRA adapter for a given base, in whichever format it is."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.source import Source
from maxtext_vllm.weights import orbax_adapter, peft_adapter
from maxtext_vllm.weights.adapter import Adapter
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.maxtext import MaxTextWeights
from maxtext_vllm.weights.orbax_files import open_checkpoint
from maxtext_vllm.weights.orbax_folders import is_checkpoint_folder


@dataclasses.dataclass(frozen=True)
class AdapterReader:
    """`config` is the base's, and `published` the same model in transformers' convention."""

    config: ModelConfig
    published: ModelConfig
    base_checkpoint: str | None
    settings: Config

    @classmethod
    def of(cls, base: Source, values: Mapping[str, Any], settings: Config) -> "AdapterReader":
        config = base.config
        published = config if config.convention == "huggingface" else read_config(values)
        checkpoint = base.path if isinstance(base, MaxTextWeights) else None
        return cls(config, published, checkpoint, settings)

    def read(self, location: str) -> Adapter:
        files = ModelFiles(location, token=self.settings.token)
        if "://" not in location and not is_checkpoint_folder(files.folder):
            return peft_adapter.read_adapter(files, self.published)
        checkpoint = open_checkpoint(location)
        if orbax_adapter.has_base(checkpoint) and str(checkpoint.path) != self.base_checkpoint:
            raise WeightsError(
                f"{checkpoint.path} holds a model's own weights, which would be left out. Give it "
                "as load_parameters_path too."
            )
        return orbax_adapter.read_adapter(
            checkpoint, self.config, self.settings, base_is_orbax=bool(self.base_checkpoint)
        )
