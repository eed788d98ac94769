"""vLLM's weight-update calls, for a trainer in another process. Weights come as a checkpoint.

All of it is read to the host and checked before any weight is replaced.
"""

import dataclasses
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import LORA_SETTINGS
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.lora.unmerged import UnmergedLora, check_rest, room_for, summed
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.blocks.clipped import BOUNDS
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.tower import TowerSource
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.source import Source, model_shapes, with_progress
from maxtext_vllm.weights.fingerprint import digest_of
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank, Merged
from maxtext_vllm.weights.lora.factor_file import UPDATE_KEY, read_factors
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext import conventions
from maxtext_vllm.weights.tower import open_tower

_KEYS = ("path", "model_name", "rope_factors", UPDATE_KEY, *sorted(LORA_SETTINGS))


def _staged(tensors: Iterable[tuple[str, Any]], coded: Container[str] = ()) -> dict[str, Any]:
    staged = {}
    for path, tensor in tensors:
        staged[path] = jax.tree.map(np.asarray, tensor)
        if not np.isfinite(tensor.scales if path in coded else tensor).all():
            raise WeightsError(f"{path} is not finite. Has the training diverged?")
    return staged


class StagedTower:
    def __init__(self, source: TowerSource) -> None:
        self.config = source.config
        self._tensors = dict(source.tensors())
        _staged(pair for pair in self._tensors.items() if not pair[0].endswith(BOUNDS))

    def tensors(self) -> Iterator[tuple[str, Any]]:
        return iter(self._tensors.items())


class StagedWeights:
    """A `Source`, all of it in the host's memory. The `coded` matrices are as they were stored."""

    def __init__(
        self,
        source: Source,
        executor: ModelRunner,
        lora: UnmergedLora | None = None,
        tower: TowerSource | None = None,
    ) -> None:
        self._lora = lora
        self.lora_limits = lora.limits if lora else None
        self.config = source.config
        self.coded = executor.coded_layouts(source)
        tensors = with_progress(source, "", shown=False, coded=self.coded.keys())
        self._tensors = _staged(tensors, self.coded)
        self.tower = StagedTower(tower) if tower else None
        self.paths = set(self._tensors)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        return iter(self._tensors.items())

    def digest(self) -> str:
        tower = dict(self.tower.tensors()) if self.tower else None
        factors = self._lora.factors if self._lora else None
        return digest_of([*self._tensors.items(), ("tower", tower), ("LoRA", factors)])

    def unmerged_lora(self) -> UnmergedLora | None:
        """Returns the LoRA that `tensors` leaves out."""
        return self._lora


def _staged_with_lora_apart(
    source: Source, tower: TowerSource | None, executor: ModelRunner
) -> StagedWeights:
    """Stages an update, and merges only as much of its LoRA as no slot can hold."""
    config = source.config
    adapters = []
    while isinstance(source, Merged) and source.adapter.is_plain:
        adapters.append(source.adapter.factors(config))
        source = source.base
    factors = summed(adapters)
    preparer = executor.preparer_for(config)
    room = room_for({path: len(b) for path, (_, b) in factors.items()}, preparer.specs)
    check_rest(factors, room, preparer)
    held = {path: factors[path] for path in room.ranks} if room else {}
    if rest := {path: LowRank(*factors[path], 1.0) for path in factors.keys() - held.keys()}:
        source = Merged(source, Adapter("the update", config, rest))
    return StagedWeights(source, executor, UnmergedLora(room, held) if room else None, tower)


def open_update(
    info: Any, values: Mapping[str, Any], engine: Config, served: TowerConfig | None = None
) -> tuple[Source, TowerSource | None]:
    """Opens the checkpoint that an update names, and its tower if one is `served` and it has one.

    `values` are the served model's config.json.
    """
    if not isinstance(info, Mapping) or not isinstance(info.get("path"), str):
        raise ConfigError('update_info must be {"path": FOLDER}, a checkpoint of the whole model.')
    if unknown := info.keys() - set(_KEYS):
        raise ConfigError(f"update_info has an unknown key {min(unknown)!r}. It takes {_KEYS}.")
    path = info["path"]
    keys = {"model_name": engine.model_name, **engine.architecture, **info}
    del keys["path"]
    factor_file = keys.pop(UPDATE_KEY, None)
    own = read_config(values)
    if keys.pop("rope_factors", own.rope_factors) != own.rope_factors:
        raise WeightsError(
            "The trainer has other LongRoPE factors than the server. Give both the same "
            "use_long_rope."
        )
    files = ModelFiles(path)
    if "://" in path:
        keys["load_parameters_path"] = path
    elif not files.folder:
        raise WeightsError(f"{path} is not a folder on the server's machine. Use shared storage.")
    elif files.find("config.json"):
        # It says how these files are quantized. The server may have chosen its own factors.
        values = {key: values[key] for key in values.keys() & {"use_long_rope"}} | files.config()
        _require_same_model(read_config(values), own, path)
    settings = make_config(keys)
    source = open_weights(values, files, settings)
    tower = open_tower(values, files, settings, source) if served else None
    if tower and served and _as_published(tower.config) != _as_published(served):
        raise WeightsError(f"{path} has another tower than the one served. Start a server with it.")
    if factor_file is not None:
        source = Merged(source, read_factors(Path(str(factor_file)), source.config))
    return source, tower


def _as_published(config: TowerConfig) -> TowerConfig:
    """Returns the config without what differs between MaxText's form and transformers'."""
    norm = dataclasses.replace(config.output_norm, offset=0.0)
    return dataclasses.replace(config, output_norm=norm, projector_activation="gelu")


def _require_same_model(given: ModelConfig, served: ModelConfig, path: str) -> None:
    require_match(model_shapes(given), model_shapes(served), path)
    if departures := conventions.departures(given, served):
        raise WeightsError(
            f"The config.json in {path} is of another model than the one served: "
            f"{departures[0].partition(' is ')[0]} differs. Start a server with that model."
        )


class WeightUpdate:
    """The weight update in progress. A call that fails ends it, and changes no weight."""

    def __init__(self, executor: ModelRunner) -> None:
        self._executor = executor
        self._took_a_tower = False
        self.abandon()

    def abandon(self) -> None:
        self._started = False
        self._staged: StagedWeights | None = None

    def start(self) -> None:
        self.abandon()
        self._started = True

    def receive(self, info: Any, values: Mapping[str, Any], engine: Config) -> str | None:
        ready = self._started and self._staged is None
        self.abandon()
        if not ready:
            raise ConfigError("Call start_weight_update, then update_weights once.")
        served = self._executor.tower
        source, tower = open_update(info, values, engine, served.config if served else None)
        if served and not tower and engine.load_format == "dummy" and not self._took_a_tower:
            raise WeightsError(
                "The update has no vision tower, and the engine's is random. Send one, or start "
                "the engine with --language-model-only."
            )
        return self.hold(_staged_with_lora_apart(source, tower, self._executor))

    def hold(self, staged: StagedWeights) -> str | None:
        """Keeps the weights for `take`. On several hosts it returns their digest, to compare."""
        self._staged = staged
        self._started = True
        return staged.digest() if self._executor.plan.mesh.is_multi_process else None

    def take(self) -> StagedWeights:
        staged = self._staged
        self.abandon()
        if staged is None:
            raise ConfigError("No update is waiting. Call start_weight_update and update_weights.")
        self._took_a_tower |= bool(staged.tower)
        return staged
