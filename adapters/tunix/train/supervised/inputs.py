"""The data and the teacher of SFT, DPO and distillation, checked before a model loads."""

from typing import Any

import jax

from maxtext_vllm.adapters.tunix.train import models
from maxtext_vllm.adapters.tunix.train.data.examples import Demonstrations, Preferences
from maxtext_vllm.adapters.tunix.train.data.images import Images
from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths, lengths_for, prompt_limit
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker
from maxtext_vllm.adapters.tunix.train.data.rows import Rows, digest, read_splits
from maxtext_vllm.adapters.tunix.train.settings.supervised import (
    DistillSettings,
    DpoSettings,
    Settings,
)
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.transformer import default_dtype
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.utils.integers import cdiv

HELD_OUT_ROWS = 256  # With no `eval_steps`.


class Inputs:
    """With `on_policy` the rows are prompts, and otherwise examples."""

    def __init__(self, settings: Settings, config: Config) -> None:
        self._settings = settings
        self._config = config
        model, self.tokenizer = models.checked_model(settings, config)
        self._positions = model.max_positions
        self.teacher = self._teacher(settings) if isinstance(settings, DistillSettings) else None
        self.on_policy = isinstance(settings, DistillSettings) and settings.distill_on_policy
        self.mesh = models.trainer_mesh(settings, config, jax.devices())
        self.batch_size = size = settings.rows_in_batch(config, self.mesh.size)
        self.images = Images(settings, config, self.tokenizer)
        self.maker = self._maker(settings.train_data_columns)

        wanted = HELD_OUT_ROWS if settings.eval_steps is None else settings.eval_steps * size
        split, testing = read_splits(settings, config, wanted)
        self.images.look_at(split, testing)
        self.held_out: list[Any] = []
        if testing:
            columns = settings.eval_data_columns if testing.rows is not split.rows else []
            maker = self._maker(columns) if columns else self.maker
            self.held_out = Rows(testing, maker, wanted, prepared=None).first
        self.rows = Rows(split, self.maker, settings.steps and settings.steps * size, self.held_out)
        if not self.rows.first or (testing and not self.held_out):
            lacking = testing if testing and self.rows.first else split
            raise ConfigError(
                f"{lacking.title} has no row that can be used. Check max_target_length. With "
                "eval_steps=0, no row is held out."
            )
        self.total_rows = len(self.rows) * settings.num_epoch
        self.steps = min(cdiv(self.total_rows, size), settings.steps or self.total_rows)
        self.lengths = self._lengths()

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size // self._settings.gradient_accumulation_steps,
            "training_data": self.rows.digest,
            "held_out_data": digest(self.held_out),
            "teacher": self.teacher and self.teacher.source,
            "decode_sampling": sampling_options(self._config) if self.on_policy else None,
        }

    def _teacher(self, settings: DistillSettings) -> Config:
        config = settings.teacher(self._config)
        model, tokenizer = models.checked_model(settings, config)
        own, its = self.tokenizer.get_vocab(), tokenizer.get_vocab()
        plain = own.keys() - self.tokenizer.get_added_vocab().keys()
        if other := [word for word in plain | (own.keys() & its) if own[word] != its.get(word)]:
            raise ConfigError(
                f"The teacher's tokenizer differs from the student's in {len(other)} tokens, such "
                f"as {min(other)!r}. Choose a teacher with the same tokenizer."
            )
        self._positions = min(self._positions, model.max_positions)
        stored = config.weight_dtype or config.dtype or default_dtype(jax.devices()[0])
        return config.model_copy(update={"weight_dtype": jax.numpy.dtype(stored).name})

    def _maker(self, columns: list[str]) -> Any:
        settings, config = self._settings, self._config
        limit = prompt_limit(config, self._positions)  # It also checks `max_target_length`.
        if self.on_policy:
            return PromptMaker(settings, config, self.tokenizer, limit)
        settings.refuse_unread("prompt_column", "beside train_data_columns")
        limit = config.max_target_length or self._positions
        arguments = settings, config, self.tokenizer, self.images, columns, limit
        if isinstance(settings, DpoSettings):
            return Preferences(*arguments, prompt_limit=settings.max_prompt_length)
        completion_only = getattr(settings, "sft_train_on_completion_only", True)
        return Demonstrations(*arguments, completion_only=completion_only)

    def _lengths(self) -> Lengths:
        known = [*self.rows.first, *self.held_out]
        if self.on_policy:
            lengths = lengths_for(self._config, self._positions, self.maker, known)
        else:
            longest = max(len(each.ids) for example in known for each in example.sequences)
            if self.rows.is_lazy:
                longest = self._config.max_target_length or self._positions
            lengths = Lengths(0, longest, longest)
        lengths.check_fits(self._settings.max_seq_token_per_tpu)
        return lengths
