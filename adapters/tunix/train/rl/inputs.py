"""The data, rewards and environment of `train-rl` and `evaluate`, checked before a model loads."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from maxtext_vllm.adapters.tunix.train import models, processes
from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths, lengths_for, prompt_limit
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker, Row
from maxtext_vllm.adapters.tunix.train.data.rows import PREPARED_ROWS, Rows, Split, read_splits
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.rl.environments import Environments
from maxtext_vllm.adapters.tunix.train.rl.episodes import Sampler
from maxtext_vllm.adapters.tunix.train.rollout import Rollout
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError


class Inputs:
    """`prepare` completes it, once the rows have been chosen."""

    lengths: Lengths
    rewards: Rewards

    def __init__(self, settings: Settings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self.model, self.tokenizer = models.checked_model(settings, config)
        limit = prompt_limit(config, self.model.max_positions)
        self.prompts = PromptMaker(settings, config, self.tokenizer, limit)
        self.environments = None
        if settings.env_class:
            self.environments = Environments(settings, config, self.tokenizer)

    def prepare(self, *sets: Sequence[Row]) -> None:
        """Chooses the lengths, and tries the rewards and the environment on each set of rows."""
        settings, config = self._settings, self._config
        rows = [row for each in sets for row in each]
        self.lengths = lengths = lengths_for(config, self.model.max_positions, self.prompts, rows)
        lengths.check_fits(settings.max_seq_token_per_tpu)
        if settings.overlong_buffer_length > lengths.completion:
            raise ConfigError(
                f"rl.overlong_buffer_length is over the {lengths.completion} tokens that a "
                "completion may have. Lower it."
            )
        # A reward in MaxText's form may read these.
        chosen = {
            "max_prefill_predict_length": lengths.prompt,
            "max_target_length": config.max_target_length or lengths.total,
        }
        self.rewards = Rewards(settings, config.model_copy(update=chosen))
        for each in filter(None, sets):
            _require_same_columns(each)
            processes.from_first(lambda: self.rewards.check(each, settings.num_generations))  # noqa: B023
        if self.environments:
            self.environments.check(rows[0])

    def sampler(self, rollout: Rollout) -> Sampler:
        return Sampler(rollout, self.prompts, self.lengths, self.environments)


@dataclasses.dataclass(frozen=True)
class Data:
    training: Rows[Row]
    held_out: list[Row]


def load_data(
    settings: Settings, config: Config, prompts: PromptMaker, prepared: int | None = PREPARED_ROWS
) -> Data:
    split, testing = read_splits(settings, config, float("inf") if settings.num_test_batches else 0)
    prompts.images.look_at(split, testing)
    held_out = held_out_rows(settings, testing, prompts) if testing else []
    rows = Rows(split, prompts, settings.training_rows, held_out, prepared)
    if len(rows) < settings.training_rows:
        longer = f" Or raise {prompts.limit_key}." if rows.has_long_rows else ""
        raise ConfigError(
            f"{split.title} has {len(rows)} rows to train on, and num_batches, batch_size and "
            f"train_fraction ask for {settings.training_rows}. Lower num_batches; num_epoch "
            f"repeats the data.{longer}"
        )
    return Data(rows, held_out)


def held_out_rows(
    settings: Settings, split: Split, prompts: PromptMaker, whole: bool = False
) -> list[Row]:
    end = settings.num_test_batches * (settings.eval_batch_size or settings.batch_size)
    rows = Rows(split, prompts, None if whole else end, prepared=None)
    if not (chosen := rows.first[settings.test_batch_start_index :]):
        longer = f" Or raise {prompts.limit_key}." if rows.has_long_rows else ""
        raise ConfigError(
            f"{split.title} has no row to evaluate on. Check test_batch_start_index, which "
            f"counts rows, or set num_test_batches=0.{longer}"
        )
    return chosen


def _require_same_columns(rows: Sequence[Row]) -> None:
    """Raises unless all rows have the same columns.

    A reward function would get None for the answer that a row lacks, and score it 0.
    """
    names: set[Any] = {name for row in rows for name in row.columns}
    for row in rows:
        if missing := names - row.columns.keys():
            raise ConfigError(
                f"{row.place} lacks {min(missing)!r}, which other rows have. Add it, as null if "
                "it has no value."
            )
