"""Checks prompt embeddings in the front end, as files and as tensors."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import pybase64
import torch
from vllm.config import ModelConfig
from vllm.utils.sparse_utils import check_sparse_tensor_invariants_threadsafe

from maxtext_vllm.adapters.vllm.options import refuse

_NAME = "prompt_embeds"
_MAX_PICKLE_BYTES = 4096  # One tensor's description takes about 200.


def check_file(encoded: str | bytes) -> None:
    """Refuses a file that would take more memory than its own size, without reading its numbers."""
    try:
        is_plain = _holds_one_tensor(pybase64.b64decode(encoded, validate=True))
    except Exception:  # torch raises errors of many types.
        is_plain = False
    if not is_plain:
        what = "one dense tensor [tokens, hidden size], not empty"
        refuse(_NAME, f"must be {what}, written by torch.save and encoded in base64")


def _holds_one_tensor(data: bytes) -> bool:
    records = zipfile.ZipFile(io.BytesIO(data)).infolist()
    pickled = sum(each.file_size for each in records if each.filename.lower().endswith(".pkl"))
    if sum(each.file_size for each in records) > len(data) or pickled > _MAX_PICKLE_BYTES:
        return False
    numbers = sum(each.file_size for each in records if "/data/" in each.filename)
    with check_sparse_tensor_invariants_threadsafe():
        tensor = torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
    return _is_dense(tensor) and 0 < tensor.nbytes <= numbers


def checked_rows(tensor: Any, model: ModelConfig) -> torch.Tensor:
    """Returns the rows in the model's dtype: the prefix cache knows them only by their bytes."""
    width = model.get_hidden_size()
    if not _is_dense(tensor) or tensor.is_meta or not tensor.is_floating_point():
        refuse(_NAME, f"must be a dense torch tensor of floats, [tokens, {width}]")
    rows: torch.Tensor = tensor[0] if tensor.ndim == 3 and len(tensor) == 1 else tensor
    if rows.shape[1:] != (width,) or not len(rows):
        refuse(_NAME, f"must have the shape [tokens, {width}], not {list(tensor.shape)}")
    rows = rows.detach().to("cpu", model.dtype)
    if not rows.isfinite().all():
        refuse(_NAME, f"holds a number that is not finite in {model.dtype}. Correct it")
    return rows


def checked_prompt(prompt: Mapping[str, Any], model: ModelConfig) -> dict[str, Any]:
    """Returns a prompt in which the places of tokens, and only those, have rows of -0.0.

    vLLM's prefix cache would take token 0 and an embedding of zeros for the same.
    """
    if prompt.get("multi_modal_data"):
        refuse(_NAME, "would replace the prompt's images too. Give both as parts of a chat message")
    rows = checked_rows(prompt[_NAME], model) + 0.0
    ids, are_tokens = prompt.get("prompt_token_ids"), prompt.get("prompt_is_token_ids")
    if ids is not None or are_tokens is not None:
        if not len(ids or ()) == len(are_tokens or ()) == len(rows):
            others = "prompt_token_ids and prompt_is_token_ids"
            refuse(_NAME, f"needs both of {others}, with an item for each row, or neither")
        rows[torch.tensor(are_tokens, dtype=torch.bool)] = -0.0
    return {**prompt, _NAME: rows}


def require_places(prompt: Mapping[str, Any]) -> None:
    """Refuses a chat with images that has lost the place of an embedding."""
    tensors, marker = prompt.get("_prompt_embeds", ((), None))
    if tensors and prompt["prompt_token_ids"].count(marker) != len(tensors):
        remedy = "The chat template must write each, and truncate_prompt_tokens must keep it"
        refuse(_NAME, f"does not have one place in the prompt for each part. {remedy}")


def check_beside_images(engine_input: Any, model: ModelConfig) -> None:
    """Checks embeddings that travel as images do, and puts token 0 in their places.

    vLLM leaves a token there that it has added to the tokenizer, and which the model may lack.
    """
    for index, place in enumerate(engine_input.get("mm_placeholders", {}).get(_NAME, ())):
        checked_rows(engine_input["mm_kwargs"][_NAME][index]["embedding"].data, model)
        own = slice(place.offset, place.offset + place.length)
        engine_input["prompt_token_ids"][own] = [0] * place.length


def _is_dense(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_nested
