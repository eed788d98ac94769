"""The keys of MaxText's post_train/rl.yml. Defaults are that file's, but for data and lengths."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from maxtext_vllm.adapters.tunix.train.settings import common
from maxtext_vllm.adapters.tunix.train.settings.common import (
    Fraction,
    Names,
    NonNegative,
    OrUnset,
    Positive,
    Share,
    Whole,
)
from maxtext_vllm.adapters.tunix.train.settings.refusals import refuse_unimplemented
from maxtext_vllm.config import Config
from maxtext_vllm.config.arguments import read_arguments, settings_file
from maxtext_vllm.config.schema import Count, Keys, MeshSize, Text
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import sampling_options

# rl.yml's values for settings that have other defaults in serving.
_CONFIG_DEFAULTS = {
    "decode_sampling_temperature": 0.9,
    "decode_sampling_top_k": 50,
    "use_chat_template": True,
}
# What Tunix's config for each algorithm has, where GRPO's differs.
_VARIANTS: dict[str, dict[str, Any]] = {
    "drgrpo": {"advantage_estimator": "drgrpo", "loss_agg_mode": "sequence-mean-token-scale"},
    "dapo": {
        "loss_agg_mode": "token-mean",
        "grpo_beta": 0.0,
        "epsilon_high": 0.28,
        "dynamic_sampling": True,
    },
    "ppo": {"num_generations": 1},
}
_OF_PPO = "gamma gae_lambda clip_range_value entropy_coef critic_learning_rate"
_STRATEGIES = {
    "greedy": {"eval_temperature": 0.01, "eval_top_k": 1, "eval_top_p": 1.0},
    "standard": {"eval_temperature": 0.7, "eval_top_k": 50, "eval_top_p": 0.95},
    "liberal": {"eval_temperature": 0.85, "eval_top_k": 2000, "eval_top_p": 1.0},
}


class EvalSampling(common.Section, frozen=True):
    eval_temperature: NonNegative = 1.0
    eval_top_k: Annotated[int, Field(ge=-1)] = 0
    eval_top_p: Fraction = 1.0


class Options(common.Section, frozen=True):
    """What a run has beyond plain GRPO. A record that lacks one of these ran with its default."""

    # These have the names that they have in Tunix's configs.
    algo_variant: Literal["grpo", "drgrpo", "dapo", "ppo"] = "grpo"
    advantage_estimator: Literal["grpo", "drgrpo", "rloo", "grpo-loo"] = "grpo"
    epsilon_c: OrUnset[Annotated[float, Field(gt=1)]] = None
    dynamic_sampling: bool = False
    overlong_buffer_length: Whole = 0
    overlong_buffer_penalty: NonNegative = 1.0
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    clip_range_value: Positive = 0.2
    entropy_coef: NonNegative = 0.0
    off_policy_steps: Annotated[int, Field(ge=0, le=16)] = 0
    env_class: Text = None
    env_kwargs: Keys = {}

    critic_learning_rate: OrUnset[NonNegative] = None
    max_num_gen_batches: Count = 8  # As in verl.
    reward_weights: Annotated[list[float], BeforeValidator(common.listed)] = []  # As in TRL.
    reward_inputs: Literal["auto", "text", "messages"] = "auto"


class Task(Options, common.Task, frozen=True):
    batch_size: Count = 1
    num_batches: Count = 4
    train_fraction: Fraction = 1.0

    num_generations: Count = 2
    num_iterations: Count = 1
    grpo_beta: NonNegative = 0.08
    grpo_epsilon: NonNegative = 0.2
    epsilon_high: OrUnset[NonNegative] = None
    loss_algo: Literal["grpo", "gspo-token"] = "grpo"
    loss_agg_mode: Literal[
        "sequence-mean-token-mean", "token-mean", "seq-mean-token-sum", "sequence-mean-token-scale"
    ] = "sequence-mean-token-mean"
    use_rollout_logps: bool = False
    return_routed_experts: bool = False

    # MaxText has no keys for these, so they have the names that they have in Tunix's `GRPOConfig`.
    sampler_is: OrUnset[Literal["auto", "token"]] = "auto"
    sampler_is_threshold: OrUnset[Annotated[float, Field(ge=1)]] = 2.0
    # With Tunix's default, `kl`, the penalty's gradient does not depend on the reference.
    kl_loss_mode: Literal["low_var_kl", "mse_kl", "kl"] = "low_var_kl"

    learning_rate: NonNegative = 3e-6
    adam_b2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    gradient_clipping_threshold: NonNegative = 0.1
    data_shuffle_seed: Annotated[int, Field(ge=0, lt=2**31)] = 42

    num_eval_passes: Count = 1
    eval_mode: Literal["pass", "pass_at_1", "maj"] = "pass"
    eval_sampling_strategy: str = "greedy"
    generation_configs: dict[str, EvalSampling] = {}

    # A reward function or a dataset's processor reads these from `tmvp_config`.
    reward_functions: Names = []
    reward_exact_answer: float = 1.0
    reward_white_space_format_match: float = 1.0
    reward_exact_format_match: float = 0.1
    reward_partial_format_match: float = 0.0
    reward_ratio_guess_to_answer_high: float = 0.0
    reward_ratio_guess_to_answer_low: float = 0.0
    penalty_incorrect_format: float = 0.0
    penalty_incorrect_answer: float = 0.0
    reasoning_start_token: str = "<reasoning>"
    reasoning_end_token: str = "</reasoning>"
    reasoning_start_token_in_prompt: bool = False
    solution_start_token: str = "<answer>"
    solution_end_token: str = "</answer>"


class Settings(Task, common.Settings, frozen=True):
    COMMAND: ClassVar[str] = "train-rl"
    MEASURE: ClassVar[str] = "reward"
    TASK: ClassVar[type[common.Task]] = Task

    dataset_processor_path: Text = None
    data_template_path: Text = None
    reward_functions_path: Text = None
    reward_num_workers: Annotated[int, Field(ge=-1)] = 0
    reward_worker_timeout_seconds: Positive = 180.0
    math_verify_timeout: Count = 120
    math_verify_num_procs: OrUnset[Count] = None
    max_concurrency: Count = 256

    num_test_batches: Whole = 5
    eval_batch_size: OrUnset[Count] = None
    test_batch_start_index: Whole = 0
    eval_interval: int = 10
    eval_make_lst: bool = False
    eval_corr_lst: bool = False

    checkpoint_period: Count = 50
    log_period: Count = 20
    enable_tunix_perf_metrics: bool = False
    profiler_start_invocation: Whole = 2
    profiler_num_invocations: Count = 1

    train_micro_batch_size: OrUnset[Count] = None
    rollout_micro_batch_size: OrUnset[Count] = None
    kv_cache_buffer: Whole = 256
    free_kv_cache_during_weight_sync: bool = True
    gc_collect_after_weight_sync: bool = True
    use_pathways: bool = True
    chips_per_vm: Count = 4
    trainer_devices_fraction: Fraction = 0.5
    sampler_devices_fraction: Fraction = 0.5
    rollout_data_parallelism: MeshSize = -1
    rollout_tensor_parallelism: MeshSize = 1
    rollout_expert_parallelism: MeshSize = 1

    @property
    def training_rows(self) -> int:
        return int(self.num_batches * self.batch_size * self.train_fraction)

    @property
    def steps(self) -> int:
        """Returns the number of steps. Each samples a batch for `num_iterations` updates."""
        return self.training_rows * self.num_epoch // self.batch_size

    @property
    def is_ppo(self) -> bool:
        return self.algo_variant == "ppo"

    @property
    def without_images(self) -> str | None:
        return "PPO's critic" if self.is_ppo else self.env_class and "a run with rl.env_class"

    @property
    def eval_sampling(self) -> EvalSampling:
        return self.generation_configs[self.eval_sampling_strategy]

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.steps:
            raise ConfigError("train_fraction leaves less than one batch. Raise it.")
        for name in "train_micro_batch_size", "rollout_micro_batch_size":
            if self.batch_size % (getattr(self, name) or 1):
                raise ConfigError(f"{name} must divide batch_size={self.batch_size}, or be -1.")
        if self.max_seq_token_per_tpu and self.train_micro_batch_size:
            raise ConfigError(
                "max_seq_token_per_tpu replaces train_micro_batch_size. Set only one."
            )
        if self.eval_sampling_strategy not in self.generation_configs:
            raise ConfigError(
                f"eval_sampling_strategy={self.eval_sampling_strategy!r} is not in "
                f"generation_configs. Use one of {', '.join(self.generation_configs)}."
            )
        if self.eval_mode == "maj" and self.num_eval_passes > 1:
            raise ConfigError(
                "eval_mode=maj is not implemented: only the reward function knows where a "
                "completion's answer is. Use pass or pass_at_1."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _algorithm_reads_its_keys(self) -> Self:
        if self.is_ppo:
            grpos = "advantage_estimator loss_algo loss_agg_mode dynamic_sampling env_class"
            self.refuse_unread(f"{grpos} max_seq_token_per_tpu", "with rl.algo_variant=ppo")
        else:
            self.refuse_unread(_OF_PPO, "without rl.algo_variant=ppo")
            if self.num_generations < 2:
                raise ConfigError("A group of one sample has no advantage. Raise num_generations.")
        if self.algo_variant == "dapo" and self.grpo_beta:
            raise ConfigError("DAPO has no KL penalty. Set rl.grpo_beta=0.")
        if not self.dynamic_sampling:
            self.refuse_unread("max_num_gen_batches", "without rl.dynamic_sampling")
        if not self.overlong_buffer_length:
            self.refuse_unread("overlong_buffer_penalty", "without rl.overlong_buffer_length")
        if not self.env_class:
            self.refuse_unread("env_kwargs", "without rl.env_class")
        if self.off_policy_steps and not self.sampler_is:
            raise ConfigError(
                "With rl.off_policy_steps the samples come from older weights, which must be "
                "corrected for. Leave rl.sampler_is unset."
            )
        return self


def read_settings(argv: Sequence[str | os.PathLike[str]]) -> tuple[Settings, Config]:
    """Returns the run's settings and the model's. As in MaxText, the second has every key too."""
    given = read_arguments(argv)
    refuse_unimplemented(given, Settings)
    given["generation_configs"] = _strategies(given)
    given["env_kwargs"] = common.typed_section_of(given, "env_kwargs")
    given = _VARIANTS.get(str(given.get("algo_variant")), {}) | given
    settings, config = common.sorted_out(Settings, given, _CONFIG_DEFAULTS)
    _check_sampling(config)
    if settings.data_template_path:
        if not config.use_chat_template:
            raise ConfigError(
                "data_template_path makes a chat message. Set use_chat_template=true, or unset "
                "it with data_template_path=."
            )
        found = _find_template(settings.data_template_path, settings_file(argv))
        settings = settings.model_copy(update={"data_template_path": str(found)})
    own = settings.model_dump() | {"steps": settings.steps}
    return settings, config.model_copy(update={"unused": config.unused | own})


def _strategies(given: dict[str, Any]) -> dict[str, Any]:
    """Takes `generation_configs`, and its dotted keys, out of `given`."""
    nested = given.pop("generation_configs", None) or {}
    if not isinstance(nested, dict) or not all(isinstance(v, dict) for v in nested.values()):
        raise ConfigError("generation_configs must map each strategy's name to its settings.")
    merged = {
        name: _STRATEGIES.get(name, {}) | nested.get(name, {}) for name in _STRATEGIES | nested
    }
    for key in [key for key in given if key.startswith("generation_configs.")]:
        name, _, field = key.removeprefix("generation_configs.").partition(".")
        merged.setdefault(name, {})[field] = given.pop(key)
    return merged


def check_lengths(config: Config) -> None:
    if config.max_target_length and config.max_target_length <= (config.prefill_limit or 1):
        raise ConfigError(
            f"max_target_length={config.max_target_length} counts the prompt, so it must be above "
            f"max_prefill_predict_length={config.prefill_limit or 1}."
        )


def _check_sampling(config: Config) -> None:
    check_lengths(config)
    options = sampling_options(config)
    if not options["temperature"] or options["top_k"] == 1:
        raise ConfigError(
            "Greedy samples of a prompt are all equal, so nothing would be learned. Set "
            "decode_sampling_temperature above 0, decode_sampling_top_k to other than 1, and "
            "decode_sampling_strategy to other than greedy."
        )
    if config.system_prompt and not config.use_chat_template:
        raise ConfigError("system_prompt needs use_chat_template=true.")
    if config.profiler not in (None, "xplane"):
        raise ConfigError(f"profiler={config.profiler!r} is not implemented. Use xplane.")


def _find_template(name: str, file: Path | None) -> Path:
    """Returns the path of a data template.

    MaxText's own templates are named from the top of its package, in a checkout or installed.
    """
    package = importlib.util.find_spec("maxtext")
    installed = (package.submodule_search_locations or ()) if package else ()
    above = file.resolve().parents if file else ()
    for folder in (Path(), *above, *(Path(each).parent for each in installed)):
        if (path := folder / Path(name).expanduser()).is_file():
            return path
    raise ConfigError(
        f"Found no data_template_path={name!r}. Give the file's full path, or unset it with "
        "data_template_path= to send each prompt as it is."
    )
