"""Takes a trainer's image ids past vLLM's front end, which checks and decodes a prompt's tokens.

They travel in the request's `cache_salt`, and are back in place before its pages are hashed.
"""

import json
from typing import Any

import numpy as np

from maxtext_vllm.model.vision.image_table import ImageTable


def without_image_ids(ids: list[int], table: ImageTable | None) -> tuple[list[int], str | None]:
    """Returns a prompt that has only tokens of the vocabulary, and its `cache_salt`."""
    if table is None or not (spans := table.spans(ids).spans):
        return ids, None
    plain = np.where(np.less(ids, table.first_id), ids, table.config.filler).tolist()
    return plain, json.dumps([(span.start, span.stop, span.source) for span in spans])


def restore_image_ids(request: Any) -> None:
    """Undoes that, in vLLM's `EngineCoreRequest`. The front end keeps the list that it has."""
    if request.cache_salt:
        ids = list(request.prompt_token_ids)
        for start, stop, id_ in json.loads(request.cache_salt):
            ids[start:stop] = [id_] * (stop - start)
        request.prompt_token_ids, request.cache_salt = ids, None
