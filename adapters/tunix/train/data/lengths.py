"""How long prompts and completions may be, from the settings, the model and the data."""

import dataclasses
from collections.abc import Iterable, Sequence

from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker, Row
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

# MaxText's rl.yml has these.
_PROMPT = 256
_TARGET = 1024


@dataclasses.dataclass(frozen=True)
class Lengths:
    """A run's limits, in tokens. A completion also ends when it and its prompt reach `total`."""

    prompt: int
    completion: int
    total: int

    def check_fits(self, max_tokens: int | None) -> None:
        if max_tokens and max_tokens < self.total:
            raise ConfigError(
                f"max_seq_token_per_tpu={max_tokens} is less than the longest sample, of "
                f"{self.total} tokens. Raise it, or lower max_target_length."
            )


def prompt_limit(config: Config, positions: int) -> int:
    """Returns the most tokens that the prompt of a row may have."""
    if (config.max_target_length or 0) > positions:
        raise ConfigError(
            f"max_target_length={config.max_target_length} is over the model's {positions} "
            "positions. Lower it."
        )
    room = (config.max_target_length or positions) - 1
    return min(config.prefill_limit or room, room)


def choose_lengths(config: Config, positions: int, prompts: Sequence[int]) -> Lengths:
    """Returns a run's limits. `prompts` has the number of tokens of each row that it uses."""
    given, total = config.prefill_limit, config.max_target_length
    prompt = prompt_limit(config, positions) if given else max(prompts)
    if total:
        completion = total - (given or min(prompts))
    else:
        completion = min(_TARGET - min(given or _PROMPT, _PROMPT), positions - min(prompts))
        total = min(prompt + completion, positions)
    return Lengths(prompt, completion, total)


def lengths_for(config: Config, positions: int, maker: PromptMaker, rows: Iterable[Row]) -> Lengths:
    """Returns the limits for these rows, and for the later ones that `maker` has only checked.

    Those have at most as many tokens as bytes, besides what the template adds.
    """
    prompts = [row.length for row in rows]
    if maker.longest:
        maker.limit = min(maker.limit, maker.longest + max(prompts))
        prompts = [1, maker.limit]
    return choose_lengths(config, positions, prompts)
