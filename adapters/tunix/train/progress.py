"""Measures, reports and saves between a run's steps, however it ends."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.train import models, processes, report
from maxtext_vllm.adapters.tunix.train.checkpoints import ACTOR, Trainers
from maxtext_vllm.adapters.tunix.train.compiling import Compiling
from maxtext_vllm.adapters.tunix.train.logs import Logs
from maxtext_vllm.adapters.tunix.train.run import Run
from maxtext_vllm.adapters.tunix.train.signals import Signals
from maxtext_vllm.errors import ConfigError

type Figures = dict[str, Any]


class Progress:
    """`evaluate` gives the held-out figures after a step, if there is data for that."""

    def __init__(
        self,
        run: Run,
        trainers: Trainers,
        clock: Clock,
        logs: Logs,
        evaluate: Callable[[int], Figures] | None,
    ) -> None:
        self._run = run
        self._trainers = trainers
        self._clock = clock
        self._logs = logs
        self._evaluate = evaluate
        self._started = 0.0
        self._compiling = Compiling(lambda: report.say("Compiling. Later steps will be faster."))
        self._signals = Signals(between_steps=processes.several())
        self.finished = self._saved = run.first_step  # Each is a step's number.
        self._updates = self._count_updates()  # When the last step finished.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            self._signals.watch()
            with self._compiling.watching():
                self._evaluate_if_due()
                self._begin_step()
                yield
        finally:
            self.save_finished_step()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Holds signals back from the start of an update until its step has finished.

        An update overwrites the optimizer's state, so after one the step must be finished. That
        needs no more samples or rewards: the first update comes after the last of those.
        """
        self._signals.hold()
        yield
        if self._count_updates() == self._updates:  # It only added to the gradient.
            self._signals.release()

    def _count_updates(self) -> int:
        return int(self._trainers[ACTOR].optimizer.step[...])

    def save_finished_step(self) -> None:
        """Saves the last finished step, if it is unsaved.

        A fault within an update may leave nothing to save. One host cannot save alone.
        """
        self._signals.hold()
        try:
            unsaved = self._run.settings.enable_checkpointing and self._saved < self.finished
            if unsaved and not processes.several() and self._is_as_last_step_left_it():
                self._save()
                self._run.checkpoints.wait()
                report.say(f"Saved step {self._saved}. To resume, give the same command again.")
            self._run.checkpoints.wait()
            self._run.folder.flush()
        finally:
            self._signals.unwatch()

    def _is_as_last_step_left_it(self) -> bool:
        arrays = jax.tree.leaves([nnx.state(each.optimizer) for each in self._trainers.values()])
        return not any(a.is_deleted() for a in arrays) and self._count_updates() == self._updates

    def _save(self) -> None:
        self._saved = self.finished  # First, so that a save that fails is not tried again.
        self._run.checkpoints.save(self._trainers, self.finished)

    def _begin_step(self) -> None:
        self._clock.take()
        self._compiling.restart()
        self._started = time.monotonic()

    def finish_step(self, figures: Figures) -> None:
        run, settings, step = self._run, self._run.settings, self.finished + 1
        if not all(models.is_finite(each.model) for each in self._trainers.values()):
            raise ConfigError(
                f"Training diverged in step {step}: a weight is not finite. Lower learning_rate."
            )
        phases = self._clock.take() | {"compiling": self._compiling.take()}
        line = {
            "step": step,
            **figures,
            "seconds": round(time.monotonic() - self._started, 2),
            "seconds_in": {phase: round(seconds, 2) for phase, seconds in phases.items()},
        }
        run.folder.append(line)
        self.finished, self._updates = step, self._count_updates()
        self._show(line)  # It fails if Ctrl-C has ended the pipe's reader too.
        stopping = self._signals.agree(processes.most) and processes.several()
        saving = step % settings.checkpoint_period == 0 or step == run.steps or stopping
        if saving:
            self._save()
        self._signals.release()
        if self._evaluate_if_due() or saving or step % settings.log_period == 0:
            report.plot(run.folder, settings.MEASURE)
            run.folder.flush()
        self._begin_step()

    def _show(self, line: Figures) -> None:
        self._logs.line(line, line["step"])
        report.show(line, self._run.steps)

    def _evaluate_if_due(self) -> bool:
        step, interval = self.finished, self._run.settings.eval_interval
        due = (interval > 0 and step % interval == 0) or step in (0, self._run.steps)
        done = any(line["step"] == step for line in self._run.folder.evaluations()[-1:])
        if not due or done or self._evaluate is None:
            return False
        line = {"step": step} | {f"held_out_{k}": v for k, v in self._evaluate(step).items()}
        self._run.folder.append(line)
        self._show(line)
        return True
