"""The settings as Tunix's cluster, whose learner is given episodes that are already sampled."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from tunix.perf.export import PerfMetricsExport
from tunix.perf.metrics import PerfMetricsConfig
from tunix.rl import rl_cluster
from tunix.rl.rl_cluster import Mode, Role
from tunix.rl.rollout.base_rollout import RolloutConfig, RolloutOutput
from tunix.rl.utils import create_critic_model
from tunix.sft import metrics_logger

from maxtext_vllm.adapters.tunix.packed.cluster import RLCluster
from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths
from maxtext_vllm.adapters.tunix.train.logs import TENSORBOARD, Logs
from maxtext_vllm.adapters.tunix.train.models import BATCH_AXES
from maxtext_vllm.adapters.tunix.train.optimizer import adamw, schedule
from maxtext_vllm.adapters.tunix.train.rl.algorithm import uses_samplers_logprobs
from maxtext_vllm.adapters.tunix.train.rl.episodes import Episode
from maxtext_vllm.adapters.tunix.train.rollout import Rollout, rollout_config
from maxtext_vllm.adapters.tunix.train.run import Run
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.compat.tunix.scoring import noted
from maxtext_vllm.config import Config
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.utils.integers import cdiv


class Cluster(RLCluster):
    """The cluster, with hooks for its episodes, around each update and sync, and before it closes.

    A learner syncs once a step, when the batch is used up.
    """

    episodes: Callable[[int], list[Episode]]
    updating: Callable[[], contextlib.AbstractContextManager[None]]
    before_sync: Callable[[], None]
    after_step: Callable[[], None]
    before_close: Callable[[], None]

    def sample(self, rows: list[list[int]]) -> RolloutOutput:
        """Samples for training, outside the context in which the learner notes its batch."""
        return contextvars.Context().run(super().generate, prompt_token_ids=rows)

    def generate(self, prompts: Any, **options: Any) -> RolloutOutput:
        """Gives the learner an episode for each of its prompts, which are only placeholders."""
        episodes = self.episodes(len(prompts))
        config = self.get_rollout_config(Mode.TRAIN)
        rows = [each.prompt for each in episodes]
        logprobs = [np.array(each.logprobs, np.float32) for each in episodes]
        output = RolloutOutput(
            text=[each.text for each in episodes],
            logits=None,
            tokens=[np.array(each.tokens, np.int32) for each in episodes],
            left_padded_prompt_tokens=self.rollout.tokens.left_padded(
                rows, config.max_prompt_length
            ),
            logprobs=logprobs if config.return_logprobs else None,
            routed_experts=[e.experts for e in episodes] if config.return_routed_experts else None,
        )
        return noted(output)

    def update_actor(self, *args: Any, **kwargs: Any) -> None:
        with self.updating():
            super().update_actor(*args, **kwargs)

    def _check_limit(self, max_tokens: int, rollout_config: Any) -> None:
        """Does nothing: the run has checked it against `total_length`, which is tighter."""

    def close(self) -> None:
        self.rollout.stopped = True
        try:
            self.before_close()
        finally:
            super().close()

    def sync_weights(self, *, increment_global_steps: bool = True) -> None:
        if increment_global_steps:
            self.before_sync()
        super().sync_weights(increment_global_steps=increment_global_steps)
        if increment_global_steps:
            self.after_step()


@dataclasses.dataclass(frozen=True)
class _Metrics:
    """A back end for Tunix's figures, which gives each the number of its step in the run.

    Tunix's trainers count this process's updates, and its learner counts steps from 0.
    """

    logs: Logs
    first_step: int
    updates_in_step: int

    def log_scalar(self, event: str, value: Any, **details: Any) -> None:
        if (step := details.get("step")) is None:  # JAX's own events have none.
            return
        if event.startswith(("actor/", "critic/")):
            self.logs.scalar(event, value, self.first_step + cdiv(step, self.updates_in_step))
        else:
            self.logs.scalar(event, value, step + 1)

    def close(self) -> None:
        """Does nothing: the run closes its logs."""


def make_cluster(
    run: Run,
    settings: Settings,
    models: tuple[nnx.Module, nnx.Module | None],
    tokenizer: Any,
    meshes: tuple[Mesh, Mesh],
    lengths: Lengths,
    logs: Logs,
) -> Cluster:
    actor, reference = models
    trainer, sampler = meshes
    backend = _Metrics(logs, run.first_step, settings.num_iterations)
    training = _training_config(run, settings)
    # Tunix's default back ends would also start a run on Weights & Biases.
    training.metrics_logging_options = metrics_logger.MetricsLoggerOptions(
        log_dir="", backend_kwargs={"custom_backend": [lambda: backend]}
    )
    roles = Role.ACTOR, Role.REFERENCE, *[Role.CRITIC] * settings.is_ppo
    cluster_config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, trainer) | {Role.ROLLOUT: sampler},
        rollout_engine=functools.partial(
            Rollout, config=run.config, total_length=lengths.total, images=run.images
        ),
        gc_collect_after_weight_sync=settings.gc_collect_after_weight_sync,
        training_config=training,
        rollout_config=rollout_configs(settings, run.config, lengths),
    )
    timing = None
    if settings.enable_tunix_perf_metrics:
        timing = PerfMetricsConfig()
        timing.custom_export_fn = PerfMetricsExport.from_cluster_config(cluster_config)
    return Cluster(
        actor=actor,
        critic=create_critic_model(actor, settings.init_weights_seed) if settings.is_ppo else None,
        reference=reference,
        tokenizer=tokenizer,
        cluster_config=cluster_config,
        perf_config=timing,
        remat=settings.remat,
        images=run.images,
    )


def optimizer(
    settings: Settings, learning_rate: float | None = None
) -> optax.GradientTransformation:
    if learning_rate is not None:
        settings = settings.model_copy(update={"learning_rate": learning_rate})
    return adamw(settings, schedule(settings, settings.steps * settings.num_iterations))


def learners_rows(settings: Settings, prompts: int | None) -> Any:
    """Returns how many rows the learner takes so many prompts for. PPO's has no groups."""
    return prompts and prompts * (settings.num_generations if settings.is_ppo else 1)


def _training_config(run: Run, settings: Settings) -> rl_cluster.RLTrainingConfig:
    profile = None
    if run.config.profiler:
        profile = rl_cluster.RLProfileConfig(
            start_invocation=settings.profiler_start_invocation,
            num_invocations=settings.profiler_num_invocations,
            output_dir=str(run.folder.path / TENSORBOARD),
        )
    updates = max(settings.steps - run.first_step, 1) * settings.num_iterations
    critic = optimizer(settings, settings.critic_learning_rate) if settings.is_ppo else None
    return rl_cluster.RLTrainingConfig(
        actor_optimizer=optimizer(settings),
        critic_optimizer=critic,
        max_steps=updates,
        eval_every_n_steps=updates,  # Unused: the learner is given no data to evaluate on.
        mini_batch_size=learners_rows(settings, settings.batch_size),
        train_micro_batch_size=learners_rows(settings, settings.train_micro_batch_size),
        rollout_micro_batch_size=learners_rows(settings, settings.rollout_micro_batch_size),
        max_seq_tokens_per_device=settings.max_seq_token_per_tpu,
        data_sharding_axis=(BATCH_AXES,),
        rl_profiler_config=profile,
    )


def rollout_configs(
    settings: Settings, config: Config, lengths: Lengths
) -> dict[Mode, RolloutConfig]:
    frees = settings.free_kv_cache_during_weight_sync
    make = functools.partial(
        rollout_config,
        config,
        lengths,
        settings.kv_cache_buffer,
        rollout_vllm_free_kv_cache_during_weight_sync=frees,
    )
    strategy = settings.eval_sampling
    return {
        Mode.TRAIN: make(
            **sampling_options(config),
            return_logprobs=uses_samplers_logprobs(settings),
            return_routed_experts=settings.return_routed_experts,
        ),
        Mode.EVAL: make(
            temperature=strategy.eval_temperature,
            top_k=max(strategy.eval_top_k, 0),
            top_p=strategy.eval_top_p,
        ),
    }
