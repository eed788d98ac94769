"""The file in which `update_server` sends a LoRA: A and the scaled B, by each kernel's path.

PEFT's format cannot hold every kernel that an actor may adapt, nor MaxText's form of one.
"""

import math
from pathlib import Path

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.lora.slots import Factors
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.weights.weight_preparer import serving_specs
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.huggingface.tensor_files import tensors_in
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank
from maxtext_vllm.weights.lora.qwix_lora import SUFFIXES
from maxtext_vllm.weights.matching import require_match

UPDATE_KEY = "lora_factors_path"
"""The key of a weight update that names such a file."""


def factor_tensors(factors: Factors) -> dict[str, np.ndarray]:
    """Returns the tensors that the file holds, by name."""
    return {
        path + suffix: np.ascontiguousarray(factor)
        for path, pair in factors.items()
        for suffix, factor in zip(SUFFIXES, pair, strict=True)
    }


def read_factors(file: Path, config: ModelConfig) -> Adapter:
    """Reads the adapter for the model `config`, in whose convention the factors are."""
    if not file.is_file():
        raise WeightsError(f"{file} is not a file on the server's machine. Use shared storage.")
    stored = tensors_in(file)
    specs = serving_specs(Transformer(config))
    names = {}
    expected: dict[str, tuple[int, ...]] = {}
    for path, shape in model_shapes(config).items():
        a, b = (path + suffix for suffix in SUFFIXES)
        if a in stored and stored[a].shape:
            matrices = specs[path].matrices
            axes = matrices.input_axes if matrices else 1
            rank = stored[a].shape[-1]
            names[path] = a, b
            expected |= {a: (math.prod(shape[:axes]), rank), b: (rank, math.prod(shape[axes:]))}
    require_match({name: s.shape for name, s in stored.items()}, expected, f"The LoRA in {file}")
    updates = {
        path: LowRank(stored[a].read().astype(np.float32), stored[b].read().astype(np.float32), 1.0)
        for path, (a, b) in names.items()
    }
    return Adapter(str(file), config, updates)
