"""JetStream's tokenizer interface, and its padding and chunking of prompts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxtext_vllm.adapters.jetstream.engine_api import ResultTokens
from maxtext_vllm.config import Config
from maxtext_vllm.prompts import end_tokens, templated
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.torchless_tokenizer import read_without_torch

DEFAULT_PREFILL_BUCKETS = [2**n for n in range(4, 16)]

type Tokens = jax.Array | np.ndarray


def take_nearest_length(lengths: Sequence[int], length: int) -> int:
    return min((n for n in lengths if n >= length), default=max(lengths))


def _with_bos(tokens: Any, bos_id: int | None, is_bos: bool) -> np.ndarray:
    ids = np.asarray(tokens, np.int32)
    wanted = is_bos and bos_id is not None
    return np.insert(ids, 0, bos_id or 0) if wanted else ids


def pad_tokens(
    tokens: Any,
    bos_id: int | None,
    pad_id: int,
    is_bos: bool = True,
    prefill_lengths: Sequence[int] | None = None,
    max_prefill_length: int | None = None,
    jax_padding: bool = True,
) -> tuple[Tokens, int]:
    """Returns the tokens, padded to the least length that holds them, and their number.

    A prompt that is too long is refused, and never cut.
    """
    ids = _with_bos(tokens, bos_id, is_bos)
    lengths = prefill_lengths or DEFAULT_PREFILL_BUCKETS
    if max_prefill_length:
        lengths = [*(n for n in lengths if n < max_prefill_length), max_prefill_length]
    if len(ids) > max(lengths):
        raise ValueError(
            f"The prompt is too long: {len(ids)} tokens, and the largest prefill length is "
            f"{max(lengths)}. Give a larger one, or prefill in chunks."
        )
    padding = take_nearest_length(lengths, len(ids)) - len(ids)
    padded = np.pad(ids, (0, padding), constant_values=pad_id)
    return jax.device_put(padded) if jax_padding else padded, len(ids)


def chunk_and_pad_tokens(
    tokens: Any,
    bos_id: int | None,
    pad_id: int,
    is_bos: bool,
    chunk_size: int,
    prefill_lengths: Sequence[int] | None = None,
    max_prefill_length: int | None = None,
    jax_padding: bool = True,
) -> tuple[list[Tokens], list[int], list[Tokens]]:
    """Returns the padded chunks, their true lengths, and their `[1, padded]` positions.

    Padding repeats the last position.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be 1 or more, not {chunk_size}.")
    ids = _with_bos(tokens, bos_id, is_bos)
    chunks = []
    lengths = []
    positions = []
    for start in range(0, len(ids), chunk_size):
        part = ids[start : start + chunk_size]
        sizes = (prefill_lengths, max_prefill_length)
        chunk, length = pad_tokens(part, bos_id, pad_id, False, *sizes, jax_padding)
        places = start + np.minimum(np.arange(len(chunk), dtype=np.int32), length - 1)[None]
        chunks.append(chunk)
        lengths.append(length)
        positions.append(jax.device_put(places) if jax_padding else places)
    return chunks, lengths, positions


@dataclasses.dataclass(frozen=True)
class TokenizerParameters:
    path: str
    access_token: str | None = dataclasses.field(default=None, repr=False)
    use_chat_template: bool = False
    system_prompt: str = ""
    end_tokens: tuple[int, ...] = ()


class HuggingFaceTokenizer:
    def __init__(self, metadata: TokenizerParameters) -> None:
        self.metadata = metadata
        self.tokenizer = read_without_torch(ModelFiles(metadata.path, token=metadata.access_token))
        self.bos_id = self.tokenizer.bos_token_id
        self.eos_id = self.tokenizer.eos_token_id
        pads = self.tokenizer.pad_token_id, self.tokenizer.unk_token_id, self.eos_id, 0
        self.pad_id = next(id_ for id_ in pads if id_ is not None)
        self.stop_tokens = set(end_tokens(self.eos_id, metadata.end_tokens))

    def encode(
        self,
        s: str,
        *,
        is_bos: bool = True,
        prefill_lengths: Sequence[int] | None = None,
        max_prefill_length: int | None = None,
        jax_padding: bool = True,
    ) -> tuple[Tokens, int]:
        """Returns the padded token ids of a prompt, and their true number.

        With `is_bos`, plain text gets the special tokens that the tokenizer adds, if any.
        """
        chat = self.metadata.use_chat_template
        system = self.metadata.system_prompt if chat else ""
        config = Config(prompt=s, system_prompt=system, use_chat_template=chat, add_bos=is_bos)
        sizes = prefill_lengths, max_prefill_length
        ids = templated(config, self.tokenizer)
        return pad_tokens(ids, self.bos_id, self.pad_id, False, *sizes, jax_padding)

    def decode(self, token_ids: Any) -> str:
        return str(self.tokenizer.decode(np.ravel(token_ids).tolist(), skip_special_tokens=True))


class ReturnSample(NamedTuple):
    text: list[str]
    token_ids: list[int]


def process_result_tokens(
    tokenizer: HuggingFaceTokenizer,
    slots: int | Sequence[int],
    slot_max_length: int,
    result_tokens: ResultTokens,
    complete: np.ndarray,
    is_client_side_tokenization: bool = False,
) -> tuple[list[ReturnSample], np.ndarray]:
    """Returns each sample's new token and text, and which samples have now ended."""
    if isinstance(slots, int):
        data = result_tokens.get_result_at_slot(slots)
    else:
        data = result_tokens.get_result_at_slots(slots)
    complete = complete | (data.lengths > slot_max_length) | (data.valid[:, 0] == 0)
    samples = []
    for row, token in enumerate(data.tokens[:, 0].tolist()):
        ids = [] if complete[row] else [token]
        complete[row] |= token in tokenizer.stop_tokens
        silent = complete[row] or is_client_side_tokenization
        samples.append(ReturnSample([] if silent else [tokenizer.decode(ids)], ids))
    return samples, complete
