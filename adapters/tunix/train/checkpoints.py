"""Tunix's checkpoints, written between a run's steps and not by its trainer.

The trainer saves between the updates of one batch, and also when it is interrupted within an
update. And on restoring, the learner skips a batch for each update, which is too many with
`num_iterations` above 1.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from orbax.checkpoint import v1 as ocp
from tunix.sft.checkpoint_manager import CheckpointManager
from tunix.sft.checkpoint_options import TunixCheckpointingOptions

from maxtext_vllm.adapters.tunix.train.folder import RunFolder
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.utils import host
from maxtext_vllm.weights.maxtext.orbax_folders import RUN_CHECKPOINTS
from maxtext_vllm.weights.maxtext.run_record import NOTE

ACTOR = "actor"


class Trainer(Protocol):
    model: Any
    optimizer: Any


type Trainers = Mapping[str, Trainer]
"""The actor's trainer, and with PPO the critic's."""


class Checkpoints:
    """A step counts as saved once its actor is, so that one is saved last."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._managers: dict[str, CheckpointManager] = {}

    def _path(self, role: str) -> Any:
        return (self._folder.path / RUN_CHECKPOINTS).parent / role

    def _manager(self, role: str) -> CheckpointManager:
        if role not in self._managers:
            settings = self._settings
            kept = settings.max_num_checkpoints_to_keep
            options = TunixCheckpointingOptions(
                preservation_policy=ocp.training.preservation_policies.LatestN(
                    kept and kept + (role != ACTOR)
                ),
                enable_async_checkpointing=settings.async_checkpointing and role == ACTOR,
            )
            root = str(self._path(role)) if settings.enable_checkpointing else None
            self._managers[role] = CheckpointManager(root, options)
        return self._managers[role]

    def latest_step(self) -> int:
        return self._manager(ACTOR).latest_step() or 0

    def drop_later_than(self, step: int, role: str) -> None:
        """Removes what was saved of a step whose actor was not. Call it before the first save."""
        for path in self._path(role).glob("*"):
            if path.name.isdecimal() and int(path.name) > step:
                path.rmtree()

    def save(self, trainers: Trainers, step: int) -> None:
        """Saves a step with the run's record, so that a copy of it elsewhere knows its base."""
        host.return_freed_memory()  # A step's buffers are free now, and saving needs as much again.
        self._folder.flush()
        self.wait()
        for role in sorted(trainers, key=ACTOR.__eq__):
            self._manager(role).save(
                step,
                trainers[role].model,
                trainers[role].optimizer,
                save_only_lora_params=self._settings.enable_lora,
                force=True,
                custom_metadata={NOTE: self._folder.recorded},
            )

    def restore(self, trainers: Trainers, step: int) -> None:
        """Restores the weights, and the optimizer's state, which holds the place in the schedule.

        Arrays that were saved in 16 bits come back in the trainer's float32.
        """
        for role, trainer in trainers.items():
            try:
                arguments = trainer.model, trainer.optimizer, step, self._settings.enable_lora
                self._manager(role).maybe_restore(*arguments)
                if not trainer.optimizer.step[...]:  # Tunix passes over a state that is absent.
                    raise ValueError("it has no optimizer_state")
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                raise WeightsError(
                    f"Step {step} in {self._path(role)} is damaged, or is of another model. Move "
                    f"it away to resume from the one before. Cause: {error!s:.400}"
                ) from None

    def wait(self) -> None:
        for manager in self._managers.values():
            manager.wait()

    def close(self) -> None:
        for manager in self._managers.values():
            manager.close()
