"""The keys of MaxText's sft.yml, dpo.yml and distillation.yml."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field

from maxtext_vllm.adapters.tunix.train.settings import common, refusals, rl
from maxtext_vllm.adapters.tunix.train.settings.common import Names, OrUnset, Positive, Share, Whole
from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.arguments import read_arguments, typed_arguments
from maxtext_vllm.config.schema import Count
from maxtext_vllm.errors import ConfigError

# What base.yml has for another of MaxText's pipelines, which its other files leave in place.
_PLACEHOLDER = "c4/en:3.1.0"
_IN_BASE = {
    "dataset_name": _PLACEHOLDER,
    "eval_dataset_name": _PLACEHOLDER,
    "eval_split": "validation",
}
_OTHER_NAMES = {"hf_path": "dataset_name", "hf_name": "hf_subset", "hf_eval_split": "eval_split"}
_MAXTEXT_TOKENIZERS = "src/maxtext/assets/"
_CONFIG_DEFAULTS = {"use_chat_template": True, "decode_sampling_temperature": 1.0}


class Task(common.Task, frozen=True):
    batch_size: OrUnset[Count] = None
    gradient_accumulation_steps: Count = 1
    steps: OrUnset[Count] = None
    learning_rate_final_fraction: Share = 0.1


class Settings(Task, common.Settings, frozen=True):
    MEASURE: ClassVar[str] = "loss"

    train_data_columns: Names = []
    eval_data_columns: Names = []
    eval_steps: OrUnset[Whole] = None
    add_eos: bool = True

    def rows_in_batch(self, config: Config, devices: int) -> int:
        if self.batch_size and config.per_device_batch_size != Config().per_device_batch_size:
            raise ConfigError("batch_size replaces per_device_batch_size. Set only one.")
        rows = self.batch_size or int(config.per_device_batch_size * devices)
        if not rows:
            raise ConfigError("per_device_batch_size leaves a batch no row. Raise it.")
        return rows * self.gradient_accumulation_steps


class SftTask(Task, frozen=True):
    learning_rate: common.NonNegative = 2e-5


class SftSettings(SftTask, Settings, frozen=True):
    COMMAND: ClassVar[str] = "train-sft"
    TASK: ClassVar[type[common.Task]] = SftTask

    sft_train_on_completion_only: bool = True


class DpoTask(Task, frozen=True):
    learning_rate: common.NonNegative = 5e-7
    gradient_clipping_threshold: common.NonNegative = 10.0
    dpo_beta: Positive = 0.1
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0


class DpoSettings(DpoTask, Settings, frozen=True):
    COMMAND: ClassVar[str] = "train-dpo"
    TASK: ClassVar[type[common.Task]] = DpoTask

    max_prompt_length: OrUnset[Count] = None


class DistillTask(Task, frozen=True):
    learning_rate: common.NonNegative = 2e-4
    distill_alpha: Share = 0.5
    distill_temperature: Positive = 1.0
    distill_on_policy: bool = False


class DistillSettings(DistillTask, Settings, frozen=True):
    COMMAND: ClassVar[str] = "train-distill"
    TASK: ClassVar[type[common.Task]] = DistillTask

    sft_train_on_completion_only: bool = True
    teacher_overrides: dict[str, Any] = Field(default={}, repr=False)  # It may hold a token.

    @property
    def without_images(self) -> str | None:
        return self.COMMAND

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.distill_on_policy:
            if "distill_alpha" in self.model_fields_set and self.distill_alpha != 1:
                raise ConfigError(
                    "On its own samples a student learns only from the teacher. Set "
                    "distill_alpha=1, or leave it unset."
                )
            unread = "train_data_columns eval_data_columns sft_train_on_completion_only add_eos"
            self.refuse_unread(unread, "with distill_on_policy")
        return self

    def teacher(self, student: Config) -> Config:
        """Returns the teacher's settings. It computes in the student's dtype, by default."""
        shared = {"dtype": student.dtype, "hf_access_token": student.token}
        teacher = make_config(shared | self.teacher_overrides)
        if not (teacher.hf_model_name or teacher.model_name or teacher.hf_config_path):
            raise ConfigError("Name the teacher, with teacher_overrides.hf_model_name=MODEL.")
        teacher.require_unquantized("A teacher")
        return teacher


KINDS: tuple[type[Settings], ...] = SftSettings, DpoSettings, DistillSettings


def read_settings(command: str, argv: Sequence[str | os.PathLike[str]]) -> tuple[Settings, Config]:
    kind = next(each for each in KINDS if command == each.COMMAND)
    given, typed = read_arguments(argv), typed_arguments(argv)
    if given.get("eval_dataset_name") == _PLACEHOLDER:  # The file is over MaxText's base.yml.
        given = {k: v for k, v in given.items() if _IN_BASE.get(k, ()) != v}
    teacher = common.section_of(given, "teacher_overrides")
    common.section_of(typed, "teacher_overrides")
    given = _with_our_names(given, kind) | _with_our_names(typed, kind)
    given["teacher_overrides"] = teacher
    refusals.refuse_unimplemented(given, kind, [*KINDS, rl.Settings])
    for key in "algo", "max_prompt_length", "teacher_overrides":
        if key not in kind.model_fields:
            given.pop(key, None)
    settings, config = common.sorted_out(kind, given, _CONFIG_DEFAULTS)
    if config.profiler:
        raise ConfigError(f"profiler is not implemented in {command}. Leave it unset.")
    if isinstance(settings, DistillSettings) and settings.distill_on_policy:
        rl.check_lengths(config)
    else:
        config.require_unquantized(f"The model of {command}")
    return settings, config


def _with_our_names(given: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Flattens MaxText's sections, and gives its keys for data the names that `train-rl` has."""
    given |= common.section_of(given, "dpo")
    if kind is DistillSettings:
        given |= common.section_of(given, "student_overrides")
    if given.get("dataset_name") or given.get("hf_train_files"):  # A file's own dataset gives way.
        given.pop("hf_path", None)
    for theirs, ours in _OTHER_NAMES.items():
        if value := given.pop(theirs, None):
            given.setdefault(ours, value)
    tokenizer = str(given.get("tokenizer_path"))
    if tokenizer.startswith(_MAXTEXT_TOKENIZERS) and not Path(tokenizer).exists():
        del given["tokenizer_path"]  # A copy of the model's own.
    return given
