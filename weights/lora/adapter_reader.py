"""Reads a LoRA adapter in whichever format it is, and checks that it is for the given base."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import Source
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.lora import orbax_adapter, peft_adapter
from maxtext_vllm.weights.lora.adapter import (
    MERGED_ADAPTERS,
    Adapter,
    Merged,
    changed_weights,
    untied,
)
from maxtext_vllm.weights.maxtext import conventions
from maxtext_vllm.weights.maxtext.checkpoint import MaxTextWeights
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint, open_checkpoint
from maxtext_vllm.weights.maxtext.orbax_folders import is_checkpoint_folder
from maxtext_vllm.weights.maxtext.refold import folds
from maxtext_vllm.weights.maxtext.run_record import RunRecord, weights_digest
from maxtext_vllm.weights.maxtext.stacking import is_scanned


def is_peft(files: ModelFiles) -> bool:
    """Returns whether an adapter is in PEFT's format, and not a run's Orbax checkpoint."""
    return "://" not in str(files) and not is_checkpoint_folder(files.folder)


def merged_adapters(source: Source, values: Mapping[str, Any]) -> list[str]:
    """Returns the identity of each adapter that the weights are known to hold."""
    if not isinstance(source, Merged):
        return list(values.get(MERGED_ADAPTERS, ()))
    return [*merged_adapters(source.base, values), _identity(source.adapter, values)]


def _identity(adapter: Adapter, values: Mapping[str, Any]) -> str:
    return adapter.refolded(read_config(values)).digest_of_factors


class AdapterReader:
    """Reads adapters for one base model. `values` is the base's config.json."""

    def __init__(self, base: Source, values: Mapping[str, Any], settings: Config) -> None:
        self._base = base
        self._values = values
        self._settings = settings
        self._config = config = base.config
        self._published = config if config.convention == "huggingface" else read_config(values)
        if not config.vocab.tied:
            self._published = untied(self._published)
        self._merged = merged_adapters(base, values)
        self._digest = functools.cache(functools.partial(weights_digest, base))
        self._beside = None
        while isinstance(base, Merged):
            self._beside = base.adapter.location if base.is_beside_base else None
            base = base.base
        self._checkpoint = base.path if isinstance(base, MaxTextWeights) else None

    def read(self, location: str) -> Adapter:
        files = ModelFiles(location, token=self._settings.token)
        if is_peft(files):
            self.require_no_adapter_beside()
            adapter = peft_adapter.read_adapter(files, self._published)
        else:
            adapter = self._read_run(open_checkpoint(location))
        if self._merged and _identity(adapter, self._values) in self._merged:
            raise WeightsError(
                f"{location} is already merged into these weights, and would count twice. Leave "
                "the adapter out, or name its base as the model."
            )
        return adapter

    def read_for_requests(self, location: str) -> Adapter:
        """Reads an adapter that is to be served beside the base, and so must be only factors."""
        adapter = self.read(location)
        if adapter.magnitudes:
            cause = "It is DoRA, which rescales the base's weights"
        elif path := next(changed_weights(adapter, self._base), None):
            cause = f"It replaces some of the base's weights, such as {path}"
        else:
            return dataclasses.replace(adapter, saved={})
        raise ConfigError(
            f"{cause}, and those cannot differ between requests. Merge it, with "
            "hf_lora_adapter_path or `maxtext-vllm convert`."
        )

    def require_no_adapter_beside(self) -> None:
        if self._beside:
            raise ConfigError(
                f"The adapter in {self._beside} is part of the model, and PEFT would put another "
                "in its place. Move it to a folder of its own, or merge it with `maxtext-vllm "
                "convert`."
            )

    def _read_run(self, checkpoint: Checkpoint) -> Adapter:
        holds_base = orbax_adapter.has_base(checkpoint)
        if holds_base and str(checkpoint.path) != self._checkpoint:
            raise WeightsError(
                f"{checkpoint.path} holds a model's own weights, which would be left out. Give it "
                "as load_parameters_path too."
            )
        record = RunRecord.of(checkpoint)
        adapter = orbax_adapter.read_adapter(checkpoint, self._config, self._settings, record)
        if record:
            self._require_recorded_base(checkpoint, record)
        form = self._recorded_form(record) if record else None
        if holds_base or form == self._config.convention:
            return adapter
        trained = self._trained_form(checkpoint, adapter, form or self._settings.lora_base_format)
        return Adapter(adapter.location, trained, adapter.updates)

    def _recorded_form(self, record: RunRecord) -> str | None:
        """Returns the convention of the run's base: as recorded, or else judged by its name."""
        if record.base_convention:
            return record.base_convention
        if self._checkpoint and Path(record.base_name).name in Path(self._checkpoint).parts:
            return self._config.convention
        from_orbax = record.load_parameters_path or is_checkpoint_folder(
            ModelFiles(record.base_name).folder
        )
        return None if from_orbax else "huggingface"

    def _require_recorded_base(self, checkpoint: Checkpoint, record: RunRecord) -> None:
        if self._digest(record.base_dtype) != record.base_weights:
            raise WeightsError(
                f"{checkpoint.path} was trained on {record.base_name}, and these weights are not "
                "the ones that its run loaded. If they have the adapter merged, leave it out. "
                "Otherwise name the run's base. For another form of that base, export the adapter "
                "with `maxtext-vllm convert BASE OUT --to peft`."
            )

    def _trained_form(
        self, checkpoint: Checkpoint, adapter: Adapter, given: str | None
    ) -> ModelConfig:
        """Returns the base's config, in the convention of the weights that the run loaded."""
        by_maxtext = is_scanned(checkpoint.arrays) or checkpoint.origin.is_maxtext_run
        if by_maxtext and given == "huggingface":
            raise ConfigError(f"MaxText trained {checkpoint.path}. Drop lora.lora_base_format.")
        form = "maxtext" if by_maxtext else given
        matters = self._form_matters(adapter)
        if form is None and matters:
            raise ConfigError(
                f"{checkpoint.path} does not record whether its run loaded Hugging Face's weights "
                "or a MaxText checkpoint, and their kernels differ. Set lora.lora_base_format to "
                "huggingface or maxtext."
            )
        is_maxtexts = self._config.convention == "maxtext" if matters else self._checkpoint
        if form == "maxtext" and not is_maxtexts:
            raise WeightsError(
                f"{checkpoint.path} updates MaxText's form of the weights, and not Hugging Face's. "
                "Give the checkpoint that it was trained on as load_parameters_path."
            )
        return self._published if form == "huggingface" else self._config

    def _form_matters(self, adapter: Adapter) -> bool:
        """Returns whether MaxText stores one of the adapted kernels scaled, or in another order."""
        maxtexts = self._config
        if maxtexts.convention != "maxtext":
            name = self._settings.model_name or conventions.usual_name(maxtexts)
            keys = {"normalize_embedding_logits": False, **self._settings.architecture}
            maxtexts = conventions.maxtext_form(maxtexts, name, keys, as_published=True)
        return not folds(self._published, maxtexts).keys().isdisjoint(adapter.updates)
