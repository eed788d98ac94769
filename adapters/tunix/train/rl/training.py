"""Runs Tunix's learner on a run's episodes, and evaluates between its steps."""

import contextlib
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
from tunix.rl.grpo.grpo_learner import GRPOLearner
from tunix.rl.ppo.ppo_learner import PPOLearner
from tunix.rl.rl_cluster import Mode

from maxtext_vllm.adapters.tunix.train import report
from maxtext_vllm.adapters.tunix.train.checkpoints import ACTOR
from maxtext_vllm.adapters.tunix.train.logs import Logs
from maxtext_vllm.adapters.tunix.train.progress import Figures, Progress
from maxtext_vllm.adapters.tunix.train.rl.algorithm import algorithm
from maxtext_vllm.adapters.tunix.train.rl.batches import Batches
from maxtext_vllm.adapters.tunix.train.rl.cluster import Cluster, learners_rows
from maxtext_vllm.adapters.tunix.train.rl.episodes import Episode
from maxtext_vllm.adapters.tunix.train.rl.evaluate import held_out_episodes
from maxtext_vllm.adapters.tunix.train.rl.inputs import Data, Inputs
from maxtext_vllm.adapters.tunix.train.rl.scoring import Scorer
from maxtext_vllm.adapters.tunix.train.run import Run
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings


class Training:
    def __init__(
        self, run: Run, settings: Settings, cluster: Cluster, inputs: Inputs, data: Data, logs: Logs
    ) -> None:
        self._run = run
        self._settings = settings
        self._cluster = cluster
        self._held_out = data.held_out
        self._seed = settings.data_shuffle_seed if run.config.seed is None else run.config.seed
        self._sampler = inputs.sampler(cluster.rollout)
        self._scorer = run.cleanup.enter_context(contextlib.closing(Scorer(inputs.rewards)))
        batches = Batches(cluster, self._sampler, self._scorer, data.training, settings, self._seed)
        self._batches = run.cleanup.enter_context(contextlib.closing(batches))
        self._given: list[Episode] = []  # To the learner, in its last call.
        trainers = {ACTOR: cluster.actor_trainer}
        trainers |= {"critic": cluster.critic_trainer} if settings.is_ppo else {}
        run.begin(trainers, inputs.tokenizer)
        if run.first_step:
            cluster.sync_weights(increment_global_steps=False)
        evaluate = self._evaluate if data.held_out else None
        self._progress = Progress(run, trainers, cluster.clock, logs, evaluate)

    def run(self) -> None:
        cluster, settings, progress = self._cluster, self._settings, self._progress
        learner = self._learner()
        cluster.global_steps = self._run.first_step
        cluster.episodes = self._episodes
        cluster.updating = progress.updating
        cluster.before_sync = self._batches.wait_for_sampler
        cluster.after_step = self._after_step
        cluster.before_close = progress.save_finished_step
        rows = learners_rows(settings, settings.batch_size)
        with progress.running():  # A signal may cut short the learner's own clean-up.
            if left := settings.steps - self._run.first_step:
                learner.train({"prompts": np.full(rows, "")} for _ in range(left))

    def _learner(self) -> Any:
        def reward(prompts: Any, completions: Any) -> list[float]:
            return [episode.reward for episode in self._given]

        if self._settings.is_ppo:
            return PPOLearner(self._cluster, algorithm(self._settings), reward)
        masked = self._without_observations

        class Learner(GRPOLearner):
            def _generate_and_compute_advantage(self, *arguments: Any) -> Any:
                return masked(super()._generate_and_compute_advantage(*arguments))

        return Learner(self._cluster, algorithm(self._settings), reward)

    def _without_observations(self, example: Any) -> Any:
        """Leaves the environment's tokens out of the loss. The model still reads them."""
        mask = np.array(example.completion_mask)
        for row, episode in zip(mask, self._given, strict=True):
            row[: len(episode.sampled)] &= episode.sampled
        return example.replace(completion_mask=jnp.asarray(mask))

    def _episodes(self, count: int) -> list[Episode]:
        self._given = self._batches.take(self._progress.finished + 1, count)
        if self._settings.debug:
            first = self._given[0]
            report.say(f"{first.row.prompt!r} -> {first.text!r}: reward {first.reward:g}")
        return self._given

    def _after_step(self) -> None:
        self._progress.finish_step(self._batches.figures(self._cluster.global_steps))

    def _evaluate(self, step: int) -> Figures:
        settings = self._settings
        sampling = self._cluster.get_rollout_config(Mode.EVAL)
        rows = self._held_out * settings.num_eval_passes
        episodes = held_out_episodes(self._sampler, self._scorer, sampling, rows, self._seed, step)
        figures = self._scorer.figures(episodes)
        if settings.eval_mode == "pass" and settings.num_eval_passes > 1:
            passes = np.reshape([each.reward for each in episodes], (settings.num_eval_passes, -1))
            figures["best"] = float(passes.max(axis=0).mean())
        if settings.eval_make_lst:
            listed = (each for each in episodes if each.reward > 0 or not settings.eval_corr_lst)
            lines = (json.dumps(each.listed, default=repr) + "\n" for each in listed)
            self._run.folder.write(f"held_out_{step}.jsonl", "".join(lines))
        return figures
