"""Token ids between Tunix's trainer and the sampler, so that both see the same sequence."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tunix.generate.tokenizer_adapter import TokenizerAdapter

from maxtext_vllm import prompts
from maxtext_vllm.adapters.tunix.model import NO_TOKEN
from maxtext_vllm.compat.tunix.later_turns import continue_conversations
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)


def whole_numbers(row: Any) -> list[int]:
    """Returns a row as a list of ints, and raises unless it is a flat list of whole numbers.

    Anything else would fail within a step, which other calls share.
    """
    values = np.asarray(row)
    if values.ndim != 1 or values.dtype.kind not in "iuf" or (values % 1 != 0).any():
        raise ValueError("A row of token ids must be a flat list of whole numbers.")
    return list(values.astype(np.int64).tolist())


class RolloutTokens:
    """A rollout's tokenizer, end tokens and pad id.

    Tunix's trainer takes every token that equals the pad id for padding. A prompt may hold any
    token of the vocabulary, and a model may sample any. So by default the pad id is outside the
    vocabulary.
    """

    def __init__(self, tokenizer: Any, ends: Iterable[int], pad_id: int | None = None) -> None:
        plain = tokenizer is not None and not isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer = TokenizerAdapter(tokenizer) if plain else tokenizer
        self.ends = prompts.end_tokens(None if tokenizer is None else tokenizer.eos_id(), ends)
        self.pad = NO_TOKEN if pad_id is None else pad_id
        self._warned = False
        # SentencePiece takes neither of transformers' keywords, and decodes no special token.
        self._from_transformers = hasattr(tokenizer, "all_special_ids")
        if self._from_transformers:
            continue_conversations()

    def require_tokenizer(self, option: str) -> None:
        if self._tokenizer is None:
            raise ConfigError(f"{option} needs a tokenizer. Give the rollout one, or drop it.")

    def encode(self, text: str) -> list[int]:
        """Returns a prompt's ids, as transformers gives them.

        A tokenizer of another kind gives one BOS, as it does in Tunix.
        """
        if self._tokenizer is None:
            raise ConfigError("This rollout has no tokenizer. Give it one, or prompt_token_ids.")
        if self._from_transformers:
            return prompts.encode(self._tokenizer, text)
        bos = self._tokenizer.bos_id()
        first = [bos] if (bos or 0) > 0 else []
        return list(self._tokenizer.dedup_bos_ids([*first, *self._tokenizer.encode(text)]))

    def encode_words(self, text: str) -> list[int]:
        """Returns the ids of words as they would stand within a text, with no token added."""
        if self._from_transformers:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        added = self._tokenizer.encode("")
        return [id_ for id_ in self._tokenizer.encode(text) if id_ not in added]

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        if skip_special_tokens and self._from_transformers:
            return str(self._tokenizer.decode(ids, skip_special_tokens=True))
        return "" if self._tokenizer is None else str(self._tokenizer.decode(ids))

    def left_padded(self, rows: Sequence[Sequence[int]], least: int) -> np.ndarray:
        longest = max(map(len, rows))
        width = least if longest <= least else 1 << (longest - 1).bit_length()
        return np.array([[self.pad] * (width - len(row)) + list(row) for row in rows], np.int32)

    def watch_for_pad(self, rows: Iterable[Sequence[int]]) -> None:
        if not self._warned and any(self.pad in row for row in rows):
            self._warned = True
            logger.warning(
                "A sequence holds the pad id %d, which Tunix will hide from the trainer. Drop "
                "MaxTextRollout's pad_id to rule that out.",
                self.pad,
            )
