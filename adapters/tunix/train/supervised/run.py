"""A run of `train-sft`, `train-dpo` or `train-distill`, from start to end."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.train import models, report
from maxtext_vllm.adapters.tunix.train.checkpoints import ACTOR
from maxtext_vllm.adapters.tunix.train.data.examples import Example
from maxtext_vllm.adapters.tunix.train.logs import Logs
from maxtext_vllm.adapters.tunix.train.optimizer import adamw, schedule
from maxtext_vllm.adapters.tunix.train.progress import Figures, Progress
from maxtext_vllm.adapters.tunix.train.run import Run, started
from maxtext_vllm.adapters.tunix.train.settings.supervised import (
    DistillSettings,
    DpoSettings,
    Settings,
)
from maxtext_vllm.adapters.tunix.train.supervised import objectives
from maxtext_vllm.adapters.tunix.train.supervised.inputs import Inputs
from maxtext_vllm.adapters.tunix.train.supervised.training import Steps, Trainer
from maxtext_vllm.config import Config
from maxtext_vllm.training.distillation import Objective
from maxtext_vllm.training.scorer import PackedScorer

logger = logging.getLogger(__name__)


def train(settings: Settings, config: Config) -> str:
    """Starts the run or resumes it, and returns its summary."""
    inputs = Inputs(settings, config)
    with started(settings, config, inputs.identity, inputs.steps, inputs.images.vision) as run:
        if run.has_work(evaluates=bool(inputs.held_out)):
            _describe(settings, inputs)
            _train(run, settings, inputs)
        return report.summary(run.folder, settings, run.steps)


def _describe(settings: Settings, inputs: Inputs) -> None:
    first = inputs.rows[0]
    report.say(
        f"{inputs.steps} steps of {inputs.batch_size} rows. {len(inputs.held_out)} are held out."
    )
    if inputs.on_policy:
        report.say(f"The first prompt, from {first.place}: {first.prompt!r}")
    else:
        ids, trained = first.sequences[0]
        vision = inputs.images.vision
        words = ids[ids < vision.table.first_id] if vision else ids
        whole, learnt = (inputs.tokenizer.decode(each) for each in (words, ids[trained]))
        report.say(f"The first row, {first.place}: {whole!r:.600}\nTrained on: {learnt!r:.600}")
    if inputs.steps < (settings.steps or 0):
        logger.warning("The data ends before steps=%d. num_epoch repeats it.", settings.steps)
    if inputs.steps < settings.warmup_steps_fraction * (settings.learning_rate_schedule_steps or 0):
        logger.warning("The run ends within its warm-up. Lower learning_rate_schedule_steps.")


def _train(run: Run, settings: Settings, inputs: Inputs) -> None:
    steps = _steps(run, settings, inputs)
    trainers = {ACTOR: steps.trainer}
    run.begin(trainers, inputs.tokenizer)
    examples = _examples(run, inputs, steps)

    def evaluate(step: int) -> Figures:
        return steps.evaluate(examples(inputs.held_out, 0), inputs.batch_size)

    logs = run.cleanup.enter_context(contextlib.closing(Logs(run.folder, settings)))
    progress = Progress(run, trainers, steps.clock, logs, evaluate if inputs.held_out else None)
    with progress.running():
        for step in range(run.first_step + 1, run.steps + 1):
            rows = inputs.rows.batch(step, inputs.batch_size, inputs.total_rows)
            apply = steps.gradient(examples(rows, step))
            with progress.updating():
                figures = apply()
            del apply  # It holds the old weights.
            progress.finish_step(figures)


def _steps(run: Run, settings: Settings, inputs: Inputs) -> Steps:
    actor, reference = models.actor_and_reference(
        run.load(run.config, inputs.mesh),
        settings,
        run.config,
        with_reference=isinstance(settings, DpoSettings),
    )
    scorer = PackedScorer(settings.remat, settings.max_seq_token_per_tpu, images=run.images)
    tools = scorer, Clock()
    objective: objectives.Objective = objectives.Imitation(*tools)
    if isinstance(settings, DpoSettings):
        strength = settings.dpo_beta, settings.dpo_label_smoothing
        objective = objectives.Preference(*tools, reference, *strength)
    elif isinstance(settings, DistillSettings) and inputs.teacher:
        alpha = 1.0 if inputs.on_policy else settings.distill_alpha
        loss = Objective(alpha, settings.distill_temperature, reverse=inputs.on_policy)
        teacher = run.load(inputs.teacher, inputs.mesh, "teacher")
        objective = objectives.Distillation(*tools, teacher, loss)
    rates = schedule(settings, inputs.steps, settings.learning_rate_final_fraction)
    return Steps(Trainer(actor, adamw(settings, rates), inputs.mesh), objective, *tools)


def _examples(
    run: Run, inputs: Inputs, steps: Steps
) -> Callable[[Sequence[Any], int], Sequence[Example]]:
    """Returns the function that gives the examples for some rows in a step."""
    if not inputs.on_policy:
        return lambda rows, step: rows
    # Not at the top: it imports vLLM, which takes a while.
    from maxtext_vllm.adapters.tunix.train.supervised.on_policy import OwnSamples

    config = run.config
    seed = run.settings.data_shuffle_seed if config.seed is None else config.seed
    model = steps.trainer.model, inputs.tokenizer, inputs.mesh, config
    return OwnSamples(*model, inputs.maker, inputs.lengths, seed, steps.clock)
