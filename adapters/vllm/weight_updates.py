"""vLLM's weight-update calls, for a trainer in another process. Weights come as a checkpoint.

All of it is read to the host and checked before any weight is replaced.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import LORA_SETTINGS
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.source import Source, model_shapes
from maxtext_vllm.transformer import EMBEDDING, MODEL_CONFIG
from maxtext_vllm.weights import conventions
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from maxtext_vllm.weights.matching import require_match

type State = dict[str, Any]

_KEYS = ("path", "model_name", *sorted(LORA_SETTINGS))


def staged(source: Source) -> State:
    """All of it in the host's memory, as a trainer's state that says what model it is."""
    state: State = {}
    for path, tensor in source.tensors():
        state[path] = np.asarray(tensor)
        if not np.isfinite(state[path]).all():
            raise WeightsError(f"{path} is not finite. Has the training diverged?")
    state[EMBEDDING] = nnx.Param(state[EMBEDDING])
    state[EMBEDDING].set_metadata(MODEL_CONFIG, source.config)
    return state


def open_update(info: Any, values: Mapping[str, Any], engine: Config) -> Source:
    """`values` are the served model's config.json."""
    if not isinstance(info, Mapping) or not isinstance(info.get("path"), str):
        raise ConfigError('update_info must be {"path": FOLDER}, a checkpoint of the whole model.')
    if unknown := info.keys() - set(_KEYS):
        raise ConfigError(f"update_info has an unknown key {min(unknown)!r}. It takes {_KEYS}.")
    path = info["path"]
    keys = {"model_name": engine.model_name, **engine.architecture, **info}
    del keys["path"]
    files = ModelFiles(path)
    if "://" in path:
        keys["load_parameters_path"] = path
    elif not files.folder:
        raise WeightsError(f"{path} is not a folder on the server's machine. Use shared storage.")
    elif files.find("config.json"):
        _require_same_model(read_config(files.config()), read_config(values), path)
        values = files.config()  # It says how these files are quantized.
    return open_weights(values, files, make_config(keys))


def _require_same_model(given: ModelConfig, served: ModelConfig, path: str) -> None:
    require_match(model_shapes(given), model_shapes(served), path)
    if departures := conventions.departures(given, served):
        raise WeightsError(
            f"The config.json in {path} is of another model than the one served: "
            f"{departures[0].partition(' is ')[0]} differs. Start a server with that model."
        )


class WeightUpdate:
    """One update at a time. A call that fails ends it, and changes nothing."""

    def __init__(self) -> None:
        self.abandon()

    def abandon(self) -> None:
        self._started = False
        self._staged: State | None = None

    def start(self) -> None:
        self.abandon()
        self._started = True

    def receive(self, info: Any, values: Mapping[str, Any], engine: Config) -> None:
        ready = self._started and self._staged is None
        self.abandon()
        if not ready:
            raise ConfigError("Call start_weight_update, then update_weights once.")
        self._staged = staged(open_update(info, values, engine))
        self._started = True

    def take(self) -> State:
        state = self._staged
        self.abandon()
        if state is None:
            raise ConfigError("No update is waiting. Call start_weight_update and update_weights.")
        return state
