"""MaxText's keys that a server can pass over, but that ask a trainer for what these lack."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.errors import ConfigError

_AS_IT_IS = ""
_LENGTH = "A run's length is set by num_batches and num_epoch."
_BATCH = "Use batch_size and train_micro_batch_size."
_SCHEDULE = "The learning rate warms up, and then follows a cosine."
_DATA = "Use dataset_name and eval_dataset_name, with hf_subset, train_split and eval_split."
_HOSTS = "The ici_ sizes count the devices of all hosts, which coordinator_address joins."
_OUTPUT = "Everything is written under base_output_directory/run_name."

# MaxText's default, which is accepted, and what to do in place of another value.
type _Table = dict[str, tuple[Any, str]]

_EVERYWHERE: _Table = {
    "lr_schedule_type": ("cosine", _SCHEDULE),
    "opt_type": ("adamw", _AS_IT_IS),
    "adamw_mask": (None, "Weight decay applies to all that is trained. See adam_weight_decay."),
    "trainable_parameters_mask": (None, "To train less than the whole model, use LoRA."),
    **dict.fromkeys(
        ("lora_restore_path", "hf_lora_adapter_path"),
        (None, "Merge that adapter with `maxtext-vllm convert`, or give its run as hf_model_name."),
    ),
    **dict.fromkeys(
        "dropout_rate load_balance_loss_weight routed_bias_update_rate z_loss_multiplier".split(),
        (0, _AS_IT_IS),
    ),
    **dict.fromkeys(
        """
        debug_converter enable_diloco optimizer_memory_host_offload param_update_stochastic_rounding
        parameter_memory_host_offload reuse_example_batch skip_step_on_spikes use_qk_clip
        """.split(),
        (False, _AS_IT_IS),
    ),
    "add_bos": (True, "A prompt gets the special tokens that transformers gives it."),
    "freeze_vision_encoder_params": (True, "The vision tower and its projector are not trained."),
    "max_num_images_per_example": (-1, "A row's images are not padded, and all are used."),
    "engine": ("vllm", _AS_IT_IS),
    "save_checkpoint_on_completion": (True, "Use enable_checkpointing=false."),
    "rollout_weight_dtype": (None, "Use weight_dtype, or quantization."),
    "rl.system_prompt": (None, "Use system_prompt, without `rl.`."),
    **dict.fromkeys(
        "dataset_path grain_eval_files grain_train_files hf_data_dir".split(), (None, _DATA)
    ),
    "num_trainer_slices": (-1, _HOSTS),
    "num_samplers_slices": (-1, _HOSTS),
    **dict.fromkeys(
        (
            "ici_autoregressive_parallelism",
            "ici_fsdp_transpose_parallelism",
            "ici_pipeline_parallelism",
        ),
        (1, "Use the ici_ sizes for data, fsdp, expert and tensor."),
    ),
    **dict.fromkeys("checkpoint_dir metrics_file tensorboard_dir".split(), (None, _OUTPUT)),
    **dict.fromkeys(
        "gcs_metrics managed_mldiagnostics use_vertex_tensorboard".split(), (False, _OUTPUT)
    ),
}
_IN_RL: _Table = {
    "steps": (150_001, _LENGTH),
    "train_steps": (None, _LENGTH),
    "per_device_batch_size": (12, _BATCH),
    "gradient_accumulation_steps": (1, _BATCH),
    "max_prompt_length": (None, "Use max_prefill_predict_length."),
    "learning_rate_final_fraction": (0.1, "The learning rate ends at 0."),
    "use_sft": (False, "Use train-sft."),
    "use_dpo": (False, "Use train-dpo."),
    **dict.fromkeys(("hf_eval_split", "hf_name", "hf_path"), (None, _DATA)),
}
_IN_THE_OTHERS: _Table = {
    "algo": ("dpo", _AS_IT_IS),
    "orpo_lambda": (0.1, _AS_IT_IS),
    "eval_per_device_batch_size": (0, "Evaluation takes batches of the same size."),
    "eval_start_step": (0, "Use eval_interval."),
    "target_eval_loss": (0, "A run's length is set by steps and num_epoch."),
    "enable_rampup_batch_size": (False, _AS_IT_IS),
    "use_truncation": (True, "Split long texts in the dataset."),
    **dict.fromkeys(("tokenize_train_data", "tokenize_eval_data"), (True, "Give texts or chats.")),
    "formatting_func_path": (None, "Format the dataset beforehand."),
    "distill_beta": (0, "Only the logits are compared."),
    **dict.fromkeys(
        """
        distill_alpha_end distill_beta_end distill_layer_indices distill_temperature_end
        offline_data_dir student_params_to_update
        """.split(),
        (None, _AS_IT_IS),
    ),
    "learn_to_init_mode": (False, _AS_IT_IS),
}
# base.yml has these for other purposes, and at other values than a command's defaults.
_IN_BASE = {"sft_train_on_completion_only", "profiler_start_invocation"}


def refuse_unimplemented(
    given: Mapping[str, Any], kind: type[Settings], others: Sequence[type[Settings]] = ()
) -> None:
    """Raises for what `kind` of run lacks, or only the `others` would read."""
    refused = _EVERYWHERE | (_IN_THE_OTHERS if others else _IN_RL)
    for other in others:
        for key in other.model_fields.keys() - kind.model_fields.keys() - _IN_BASE:
            refused[key] = other.model_fields[key].default, f"It is for {other.COMMAND}."
    for key, value in given.items():
        if key.startswith("dcn_") and key.endswith("_parallelism") and not _equal(value, -1):
            default, remedy = 1, _HOSTS
        elif key in refused:
            default, remedy = refused[key]
        else:
            continue
        if not _equal(value, default):
            only = f"Only {key}={default} is." if not _equal(default, None) else "Leave it unset."
            shown = "" if isinstance(value, dict) else f"={value!r}"  # It may hold a token.
            raise ConfigError(
                f"{key}{shown} is not implemented in {kind.COMMAND}. {only} {remedy}".strip()
            )


def _equal(value: Any, default: Any) -> bool:
    """Returns whether `value`, which may be a `key=value`'s text, is the default or is unset."""
    text = str(value).lower()
    if text in ("", "none", "null", "[]", "{}", str(default).lower()):
        return True
    try:
        return bool(float(text) == default)
    except ValueError:
        return False
