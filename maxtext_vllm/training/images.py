"""Gives a pack the rows, the RoPE positions and the sight that its images' ids stand for."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike

from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.model.vision.merging import by_pair
from maxtext_vllm.training.packing import Inputs, Plan, placed
from maxtext_vllm.training.stages import ImageRows


def with_images(inputs: Inputs, plan: Plan, table: ImageTable, dtype: DTypeLike) -> Inputs:
    """A pack with no image gets the same form, so that a run has one set of programs."""
    config, tokens = table.config, inputs.tokens
    rows = np.zeros((*tokens.shape, config.width), dtype)
    is_given = np.zeros(tokens.shape, bool)
    rope: Any = np.zeros((*tokens.shape, 3), np.int32)
    last: Any = np.tile(np.arange(plan.length, dtype=np.int32), (len(tokens), 1))
    for row, start, forest in placed(plan):
        for sample, own in zip(forest.samples, forest.paths, strict=True):
            path = start + own
            spans = table.spans(sample.inputs[:, 0])
            rope[row, path] = spans.rope_positions(0, len(path))
            last[row, path] = path[spans.last_visible(0, len(path))]
            for span in spans.spans:
                places = path[span.start : span.stop]
                if not is_given[row, places].all():
                    rows[row, places], is_given[row, places] = table.rows(span.source), True
    batch = inputs.batch._replace(
        rope_positions=by_pair(config, rope) if config.rope_axes else None,
        last_visible=last if config.two_way else None,
    )
    tokens = np.where(is_given, np.int32(config.filler), tokens)
    return inputs._replace(tokens=tokens, batch=batch, images=ImageRows(rows, is_given, config))
