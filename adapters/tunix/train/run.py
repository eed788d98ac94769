"""A run from start to end. All that can be checked is checked before the model loads."""

import contextlib
from typing import Any

from etils import epath
from jax.sharding import Mesh
from tunix.sft.checkpoint_manager import CheckpointManager

from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from maxtext_vllm.adapters.tunix.train import models, report
from maxtext_vllm.adapters.tunix.train.cluster import make_cluster
from maxtext_vllm.adapters.tunix.train.data import Data, digest, load_data
from maxtext_vllm.adapters.tunix.train.folder import RunFolder, folder_of, opened
from maxtext_vllm.adapters.tunix.train.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.settings import Settings, Task
from maxtext_vllm.adapters.tunix.train.training import CHECKPOINTS, Training, checkpoint_manager
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.runtime.compile_cache import enable_compile_cache
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import config_values
from maxtext_vllm.weights.orbax_folders import reading
from maxtext_vllm.weights.overrides import checked_config
from maxtext_vllm.weights.tokenizer import load_tokenizer

# Those of the model's settings that a run must keep.
_KEPT = """
    architecture dtype hf_config_path hf_model_name kv_quant_dtype load_format load_parameters_path
    max_prefill_predict_length max_target_length model_name quantization quantize_kvcache seed
    stop_strings tokenizer_path vllm_hf_overrides weight_dtype
""".split()
_TRIAL_COMPLETION = "This tries the reward function."


def train(settings: Settings, config: Config) -> str:
    """Starts the run or resumes it, and returns its summary."""
    path = folder_of(settings)
    rewards = Rewards(settings, config)
    _check_length(config)
    models.lora_pattern(settings)
    meshes = models.meshes(settings, config)
    tokenizer = load_tokenizer(config)
    data = load_data(settings, config, tokenizer, RolloutTokens(tokenizer, (), None).encode)
    for rows in filter(None, (data.training, data.held_out)):
        trial = rows[:1] * settings.num_generations
        rewards(trial, [_TRIAL_COMPLETION] * len(trial))
    identity = {
        **settings.model_dump(include=set(Task.model_fields)),
        **config.model_dump(include=set(_KEPT)),
        "decode_sampling": sampling_options(config),
        "training_data": digest(data.training),
        "held_out_data": digest(data.held_out),
        "reward_code": rewards.digest,
    }
    with opened(path, settings.resume_despite) as folder:
        if folder.steps() or any((path / CHECKPOINTS).glob("*")):
            folder.require_same(identity)
        else:
            folder.start(identity)
        with contextlib.closing(checkpoint_manager(folder, settings)) as checkpoints:
            step = _resumed_step(folder, checkpoints, settings)
            evaluated = any(line["step"] == step for line in folder.evaluations())
            if step < settings.steps or (data.held_out and not evaluated):
                _describe(data, settings, step)
                training = _prepare(
                    settings, config, meshes, tokenizer, folder, checkpoints, data, rewards, step
                )
                folder.record(identity)
                folder.rewind(step)
                training.run(step)
        report.plot(folder)
        return report.summary(folder, settings, config)


def _check_length(config: Config) -> None:
    files = ModelFiles(config.source, token=config.token)
    longest = checked_config(config_values(files, config), config).max_positions
    if (config.max_target_length or 0) > longest:
        raise ConfigError(
            f"max_target_length={config.max_target_length} is over the model's {longest} "
            "positions. Lower it."
        )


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


def _prepare(
    settings: Settings,
    config: Config,
    meshes: tuple[Mesh, Mesh],
    tokenizer: Any,
    folder: RunFolder,
    checkpoints: CheckpointManager,
    data: Data,
    rewards: Rewards,
    step: int,
) -> Training:
    enable_compile_cache()
    base = models.load_base(settings, config, meshes[0])
    # The reference, and what LoRA leaves frozen, are read again and not from the checkpoint.
    weights = {"base_weights": models.digest(base)}
    folder.require_same(weights)
    actor = models.make_actor(base, settings)
    reference = base if settings.grpo_beta else None
    logs = folder.path / "tensorboard"
    cluster = make_cluster(actor, reference, tokenizer, meshes, settings, config, logs, step)
    if step:
        trainer = cluster.actor_trainer
        with reading(epath.Path(folder.path / CHECKPOINTS), f"Step {step}"):
            checkpoints.maybe_restore(trainer.model, trainer.optimizer, step, settings.enable_lora)
        cluster.sync_weights(increment_global_steps=False)
    folder.record(weights)
    ends = RolloutTokens(tokenizer, base.base.end_tokens, None).ends
    return Training(
        cluster,
        checkpoints,
        folder,
        data,
        rewards,
        settings,
        seed=settings.data_shuffle_seed if config.seed is None else config.seed,
        end_texts=[text for end in ends if (text := tokenizer.decode([end]))],
    )
