"""Token ids between Tunix's trainer and the sampler, so that both see the same sequence."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tunix.generate.tokenizer_adapter import TokenizerAdapter

from maxtext_vllm.adapters.tunix.model import NO_TOKEN
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)


def whole_numbers(row: Any) -> list[int]:
    """Anything else would fail within a step, which other calls share."""
    values = np.asarray(row)
    if values.ndim != 1 or values.dtype.kind not in "iuf" or (values % 1 != 0).any():
        raise ValueError("A row of token ids must be a flat list of whole numbers.")
    return list(values.astype(np.int64).tolist())


class RolloutTokens:
    """Tunix's trainer takes every token that equals the pad id for padding.

    A tokenizer that pads with its end token would so hide each turn's end from the trainer, but not
    from the sampler. Then the unknown token pads instead, or else an id outside the vocabulary.
    """

    def __init__(self, tokenizer: Any, ends: Iterable[int], pad_id: int | None) -> None:
        plain = tokenizer is not None and not isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer = TokenizerAdapter(tokenizer) if plain else tokenizer
        self._bos: Any = None
        eos = None
        pads = []
        if tokenizer is not None:
            eos = tokenizer.eos_id()
            self._bos = tokenizer.bos_id()
            with contextlib.suppress(ValueError):  # SentencePiece, with no pad token.
                pads.append(tokenizer.pad_id())
            pads.append(getattr(tokenizer, "unk_token_id", None))
        self.ends: list[int] = list(dict.fromkeys(id_ for id_ in (eos, *ends) if id_ is not None))
        spare = (id_ for id_ in pads if id_ is not None and id_ not in (self._bos, *self.ends))
        self.pad: int = next(spare, NO_TOKEN) if pad_id is None else pad_id
        self._warned = False
        # SentencePiece takes neither of transformers' keywords, and decodes no special token.
        self._from_transformers = hasattr(tokenizer, "all_special_ids")

    def require_tokenizer(self, option: str) -> None:
        if self._tokenizer is None:
            raise ConfigError(f"{option} needs a tokenizer. Give the rollout one, or drop it.")

    def encode(self, text: str) -> list[int]:
        """With exactly one BOS if the tokenizer has one, as in Tunix's own rollouts."""
        if self._tokenizer is None:
            raise ConfigError("This rollout has no tokenizer. Give it one, or prompt_token_ids.")
        ids = list(self._tokenizer.encode(text))
        while ids[:2] == [self._bos] * 2:
            del ids[0]
        return [self._bos, *ids] if (self._bos or 0) > 0 and ids[:1] != [self._bos] else ids

    def encode_words(self, text: str) -> list[int]:
        """As they would stand within a text."""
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
                "A sequence holds the pad id %d, which Tunix will hide from the trainer. Give "
                "MaxTextRollout pad_id=-1 to rule that out.",
                self.pad,
            )
