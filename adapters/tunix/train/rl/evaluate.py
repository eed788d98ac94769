"""Scores a model on a dataset, for each reward, with a confidence interval."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy import stats
from tunix.rl.rl_cluster import Mode
from tunix.rl.rollout.base_rollout import RolloutConfig, RolloutOutput

from maxtext_vllm.adapters.tunix.train import models
from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.adapters.tunix.train.data.rows import read_splits
from maxtext_vllm.adapters.tunix.train.rl.cluster import rollout_configs
from maxtext_vllm.adapters.tunix.train.rl.episodes import Episode, Sampler
from maxtext_vllm.adapters.tunix.train.rl.inputs import Inputs, held_out_rows
from maxtext_vllm.adapters.tunix.train.rl.scoring import Scorer
from maxtext_vllm.adapters.tunix.train.rollout import Rollout
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache

CONFIDENCE = 0.95
_AT_ONCE = 1024


def held_out_episodes(
    sampler: Sampler,
    scorer: Scorer,
    sampling: RolloutConfig,
    rows: Sequence[Row],
    seed: int,
    step: int,
) -> list[Episode]:
    def generate(ids: list[list[int]]) -> RolloutOutput:
        # Not the cluster's `generate`, which Tunix cannot time from within a sync.
        return sampler.rollout.generate(None, sampling, prompt_token_ids=ids)

    sampler.rollout.seed(sampling, seed, 0)
    episodes = []
    for some in itertools.batched(rows, _AT_ONCE):
        scorer.score(sampled := sampler.episodes(some, generate), step)
        episodes += sampled
    return episodes


def evaluate(settings: Settings, config: Config) -> tuple[dict[str, Any], list[Episode]]:
    """Returns the report, and the episodes that it is of."""
    inputs = Inputs(settings, config)
    rows = _rows(settings, config, inputs)
    inputs.prepare(rows)
    on_all = settings.model_copy(update={"use_pathways": False})
    mesh, sampler_mesh = models.meshes(on_all, config, jax.devices())
    sampling = rollout_configs(settings, config, inputs.lengths)[Mode.EVAL]
    enable_compile_cache()
    if vision := inputs.prompts.images.vision:
        vision.load(mesh)
    rollout = Rollout(
        rollout_actor=models.load_base(config, mesh),
        tokenizer=inputs.tokenizer,
        mesh=sampler_mesh,
        rollout_config=sampling,
        config=config,
        total_length=inputs.lengths.total,
        images=vision.table if vision else None,
    )
    seed = settings.data_shuffle_seed if config.seed is None else config.seed
    passes = settings.num_eval_passes
    with contextlib.closing(Scorer(inputs.rewards)) as scorer:
        arguments = inputs.sampler(rollout), scorer, sampling, rows * passes, seed
        episodes = held_out_episodes(*arguments, step=0)

    def by_prompt(values: list[float]) -> np.ndarray:
        return np.reshape(values, (passes, -1)).T

    total = by_prompt([each.reward for each in episodes])
    parts = {n: by_prompt([each.rewards[n] for each in episodes]) for n in episodes[0].rewards}
    report = {"reward": estimate(total), "rewards": {k: estimate(v) for k, v in parts.items()}}
    if settings.eval_mode == "pass" and passes > 1:
        report["best"] = estimate(total.max(axis=1, keepdims=True))
    return report, episodes


def _rows(settings: Settings, config: Config, inputs: Inputs) -> list[Row]:
    """Returns the rows that a run would hold out, or all of a dataset that no run is named for."""
    given = settings.model_fields_set
    whole, testing = read_splits(settings, config)
    assert testing is not None
    if testing.rows is whole.rows and "num_batches" not in given:
        testing, _ = read_splits(settings, config, held_out=0)
    inputs.prompts.images.look_at(testing)
    every_row = not given & {"num_batches", "num_test_batches"}
    return held_out_rows(settings, testing, inputs.prompts, every_row)


def estimate(scores: np.ndarray) -> dict[str, Any]:
    """Returns the mean over prompts, and its interval. `scores` has a row for each prompt.

    A prompt's passes are not independent, so they count as one. The interval is Wilson's if every
    score is 0 or 1, and else Student's.
    """
    means = np.nanmean(scores[~np.isnan(scores).all(axis=1)], axis=1)
    low = high = None
    if len(means) and np.isin(means, (0, 1)).all():
        low, high = stats.binomtest(int(means.sum()), len(means)).proportion_ci(
            CONFIDENCE, "wilson"
        )
    elif len(means) > 1:
        margin = stats.t.ppf((1 + CONFIDENCE) / 2, len(means) - 1) * means.std(ddof=1)
        low, high = means.mean() + np.array([-1, 1]) * margin / math.sqrt(len(means))
    values = {"mean": means.mean() if len(means) else None, "low": low, "high": high}
    return {k: v if v is None else float(v) for k, v in values.items()} | {"prompts": len(means)}
