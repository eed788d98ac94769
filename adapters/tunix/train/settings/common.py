"""The keys that every training command takes. Most defaults are those of MaxText's base.yml."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import Count, Dtype, Keys, MeshSize, Text, scalar
from maxtext_vllm.errors import ConfigError, suggest
from maxtext_vllm.training.packing import SHORTEST
from maxtext_vllm.training.scorer import Remat


def none_if_unset(value: Any) -> Any:
    return None if str(value).lower() in ("", "none", "null", "-1") else value


def _none_if_zero(value: int | None) -> int | None:
    return value or None


def listed(value: Any) -> Any:
    names = value.split(",") if isinstance(value, str) else value or []
    return [str(name).strip() for name in names if str(name).strip()]


type OrUnset[T] = Annotated[T | None, BeforeValidator(none_if_unset)]
type Fraction = Annotated[float, Field(gt=0, le=1)]
type Names = Annotated[list[str], BeforeValidator(listed)]
type NonNegative = Annotated[float, Field(ge=0)]
type Positive = Annotated[float, Field(gt=0)]
type Share = Annotated[float, Field(ge=0, le=1)]
type Whole = Annotated[int, Field(ge=0)]

_REMAT_POLICIES = "^(none|full|custom|minimal.*|save_.*|qkv_proj_offloaded)$"


class Section(
    pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
):
    pass


class Task(Section, frozen=True):
    """The settings that decide the weights and the reported figures. A run must keep them."""

    num_epoch: Count = 1
    data_shuffle_seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    enable_checkpointing: bool = True

    learning_rate: NonNegative = 3e-5
    learning_rate_schedule_steps: OrUnset[Count] = None
    warmup_steps_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    adam_b1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    adam_b2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    adam_eps: Positive = 1e-8
    adam_eps_root: NonNegative = 0.0
    adam_weight_decay: NonNegative = 0.1
    mu_dtype: Dtype = None
    gradient_clipping_threshold: NonNegative = 1.0

    enable_lora: bool = False
    lora_rank: Whole = 0
    lora_alpha: NonNegative = 0.0
    lora_module_path: Text = None
    lora_weight_qtype: OrUnset[Literal["nf4", "int4", "int8"]] = None
    lora_tile_size: OrUnset[Count] = None
    init_weights_seed: Whole = 0


class Settings(Task, frozen=True):
    """All of a run's settings: `Task`'s, and those that may change when the run resumes.

    Data is compared by its content.
    """

    COMMAND: ClassVar[str]
    MEASURE: ClassVar[str]  # What each step reports, and the run plots.
    TASK: ClassVar[type[Task]]

    dataset_name: Text = None
    eval_dataset_name: Text = None
    dataset_encoding: Text = None
    hf_subset: Text = None
    hf_train_files: Text = None
    hf_eval_files: Text = None
    train_split: str = "train"
    eval_split: str = "test"
    enable_data_shuffling: bool = True
    chat_template: Text = None
    chat_template_path: Text = None
    prompt_column: Text = None
    train_image_column: Text = "image"
    eval_image_column: Text = "image"
    image_placeholder: Annotated[str, Field(min_length=1)] = "<|image|>"
    mm_processor_kwargs: Keys = {}  # As vLLM names them.
    eval_interval: int = -1

    base_output_directory: Text = None
    run_name: Text = None
    resume_despite: Names = []
    checkpoint_period: Count = 500
    max_num_checkpoints_to_keep: OrUnset[Count] = 10
    async_checkpointing: bool = False
    enable_tensorboard: bool = True
    enable_wandb: bool = False
    wandb_project_name: str = "maxtext"
    wandb_run_name: Text = None
    log_period: Count = 100
    debug: bool = False

    max_seq_token_per_tpu: Annotated[Whole | None, AfterValidator(_none_if_zero)] = None
    remat_policy: Annotated[str, Field(pattern=_REMAT_POLICIES)] = "custom"
    ici_fsdp_parallelism: MeshSize = -1

    # As `jax.distributed.initialize` names them.
    coordinator_address: Text = None
    num_processes: OrUnset[Count] = None
    process_id: OrUnset[Whole] = None

    @property
    def remat(self) -> Remat:
        """Returns which layers are recomputed. MaxText's other policies each keep a part."""
        named: dict[str, Remat] = {"none": "none", "full": "full"}
        return named.get(self.remat_policy, "auto")

    @property
    def without_images(self) -> str | None:
        """Names what keeps this run from taking images, if anything does."""
        return None

    @pydantic.model_validator(mode="after")
    def _shared_keys_agree(self) -> Self:
        if (self.max_seq_token_per_tpu or SHORTEST) < SHORTEST:
            raise ConfigError(
                f"max_seq_token_per_tpu must be {SHORTEST} or more, or 0 for no limit."
            )
        if self.enable_lora and not (self.lora_rank and self.lora_alpha):
            raise ConfigError("LoRA needs lora.lora_rank and lora.lora_alpha. Set both above 0.")
        lora = [name for name in Task.model_fields if name.startswith("lora_")]
        if not self.enable_lora and (given := [name for name in lora if getattr(self, name)]):
            raise ConfigError(f"lora.{given[0]} has no effect without lora.enable_lora=true.")
        if self.chat_template and self.chat_template_path:
            raise ConfigError("chat_template and chat_template_path are both set. Drop one.")
        named = self.coordinator_address not in (None, "auto")
        if {self.num_processes is not None, self.process_id is not None} != {named} or (
            (self.process_id or 0) >= (self.num_processes or 1)
        ):
            raise ConfigError(
                "For several hosts, give coordinator_address=HOST:PORT, num_processes, and a "
                "process_id below that. Or give only coordinator_address=auto."
            )
        return self

    def refuse_unread(self, names: str, reason: str) -> None:
        """Raises if one of `names` is not at its default, though nothing would read it."""
        for name in names.split():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ConfigError(f"{name} has no effect {reason}. Leave it unset.")


def sorted_out[S: Settings](
    kind: type[S], given: dict[str, Any], defaults: Mapping[str, Any]
) -> tuple[S, Config]:
    """Returns the run's settings and the model's. `defaults` are for the second."""
    given = dict(given)
    given["mm_processor_kwargs"] = typed_section_of(given, "mm_processor_kwargs")
    own = {key: value for key, value in given.items() if key in kind.model_fields}
    others = {key: value for key, value in given.items() if key not in own and value is not None}
    config = make_config({**defaults, **others})
    try:
        return kind(**own), config
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise fault["ctx"]["error"] from None
        name = ".".join(map(str, fault["loc"]))
        nested = kind.model_json_schema().get("$defs", {}).values()
        known = [key for each in nested for key in each.get("properties", ())]
        hint = suggest(str(fault["loc"][-1]), known) if "." in name else ""
        raise ConfigError(f"{name}={fault['input']!r}: {fault['msg']}.{hint}") from None


def typed_section_of(given: dict[str, Any], name: str) -> dict[str, Any]:
    """Takes out a section that has no schema, so a dotted key's text is parsed as JSON."""
    for key in [key for key in given if key.startswith(f"{name}.")]:
        given[key] = scalar(given[key])
    return section_of(given, name)


def section_of(given: dict[str, Any], name: str) -> dict[str, Any]:
    """Takes a section out of `given`, be it nested or in dotted keys."""
    nested = given.pop(name, None) or {}
    if not isinstance(nested, dict):
        raise ConfigError(f"{name} must be a mapping of keys to values, not {nested!r}.")
    dotted = [key for key in given if key.startswith(f"{name}.")]
    return nested | {key.removeprefix(f"{name}."): given.pop(key) for key in dotted}
