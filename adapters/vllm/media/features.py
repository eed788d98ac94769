"""Reads vLLM's description of a request's images and embeddings as spans and frames."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.frames import Frame, frames_of
from maxtext_vllm.model.vision.spans import Span, Spans
from maxtext_vllm.runtime.media.embeddings import MediaLimits
from maxtext_vllm.weights.lora.adapter import Adapter

_EMBEDDINGS = "prompt_embeds"


class Media:
    """A request's `spans`, and the `frames` of each of its images and videos, by identifier.

    `request` is vLLM's, in the scheduler or the worker. It raises unless the model can take them.
    Without `rows`, a trainer's images are not encoded yet.
    """

    def __init__(self, request: Any, limits: MediaLimits, rows: bool) -> None:
        self.frames: dict[str, list[Frame]] = {}
        spans = []
        if request.prompt_embeds is not None:
            given = _checked_rows(request.prompt_embeds, limits)
            are_tokens = request.prompt_is_token_ids or [False] * len(given)
            spans += [Span(*run, given, run[0]) for run in _runs(np.logical_not(are_tokens))]
        for feature in request.mm_features:
            spans += self._spans_of(feature, limits)
        if table := limits.images:
            for span in table.spans(request.prompt_token_ids).spans:
                spans.append(span._replace(source=table.rows(span.source)) if rows else span)
        self.spans = Spans(spans)
        if self.frames and request.lora_request:
            _require_no_tower(request.lora_request.adapter)

    @classmethod
    def of(cls, request: Any, limits: MediaLimits | None, rows: bool = True) -> "Media | None":
        table = limits.images if limits else None
        has_ids = table and max(request.prompt_token_ids) >= table.first_id
        if not (request.mm_features or has_ids) and request.prompt_embeds is None:
            return None
        assert limits is not None, "the front end refuses what the engine was not started for"
        return cls(request, limits, rows)

    def _spans_of(self, feature: Any, limits: MediaLimits) -> list[Span]:
        place = feature.mm_position
        mask = np.ones(place.length, bool) if place.is_embed is None else place.is_embed.numpy()
        positions = place.offset + np.flatnonzero(mask)
        if feature.modality == _EMBEDDINGS:
            rows = _checked_rows(feature.data["embedding"].data, limits)
            return [Span(int(positions[0]), int(positions[-1]) + 1, rows)]
        assert limits.tower is not None
        data = {name: each.data for name, each in feature.data.items()}
        fields = {name: _array(each) for name, each in data.items() if torch.is_tensor(each)}
        frames = self.frames[feature.identifier] = frames_of(limits.tower, fields)
        grids = [frame.grid(limits.tower.merge) for frame in frames]
        counts = [rows * columns for rows, columns in grids]
        if max(counts) > limits.longest_frame:
            raise ConfigError(
                f"The {feature.modality} gives {max(counts)} tokens at once, and this engine has "
                f"room for {limits.longest_frame}. Give the setting that enlarges it to the "
                "engine, in --mm-processor-kwargs."
            )
        return _frame_spans(feature.identifier, positions, counts, grids)


def prompt_tokens(request: Any) -> list[int]:
    """Returns a new request's tokens, with 0 in the place of each prompt embedding, as vLLM has."""
    ids = request.prompt_token_ids or [0] * len(request.prompt_embeds)
    if (are_tokens := request.prompt_is_token_ids) is None:
        return list(ids)
    return [token if is_token else 0 for token, is_token in zip(ids, are_tokens, strict=True)]


def _frame_spans(
    key: str, positions: np.ndarray, counts: Sequence[int], grids: Sequence[tuple[int, int]]
) -> list[Span]:
    spans = []
    row = 0
    for count, grid in zip(counts, grids, strict=True):
        own = positions[row : row + count]
        if len(positions) != sum(counts) or own[-1] - own[0] != count - 1:
            raise ConfigError(
                f"The prompt has {len(positions)} places for an image that gives {counts} tokens. "
                "Leave the processor's settings as the model's own files have them."
            )
        spans.append(Span(int(own[0]), int(own[-1]) + 1, key, row, grid))
        row += count
    return spans


def _require_no_tower(adapter: Adapter | None) -> None:
    if adapter and adapter.tower:
        raise ConfigError(
            f"The adapter changes {min(adapter.tower)}, and a tower cannot differ between "
            "requests. Merge it with hf_lora_adapter_path, or send only text with it."
        )


def _checked_rows(tensor: torch.Tensor, limits: MediaLimits) -> np.ndarray:
    rows = _array(tensor)
    width = limits.config.embed_dim
    if rows.ndim != 2 or rows.shape[1] != width or not tensor.is_floating_point():
        raise ConfigError(
            f"{_EMBEDDINGS} must be floats [tokens, {width}], not {list(rows.shape)}."
        )
    if not np.isfinite(rows).all():
        raise ConfigError(f"{_EMBEDDINGS} holds a number that is not finite. Correct it.")
    return rows


def _array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy cannot take torch's bfloat16, so its bits are viewed as JAX's."""
    tensor = tensor.detach()
    is_narrow = tensor.dtype == torch.bfloat16
    array: np.ndarray = (tensor.view(torch.int16) if is_narrow else tensor).numpy()
    return array.view(ml_dtypes.bfloat16) if is_narrow else array


def _runs(mask: np.ndarray) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[0::2], edges[1::2], strict=True))
