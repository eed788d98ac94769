"""What a folder of sentence-transformers' does before and after its decoder."""

import dataclasses
import json
import posixpath
from typing import Any

import numpy as np

from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.weights.hub import ModelFiles, read_json
from maxtext_vllm.weights.huggingface.tensor_files import tensors_in
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.pooling.sentence_files import (
    Dense,
    LayerNorm,
    LogitScore,
    ModelSettings,
    ModuleEntry,
    Normalize,
    Pooling,
    Transformer,
    parse,
)

type Layer = Dense | LayerNorm | Normalize

_LAYERS: dict[str, type[Layer]] = {"Dense": Dense, "LayerNorm": LayerNorm, "Normalize": Normalize}
_UNLIMITED = 10**20  # transformers writes more than this for a tokenizer with no limit.


@dataclasses.dataclass(frozen=True)
class SentenceModel:
    """A `SentenceTransformer`, which has `pooling`, or a `CrossEncoder`."""

    files: ModelFiles
    settings: ModelSettings
    transformer: Transformer
    max_length: int | None
    pooling: Pooling | None = None
    layers: tuple[
        tuple[str, Layer], ...
    ] = ()  # Each with its folder. A last Normalize is left out.
    normalizes: bool = False
    logit_score: LogitScore | None = None

    @property
    def default_prompt(self) -> str | None:
        return self.settings.prompts.get(self.settings.default_prompt_name or "")

    def embedding_size(self, embed_dim: int) -> int:
        """Returns the width after the last layer, and raises if one does not fit its input."""
        width = embed_dim * len(self.pooling.pooling_mode) if self.pooling else embed_dim
        for folder, layer in self.layers:
            match layer:
                case Dense(in_features=inputs) | LayerNorm(dimension=inputs) if inputs != width:
                    raise ConfigError(
                        f"{folder} in {self.files} takes {inputs} numbers, and would be given "
                        f"{width}. Download or save the model again."
                    )
                case Dense():
                    width = layer.out_features
        return width

    def tensors(self, folder: str, layer: Layer) -> dict[str, np.ndarray]:
        """Returns a layer's weights in float32, by their stored names."""
        if not (expected := _shapes(layer)):
            return {}
        name = posixpath.join(folder, "model.safetensors")
        if (path := self.files.find(name)) is None:
            raise WeightsError(
                f"{self.files} has no {name}. A pickle can run code, and is never opened. Save the "
                "model again with sentence-transformers, which now writes safetensors."
            )
        stored = tensors_in(path)
        require_match({name: each.shape for name, each in stored.items()}, expected, str(path))
        return {name: each.read().astype(np.float32) for name, each in stored.items()}


def _shapes(layer: Layer) -> dict[str, tuple[int, ...]]:
    if isinstance(layer, LayerNorm):
        return dict.fromkeys(("norm.weight", "norm.bias"), (layer.dimension,))
    shapes: dict[str, tuple[int, ...]] = {}
    if isinstance(layer, Dense):
        shapes["linear.weight"] = layer.out_features, layer.in_features
        if layer.bias:
            shapes["linear.bias"] = (layer.out_features,)
        if layer.use_residual and layer.in_features != layer.out_features:
            shapes["residual.weight"] = shapes["linear.weight"]
    return shapes


def read_sentence_model(files: ModelFiles) -> SentenceModel | None:
    """Returns None for a folder that sentence-transformers did not write. It reads no tensor."""
    modules = _modules(files)
    if modules is None:
        return None
    settings = _read(ModelSettings, files, "config_sentence_transformers.json")
    transformer = _read(Transformer, files, "sentence_bert_config.json")
    max_length = transformer.max_seq_length or _tokenizer_limit(files)
    model = SentenceModel(files, settings, transformer, max_length)

    def config[T](kind: type[T], folder: str) -> T:
        return _read(kind, files, posixpath.join(folder, "config.json"))

    match settings.model_type, transformer.transformer_task, modules:
        case "CrossEncoder", "sequence-classification", [("Transformer", "")]:
            return model
        case "CrossEncoder", "text-generation", [("Transformer", ""), ("LogitScore", folder)]:
            return dataclasses.replace(model, logit_score=config(LogitScore, folder))
        case "SentenceTransformer", "feature-extraction", [
            ("Transformer", ""),
            ("Pooling", folder),
            *rest,
        ] if all(kind in _LAYERS for kind, _ in rest):
            layers = [(path, config(_LAYERS[kind], path)) for kind, path in rest]
            normalizes = bool(layers) and isinstance(layers[-1][1], Normalize)
            return dataclasses.replace(
                model,
                pooling=config(Pooling, folder),
                layers=tuple(layers[:-1] if normalizes else layers),
                normalizes=normalizes,
            )
    raise ConfigError(
        f"{files} is a {settings.model_type} for {transformer.transformer_task} with the modules "
        f"{', '.join(kind for kind, _ in modules)}, which maxtext-vllm does not implement. A "
        "Transformer at the top of the folder may be followed by Pooling and any of "
        f"{', '.join(_LAYERS)}, or in a CrossEncoder by LogitScore. Run this model with "
        "sentence-transformers."
    )


def _modules(files: ModelFiles) -> list[tuple[str, str]] | None:
    """Returns each module's class and folder. Dropout does nothing outside training."""
    if (path := files.find("modules.json")) is None:
        return None
    try:
        entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    modules = []
    for entry in parse(list[ModuleEntry], entries, path):
        # The library's classes have moved between releases. Another's keep their full names.
        own = entry.type.startswith("sentence_transformers.")
        modules.append((entry.type.rpartition(".")[2] if own else entry.type, entry.path))
    return [module for module in modules if module[0] != "Dropout"]


def _values(files: ModelFiles, name: str) -> dict[str, Any]:
    return read_json(path) if (path := files.find(name)) else {}


def _read[T](kind: type[T], files: ModelFiles, name: str) -> T:
    return parse(kind, _values(files, name), f"{name} in {files}")


def _tokenizer_limit(files: ModelFiles) -> int | None:
    """Returns `max_seq_length` from where newer releases keep it."""
    limit = _values(files, "tokenizer_config.json").get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and 0 < limit < _UNLIMITED else None
