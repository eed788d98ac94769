"""A run from start to end. All that can be checked is checked before the model loads."""

import contextlib
import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh
from tunix.sft.checkpoint_manager import CheckpointManager

from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from maxtext_vllm.adapters.tunix.train import models, report
from maxtext_vllm.adapters.tunix.train.checkpoints import checkpoint_manager, restore
from maxtext_vllm.adapters.tunix.train.cluster import make_cluster, with_correction
from maxtext_vllm.adapters.tunix.train.folder import RunFolder, folder_of, opened, read_record
from maxtext_vllm.adapters.tunix.train.inputs.data import Data, digest, load_data
from maxtext_vllm.adapters.tunix.train.inputs.lengths import Lengths, choose_lengths, prompt_limit
from maxtext_vllm.adapters.tunix.train.inputs.prompts import prompt_encoder
from maxtext_vllm.adapters.tunix.train.inputs.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.inputs.settings import Settings, Task
from maxtext_vllm.adapters.tunix.train.training import Training
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import base_notes, config_values
from maxtext_vllm.weights.maxtext.overrides import checked_config
from maxtext_vllm.weights.tokenizer import load_tokenizer

# Those of the model's settings that a run must keep.
_KEPT = """
    architecture dtype hf_config_path hf_model_name kv_quant_dtype load_format load_parameters_path
    max_prefill_predict_length max_target_length model_name quantization quantize_activations
    quantize_kvcache seed stop_strings tokenizer_path vllm_hf_overrides weight_dtype
""".split()
_TRIAL_COMPLETION = "This tries the reward function."


@dataclasses.dataclass(frozen=True)
class _Inputs:
    settings: Settings
    config: Config
    meshes: tuple[Mesh, Mesh]
    tokenizer: Any
    data: Data
    lengths: Lengths
    rewards: Rewards

    def identity(self) -> dict[str, Any]:
        """Returns the values that must be the same when the run resumes."""
        return {
            **self.settings.model_dump(include=set(Task.model_fields)),
            **self.config.model_dump(include=set(_KEPT)),
            "decode_sampling": sampling_options(self.config),
            "training_data": digest(self.data.training),
            "held_out_data": digest(self.data.held_out),
            "reward_code": self.rewards.digest,
        }


def train(settings: Settings, config: Config) -> str:
    """Starts the run or resumes it, and returns its summary."""
    path = folder_of(settings)
    settings, config = _as_started(settings, config, read_record(path))
    inputs = _checked_inputs(settings, config)
    identity = inputs.identity()
    with opened(path, settings.resume_despite) as folder:
        if folder.recorded:
            folder.require_same(identity)
        else:
            folder.record(identity)
        with contextlib.closing(checkpoint_manager(folder, settings)) as checkpoints:
            step = _resumed_step(folder, checkpoints, settings)
            evaluated = any(line["step"] == step for line in folder.evaluations())
            if step < settings.steps or (inputs.data.held_out and not evaluated):
                _describe(inputs.data, settings, step)
                _train_from(step, inputs, identity, folder, checkpoints)
        report.plot(folder)
        return report.summary(folder, settings, config)


def _as_started(
    settings: Settings, config: Config, recorded: dict[str, Any]
) -> tuple[Settings, Config]:
    """Returns the settings with the run's first lengths and KL penalty, where none are given."""
    if not recorded:
        return settings, config
    if "kl_loss_mode" not in settings.model_fields_set:
        settings = settings.model_copy(update={"kl_loss_mode": recorded["kl_loss_mode"]})
    lengths = {"max_prefill_predict_length", "max_target_length"} - config.model_fields_set
    return settings, config.model_copy(update={name: recorded[name] for name in lengths})


def _checked_inputs(settings: Settings, config: Config) -> _Inputs:
    files = ModelFiles(config.source, token=config.token)
    model = checked_config(config_values(files, config), config)
    if settings.return_routed_experts and model.moe is None:
        raise ConfigError("return_routed_experts is set, but the model has no experts. Unset it.")
    limit = prompt_limit(config, model.max_positions)
    models.lora_pattern(settings)
    meshes = models.meshes(settings, config, jax.devices())
    tokenizer = load_tokenizer(config)
    encode = prompt_encoder(settings, config, tokenizer)
    data = load_data(settings, config, tokenizer, encode, limit)
    tokens = [len(encode(row.prompt)) for row in (*data.training, *data.held_out)]
    lengths = choose_lengths(config, model.max_positions, tokens)
    lengths.check_fits(settings.max_seq_token_per_tpu)
    # A reward in MaxText's form may read these.
    chosen = {
        "max_prefill_predict_length": lengths.prompt,
        "max_target_length": config.max_target_length or lengths.total,
    }
    rewards = Rewards(settings, config.model_copy(update=chosen))
    for rows in filter(None, (data.training, data.held_out)):
        rewards.check(rows)
        trial = rows[:1] * settings.num_generations
        rewards(trial, [_TRIAL_COMPLETION] * len(trial))
    return _Inputs(settings, config, meshes, tokenizer, data, lengths, rewards)


def _resumed_step(folder: RunFolder, checkpoints: CheckpointManager, settings: Settings) -> int:
    step: int = checkpoints.latest_step() or 0
    reached = max((line["step"] for line in folder.steps()), default=0)
    if step > settings.steps:
        raise ConfigError(
            f"{folder.path} has a checkpoint of step {step}, and these settings end at step "
            f"{settings.steps}. Raise num_batches, or give another run_name."
        )
    # Killed while its first checkpoint was being written, a run just starts again.
    if reached >= settings.steps and not settings.enable_checkpointing:
        raise ConfigError(
            f"{folder.path} holds {reached} steps of a run, and no checkpoint to go on from. Give "
            "another run_name, or remove the folder."
        )
    return step


def _describe(data: Data, settings: Settings, step: int) -> None:
    report.say(
        f"{settings.steps} steps of {settings.batch_size} prompts, with {settings.num_generations} "
        f"samples of each. {len(data.held_out)} rows are held out.\n"
        f"The first prompt, from {data.training[0].place}: {data.training[0].prompt!r}"
    )
    if step:
        report.say(f"Resuming from the checkpoint of step {step}.")


def _train_from(
    step: int,
    inputs: _Inputs,
    identity: dict[str, Any],
    folder: RunFolder,
    checkpoints: CheckpointManager,
) -> None:
    settings = inputs.settings
    config = inputs.config
    tokenizer = inputs.tokenizer
    enable_compile_cache()
    base = models.load_base(config, inputs.meshes[0])
    # The reference, and what LoRA leaves frozen, are read again and not from the checkpoint.
    weights = {"base_weights": models.digest(base)}
    folder.require_same(weights)
    ends = RolloutTokens(tokenizer, base.base.end_tokens, None).ends
    has_experts = base.base.config.moe is not None
    settings = with_correction(settings, config, has_experts=has_experts, mesh=inputs.meshes[0])
    convention = base.base.config.convention
    actor = models.make_actor(base, settings)
    reference = models.make_reference(base, actor, settings)
    del base  # QLoRA has no use for its arrays.
    if settings.enable_lora and not config.weight_dtype:
        models.narrow_frozen(actor, reference)
    logs = folder.path / "tensorboard"
    with contextlib.ExitStack() as cleanup:
        cluster = make_cluster(
            actor,
            reference,
            tokenizer,
            inputs.meshes,
            settings,
            config,
            inputs.lengths,
            logs,
            step,
            cleanup,
        )
        if step:
            restore(checkpoints, cluster.actor_trainer, folder, step, settings)
            cluster.sync_weights(increment_global_steps=False)
        notes = base_notes(ModelFiles(config.source, token=config.token), config)
        folder.record(identity | weights | {"base_notes": notes, "base_convention": convention})
        folder.rewind(step)
        training = Training(
            cluster,
            checkpoints,
            folder,
            inputs.data,
            inputs.rewards,
            settings,
            seed=settings.data_shuffle_seed if config.seed is None else config.seed,
            end_texts=[text for end in ends if (text := tokenizer.decode([end]))],
        )
        training.run(step)
