"""Weights from an Orbax checkpoint that MaxText or Tunix wrote, with MaxText's conventions."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.source import Shapes, model_shapes
from maxtext_vllm.utils import host
from maxtext_vllm.utils.lazy_tensor import LazyTensor
from maxtext_vllm.weights.matching import with_own_head
from maxtext_vllm.weights.maxtext import conventions, fusion, m3
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint
from maxtext_vllm.weights.maxtext.origin import Origin
from maxtext_vllm.weights.maxtext.pipelines import as_a_pipeline_runs_it, is_pipelined
from maxtext_vllm.weights.maxtext.refold import folds
from maxtext_vllm.weights.maxtext.run_record import RunRecord, conversion_notes
from maxtext_vllm.weights.maxtext.stacking import VOCAB_AXES, is_scanned

logger = logging.getLogger(__name__)

AS_PUBLISHED = "as_published"  # A note of `convert`'s: the weights were made for transformers.
_M3_EMBEDDING = "token_embedder/weight"  # As m3's Gemma 3 calls it.
_MOST_PADDING = 1024
_PADDED_TO = 64


class MaxTextWeights:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        model_name: str | None,
        settings: Mapping[str, Any],
    ) -> None:
        self.path = str(checkpoint.path)
        self._checkpoint = checkpoint = m3.in_usual_layout(checkpoint, config)
        refuse_unservable(checkpoint)
        if record := RunRecord.of(checkpoint):
            model_name = model_name or record.model_name
            settings = {**record.architecture, **settings}
        else:
            _refuse_m3(config, checkpoint, settings)
        config = with_stored_vocab(config, checkpoint.shapes)
        if config.vocab.tied and HEAD in checkpoint.shapes:
            config = with_own_head(config, checkpoint.path)
        self._stacks = checkpoint.match(config, settings.get("param_scan_axis"))
        layout = "scanned" if is_scanned(checkpoint.arrays) else "unscanned"
        logger.info("Reading %s (%s, %s).", checkpoint.path, checkpoint.kind, layout)
        shapes = checkpoint.shapes
        origin = checkpoint.origin
        if not checkpoint.hf_convention:
            notes = conversion_notes(checkpoint)
            config = as_maxtext_runs_it(config, notes, model_name, settings, shapes, origin)
        require_only_padding(config, checkpoint.arrays[EMBEDDING], settings)
        self._settings = fusion.with_head_order(settings, model_shapes(config), shapes, origin)
        self.config = config

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        return self._tensors(self._checkpoint.read)

    def lazy_tensors(self, coded: Set[str]) -> Iterator[tuple[str, LazyTensor]]:
        return self._tensors(self._checkpoint.lazy_layers)

    def _tensors[T](
        self, read: Callable[[str, tuple[int, ...]], list[T]]
    ) -> Iterator[tuple[str, T]]:
        arrays = self._checkpoint.arrays
        shapes = model_shapes(self.config)
        sizes = {n: math.prod(arrays[n].shape) / len(s.paths) for n, s in self._stacks.items()}
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            stack = self._stacks[name]
            layers = read(name, stack.axes)
            for stored in reversed(stack.paths):
                for path, tensor in fusion.split(stored, layers.pop(), shapes, self._settings):
                    yield path, sized(path, tensor, self.config.vocab.size)
                    del tensor
                host.return_freed_memory()


def with_stored_vocab(config: ModelConfig, shapes: Shapes) -> ModelConfig:
    rows = (shapes.get(EMBEDDING) or (0,))[0]
    dropped = family_of(config).maxtext.dropped_token_ids
    if dropped and rows == config.vocab.size - dropped:
        return dataclasses.replace(config, vocab=dataclasses.replace(config.vocab, stored=rows))
    return config


def require_only_padding(config: ModelConfig, table: Any, settings: Mapping[str, Any]) -> None:
    """Raises if rows past config.json's vocabulary, which are dropped, may be the run's tokens."""
    rows = table.shape[0]
    size = config.vocab.size
    rounded_up = rows % _PADDED_TO == 0 and rows - size <= _MOST_PADDING
    if rows <= size or rounded_up or settings.get("vocab_size") == rows:
        return
    extra = np.asarray(table[size:])
    if (extra != extra.flat[0]).any():
        raise ConfigError(
            f"The weights have {rows} token ids and config.json {size}. If the run added tokens, "
            f"use its config.json and tokenizer. If the rest are padding, set vocab_size={rows}."
        )


def sized(path: str, tensor: Any, vocab_size: int) -> Any:
    """Cuts or pads an embedding table or a head to the vocabulary. It may be NumPy, JAX or lazy."""
    if (axis := VOCAB_AXES.get(path)) is None or tensor.shape[axis] == vocab_size:
        return tensor
    if isinstance(tensor, LazyTensor):
        return tensor.take(axis, np.arange(vocab_size))
    if tensor.shape[axis] < vocab_size:
        return tensor.__array_namespace__().pad(tensor, ((0, vocab_size - len(tensor)), (0, 0)))
    return tensor[:, :vocab_size] if axis else tensor[:vocab_size]


def refuse_unservable(checkpoint: Checkpoint) -> None:
    for name, array in checkpoint.arrays.items():
        if "_lora_" in name:
            raise WeightsError(
                f"{checkpoint.path} holds LoRA weights ({name}). Give it as "
                "lora.lora_restore_path, and name the weights that "
                "it was trained on as the model or as load_parameters_path."
            )
        if array.dtype.name not in ("float32", "bfloat16", "float16", "float64"):
            raise WeightsError(
                f"{name} in {checkpoint.path} is {array.dtype.name}: quantized checkpoints are not "
                "read. Use the unquantized one."
            )


def _refuse_m3(config: ModelConfig, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    """Refuses the weights of MaxText's m3 models that have names and conventions of their own."""
    declared = settings.get("use_m3_model") is True and not checkpoint.hf_convention
    if _M3_EMBEDDING in checkpoint.arrays or (declared and not family_of(config).same_in_m3):
        raise WeightsError(
            f"{checkpoint.path} is a {config.family} model written with use_m3_model, in a form "
            "that is not read. Export it with MaxText's to_huggingface, and use that."
        )


def as_maxtext_runs_it(
    config: ModelConfig,
    notes: Mapping[str, Any],
    name: str | None,
    settings: Mapping[str, Any],
    found: Shapes,
    origin: Origin,
) -> ModelConfig:
    """Returns the config of the model that MaxText computes from this checkpoint.

    `convert` leaves the name and settings that it wrote for among the checkpoint's notes.
    """
    noted = {
        key: notes[key] for key in ("normalize_embedding_logits", "rope_use_scale") if key in notes
    }
    settings = {**noted, **settings}
    model_name = name or notes.get("model_name") or conventions.infer_name(config)
    form = functools.partial(conventions.maxtext_form, as_published=AS_PUBLISHED in notes)
    result = form(config, model_name, settings)
    if "model_name" in notes and result != form(config, notes["model_name"], noted):
        raise WeightsError(
            f"The checkpoint was written for model_name={notes['model_name']} {noted or ''}, and "
            f"would be misread as {model_name} {settings or ''}. Leave those settings out."
        )
    if AS_PUBLISHED in notes and not folds(config, result):
        return config  # So that what is trained from it says which maths it has, too.
    if is_pipelined(found):
        result = as_a_pipeline_runs_it(result)
    elif family_of(config).maxtext.window_period(model_name):
        _require_layer_pattern(config, model_name)
    for departure in conventions.departures(config, result):
        logger.info("Following MaxText's %s: %s.", model_name, departure)
    if origin.is_maxtext_run:
        for key, question in family_of(config).maxtext.unrecorded(config, model_name).items():
            if key not in settings:
                raise ConfigError(question)
    return result


def _require_layer_pattern(config: ModelConfig, model_name: str) -> None:
    if not conventions.follows_layer_pattern(config, model_name):
        raise WeightsError(
            f"config.json has full attention in other layers than MaxText's {model_name} has. Give "
            "the model_name and the config.json of the model that was trained."
        )
