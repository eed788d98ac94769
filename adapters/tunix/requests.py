"""The requests of several calls in one vLLM engine, whose steps they share."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from maxtext_vllm.adapters.vllm.media.trainers_images import without_image_ids
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.utils.call_queue import Call, Pending


@dataclasses.dataclass
class _Batch:
    """One call's requests. The first to fail ends it."""

    ids: list[str]
    rows: list[list[int]]
    results: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: Exception | None = None

    def done(self) -> bool:
        return self.error is not None or len(self.results) == len(self.ids)

    def in_order(self) -> list[Any]:
        if self.error:
            raise self.error
        for id_, row in zip(self.ids, self.rows, strict=True):
            self.results[id_].prompt_token_ids = row  # vLLM's lack the ids of images.
        return [self.results[id_] for id_ in self.ids]


class Requests:
    """The requests in a rollout's engine. Only the engine's thread uses this.

    vLLM is imported late, once its environment is set.
    """

    def __init__(
        self, engine: Any, tokens: RolloutTokens, max_positions: int, images: ImageTable | None
    ) -> None:
        self._images = images
        self._engine = engine
        self._tokens = tokens
        self._max_positions = max_positions
        self._vocab_size = engine.model_config.get_vocab_size()
        self._ids = map(str, itertools.count())
        self._batches: dict[str, _Batch] = {}  # By unfinished request.

    def start[T](
        self,
        call: Call,
        rows: list[list[int]],
        options: list[dict[str, Any]],
        finish: Callable[[list[Any]], T],
    ) -> Pending[T]:
        """Adds a request for each row. Once all have ended, `finish` gets vLLM's results."""
        from vllm.inputs import tokens_input

        from maxtext_vllm.compat.vllm.front_end.detokenizer import decoding_with

        self._check(rows, options)
        params = [self._sampling_params(each) for each in options]
        batch = _Batch([next(self._ids) for _ in rows], rows)
        call.on_undo(self._abort, batch.ids)
        for id_, row, each in zip(batch.ids, rows, params, strict=True):
            decode = functools.partial(self._decode, batch, each.skip_special_tokens)
            plain, salt = without_image_ids(row, self._images)
            with decoding_with(decode if each.stop else None):
                self._engine.add_request(id_, tokens_input(plain, cache_salt=salt), each)
            self._batches[id_] = batch
        return Pending(self._step, batch.done, lambda: finish(batch.in_order()))

    def _check(self, rows: list[list[int]], options: list[dict[str, Any]]) -> None:
        if not rows or not all(rows):
            raise ValueError("There is no prompt, or one is empty.")
        end = self._images.end_id if self._images else self._vocab_size
        if not 0 <= min(map(min, rows)) <= max(map(max, rows)) < end:
            raise ValueError(
                f"A token id is outside the vocabulary of {self._vocab_size}. Is it padding?"
            )
        if (longest := max(map(len, rows))) >= self._max_positions:
            raise ValueError(
                f"A prompt of {longest} tokens leaves none of the model's {self._max_positions} "
                "positions for a completion. Shorten it."
            )
        # At the model's last position, vLLM ends the completion.
        needed = min(longest + options[0]["max_tokens"], self._max_positions)
        if needed > (room := self._engine.model_config.max_model_len):
            raise ValueError(
                f"A prompt and its completion need {needed} tokens, and there is room for {room}. "
                "Shorten them, or raise kv_cache_size in the config that the rollout was made "
                "with: in a cluster, the one for training."
            )

    def _sampling_params(self, options: dict[str, Any]) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(**options | {"output_kind": RequestOutputKind.FINAL_ONLY})
        if params.n != 1:
            raise ConfigError("A rollout gives one sample a row. Repeat the prompt, and drop n.")
        if params.stop:
            self._tokens.require_tokenizer("stop")
        if params.bad_words:
            self._tokens.require_tokenizer("bad_words")
            tokenizer = types.SimpleNamespace(
                encode=lambda text, add_special_tokens: self._tokens.encode_words(text),
                max_token_id=self._vocab_size - 1,
            )
            params.update_from_tokenizer(tokenizer)
        return params

    def _decode(self, batch: _Batch, skip_special_tokens: bool, ids: list[int]) -> str:
        """Returns the text of `ids`. An error fails only this batch, and is not raised.

        This runs within a step, where an exception would end every call.
        """
        try:
            return self._tokens.decode(ids, skip_special_tokens)
        except Exception as error:  # A model may have more tokens than its tokenizer.
            batch.error = error
            return ""

    def _step(self) -> None:
        for result in self._engine.step():
            batch = self._batches.pop(result.request_id)
            batch.results[result.request_id] = result
            if result.outputs[0].finish_reason == "error":
                batch.error = _error(result.outputs[0].stop_reason or "")

    def _abort(self, ids: list[str]) -> None:
        self._engine.abort_request(ids)
        for id_ in ids:
            self._batches.pop(id_, None)


def _error(reason: str) -> Exception:
    from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST

    if reason.startswith(BAD_REQUEST):
        return ValueError(reason.removeprefix(BAD_REQUEST))
    return FloatingPointError("The logits are not finite. Has the training diverged?")
