"""vLLM's weight-update calls, for a trainer in another process. Weights come as a checkpoint.

All of it is read to the host and checked before any weight is replaced.
"""

from collections.abc import Iterator, Mapping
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
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.source import Source, model_shapes, with_progress
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank, Merged
from maxtext_vllm.weights.lora.factor_file import UPDATE_KEY, read_factors
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext import conventions

_KEYS = ("path", "model_name", UPDATE_KEY, *sorted(LORA_SETTINGS))


class StagedWeights:
    """A `Source`, all of it in the host's memory. The `coded` matrices are as they were stored."""

    def __init__(
        self, source: Source, executor: ModelRunner, lora: UnmergedLora | None = None
    ) -> None:
        self._lora = lora
        self.lora_limits = lora.limits if lora else None
        self.config = source.config
        self.coded = executor.coded_layouts(source)
        self._tensors = {}
        for path, tensor in with_progress(source, "", shown=False, coded=self.coded.keys()):
            self._tensors[path] = jax.tree.map(np.asarray, tensor)
            if not np.isfinite(tensor.scales if path in self.coded else tensor).all():
                raise WeightsError(f"{path} is not finite. Has the training diverged?")
        self.paths = set(self._tensors)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        return iter(self._tensors.items())

    def unmerged_lora(self) -> UnmergedLora | None:
        """Returns the LoRA that `tensors` leaves out."""
        return self._lora


def _staged_with_lora_apart(source: Source, executor: ModelRunner) -> StagedWeights:
    """Stages an update, and merges only as much of its LoRA as no slot can hold."""
    config = source.config
    adapters = []
    while isinstance(source, Merged):
        adapters.append(source.adapter.factors(config))
        source = source.base
    factors = summed(adapters)
    preparer = executor.preparer_for(config)
    room = room_for({path: len(b) for path, (_, b) in factors.items()}, preparer.specs)
    check_rest(factors, room, preparer)
    held = {path: factors[path] for path in room.ranks} if room else {}
    if rest := {path: LowRank(*factors[path], 1.0) for path in factors.keys() - held.keys()}:
        source = Merged(source, Adapter("the update", config, rest))
    return StagedWeights(source, executor, UnmergedLora(room, held) if room else None)


def open_update(info: Any, values: Mapping[str, Any], engine: Config) -> Source:
    """Opens the checkpoint that an update names. `values` are the served model's config.json."""
    if not isinstance(info, Mapping) or not isinstance(info.get("path"), str):
        raise ConfigError('update_info must be {"path": FOLDER}, a checkpoint of the whole model.')
    if unknown := info.keys() - set(_KEYS):
        raise ConfigError(f"update_info has an unknown key {min(unknown)!r}. It takes {_KEYS}.")
    path = info["path"]
    keys = {"model_name": engine.model_name, **engine.architecture, **info}
    del keys["path"]
    factor_file = keys.pop(UPDATE_KEY, None)
    files = ModelFiles(path)
    if "://" in path:
        keys["load_parameters_path"] = path
    elif not files.folder:
        raise WeightsError(f"{path} is not a folder on the server's machine. Use shared storage.")
    elif files.find("config.json"):
        _require_same_model(read_config(files.config()), read_config(values), path)
        values = files.config()  # It says how these files are quantized.
    source = open_weights(values, files, make_config(keys))
    if factor_file is None:
        return source
    return Merged(source, read_factors(Path(str(factor_file)), source.config))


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
        self.abandon()

    def abandon(self) -> None:
        self._started = False
        self._staged: StagedWeights | None = None

    def start(self) -> None:
        self.abandon()
        self._started = True

    def receive(self, info: Any, values: Mapping[str, Any], engine: Config) -> None:
        ready = self._started and self._staged is None
        self.abandon()
        if not ready:
            raise ConfigError("Call start_weight_update, then update_weights once.")
        self._staged = _staged_with_lora_apart(open_update(info, values, engine), self._executor)
        self._started = True

    def take(self) -> StagedWeights:
        staged = self._staged
        self.abandon()
        if staged is None:
            raise ConfigError("No update is waiting. Call start_weight_update and update_weights.")
        return staged
