"""A run of `train-rl`, from start to end."""

import contextlib
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext_vllm.adapters.tunix.train import models, report
from maxtext_vllm.adapters.tunix.train.data.rows import PREPARED_ROWS, digest, digest_of
from maxtext_vllm.adapters.tunix.train.folder import folder_of, read_record
from maxtext_vllm.adapters.tunix.train.logs import Logs
from maxtext_vllm.adapters.tunix.train.rl.algorithm import with_correction
from maxtext_vllm.adapters.tunix.train.rl.cluster import make_cluster
from maxtext_vllm.adapters.tunix.train.rl.inputs import Data, Inputs, load_data
from maxtext_vllm.adapters.tunix.train.rl.training import Training
from maxtext_vllm.adapters.tunix.train.run import Run, started
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import sampling_options

_NO_SIGNAL = (
    "The reward taught nothing: all samples of a prompt always scored the same. Check the reward "
    "function, with debug=true."
)


def train(settings: Settings, config: Config) -> str:
    """Starts the run or resumes it, and returns its summary."""
    recorded = read_record(folder_of(settings), settings)
    settings, config = _as_started(settings, config, recorded)
    inputs = Inputs(settings, config)
    if settings.return_routed_experts and inputs.model.moe is None:
        raise ConfigError("return_routed_experts is set, but the model has no experts. Unset it.")
    meshes = models.meshes(settings, config, jax.devices())
    prepared = recorded.get("prepared_rows", PREPARED_ROWS)  # The data's digest depends on it.
    inputs.prompts.reads_options = prepared is not None  # A record without it has no such prompts.
    data = load_data(settings, config, inputs.prompts, prepared)
    inputs.prepare(data.training.first, data.held_out)
    identity = {
        "decode_sampling": sampling_options(config),
        "training_data": data.training.digest,
        "held_out_data": digest(data.held_out),
        "prepared_rows": prepared,
        "env_kwargs": settings.env_kwargs and digest_of(settings.env_kwargs),  # It may hold a key.
        "reward_code": inputs.rewards.digest,
        "environment_code": inputs.environments and inputs.environments.digest,
    }
    with (
        contextlib.closing(inputs.rewards),
        started(settings, config, identity, settings.steps, inputs.prompts.images.vision) as run,
    ):
        if run.has_work(evaluates=bool(data.held_out)):
            _train(run, settings, inputs, data, meshes)
        signal = any(line.get("groups_with_signal", 1) for line in run.folder.steps())
        remarks = [] if signal or settings.is_ppo else [_NO_SIGNAL]
        return report.summary(run.folder, settings, run.steps, *remarks)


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


def _train(
    run: Run, settings: Settings, inputs: Inputs, data: Data, meshes: tuple[Mesh, Mesh]
) -> None:
    first = data.training[0]
    report.say(
        f"{settings.steps} steps of {settings.batch_size} prompts, with {settings.num_generations} "
        f"samples of each. {len(data.held_out)} rows are held out.\n"
        f"The first prompt, from {first.place}: {first.prompt!r}"
    )
    has_experts = inputs.model.moe is not None
    settings = with_correction(settings, run.config, has_experts=has_experts, mesh=meshes[0])
    pair = models.actor_and_reference(
        run.load(run.config, meshes[0]), settings, run.config, with_reference=settings.grpo_beta > 0
    )
    logs = run.cleanup.enter_context(contextlib.closing(Logs(run.folder, settings)))
    cluster = make_cluster(run, settings, pair, inputs.tokenizer, meshes, inputs.lengths, logs)
    del pair
    Training(run, settings, cluster, inputs, data, logs).run()
