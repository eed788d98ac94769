"""What a training command recorded about the run that wrote a checkpoint."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.model.layers.parameters import stays_float32
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.source import Source, with_progress
from maxtext_vllm.weights.hub import ModelFiles, read_json
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint, open_checkpoint
from maxtext_vllm.weights.maxtext.orbax_folders import is_checkpoint_folder, run_record

NOTE = "train_rl"  # The record in each step's own metadata, whichever command wrote it.


class RunRecord(pydantic.BaseModel, frozen=True, protected_namespaces=()):
    """A run's record of its base model and its LoRA alpha.

    `base_weights` is the `weights_digest` of the model that the run loaded. `base_notes` are the
    `conversion_notes` of that model, and `base_convention` is the form of its weights, which the
    digest does not always show. An earlier release recorded neither of those two, nor
    `base_source`, or the `base_paths` that do not depend on the folder that a command runs in.
    """

    lora_alpha: float
    base_weights: str
    base_notes: dict[str, Any] | None = None
    base_convention: Literal["huggingface", "maxtext"] | None = None
    base_source: str | None = None
    base_paths: dict[str, str] = {}
    hf_model_name: str | None
    hf_config_path: str | None = None
    vllm_hf_overrides: dict[str, Any] = {}
    load_format: str = "auto"
    load_parameters_path: str | None
    model_name: str | None
    architecture: dict[str, Any]
    dtype: str | None
    weight_dtype: str | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RunRecord | None":
        values = checkpoint.notes.get(NOTE) or _in_the_runs_folder(checkpoint)
        try:
            return None if values is None else cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise WeightsError(
                f"The record of {checkpoint.path} has no valid {error.errors()[0]['loc'][0]}. "
                "Restore the file as the run wrote it."
            ) from None

    @property
    def base_dtype(self) -> str:
        return self.weight_dtype or self.dtype or "float32"

    @property
    def base_settings(self) -> Config:
        """Returns the settings that open the base again."""
        names = {"hf_config_path", "load_format", "load_parameters_path", "model_name"}
        keys = self.model_dump(include={*names, "vllm_hf_overrides"}) | self.architecture
        source = {"hf_model_name": self.base_source or self.hf_model_name}
        return make_config(keys | source | self.base_paths)

    @property
    def base_name(self) -> str:
        return self.load_parameters_path or self.hf_model_name or self.model_name or "unnamed"


def _in_the_runs_folder(checkpoint: Checkpoint) -> dict[str, Any] | None:
    path = run_record(Path(str(checkpoint.path)))
    return read_json(path) if path else None


def conversion_notes(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what `convert` noted of these weights, or of those that they were trained from."""
    if (record := RunRecord.of(checkpoint)) is None:
        return checkpoint.notes
    if record.base_notes is not None:
        return record.base_notes
    base = ModelFiles(record.base_name).folder
    return open_checkpoint(base).notes if base and is_checkpoint_folder(base) else {}


def weights_digest(source: Source, dtype: str) -> str:
    """Digests the sum of each parameter's float32 bits, as a model loaded in `dtype` holds it."""
    parameters = {
        "/".join(map(str, keys)): variable
        for keys, variable in nnx.to_flat_state(nnx.state(Transformer(source.config), nnx.Param))
    }
    sums = {}
    for path, tensor in with_progress(source, "Checking the adapter's base"):
        if path in parameters:
            held = np.asarray(tensor, np.float32)
            if not stays_float32(parameters[path]):
                held = np.asarray(np.asarray(held, jnp.dtype(dtype)), np.float32)
            sums[path] = held.view(np.uint32).sum(dtype=np.uint32)
    return hashlib.sha256(np.array([sums[path] for path in parameters]).tobytes()).hexdigest()[:16]
