"""How any run starts and resumes. All that can be checked is checked before the model loads."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from maxtext_vllm.adapters.tunix.model import TunixMaxTextAdapter
from maxtext_vllm.adapters.tunix.train import logs, models, processes, report
from maxtext_vllm.adapters.tunix.train.checkpoints import ACTOR, Checkpoints, Trainers
from maxtext_vllm.adapters.tunix.train.data.vision import Vision
from maxtext_vllm.adapters.tunix.train.folder import RunFolder, folder_of, opened
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache
from maxtext_vllm.weights.export.convert import write_companions
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import base_notes, config_values

# Those of the model's settings that a run must keep.
KEPT = frozenset(
    """
    architecture dtype hf_config_path hf_model_name kv_quant_dtype load_format load_parameters_path
    max_prefill_predict_length max_target_length model_name quantization quantize_activations
    quantize_kvcache seed stop_strings tokenizer_path vllm_hf_overrides weight_dtype
    """.split()
)


@dataclasses.dataclass
class Run:
    """A run of `steps` steps, of which `first_step` have been taken and saved."""

    settings: Settings
    config: Config
    folder: RunFolder
    checkpoints: Checkpoints
    cleanup: contextlib.ExitStack
    identity: dict[str, Any]
    steps: int
    first_step: int
    vision: Vision | None

    @property
    def images(self) -> ImageTable | None:
        return self.vision.table if self.vision else None

    def has_work(self, evaluates: bool) -> bool:
        evaluated = any(line["step"] == self.first_step for line in self.folder.evaluations())
        return self.first_step < self.steps or (evaluates and not evaluated)

    def load(self, config: Config, mesh: Mesh, name: str = "base") -> TunixMaxTextAdapter:
        """Loads a model that is read again when the run resumes, and so must be the same."""
        enable_compile_cache()
        model = models.load_base(config, mesh)
        weights = {f"{name}_weights": models.digest(model)}
        if self.vision:
            self.vision.load(mesh)
            weights["tower_weights"] = self.vision.digest()
        self.folder.require_same(weights)
        self.identity |= weights
        return model

    def begin(self, trainers: Trainers, tokenizer: Any) -> None:
        """Restores the trainers, and has the folder say which model it holds."""
        for role in trainers.keys() - {ACTOR}:
            processes.from_first(lambda: self.checkpoints.drop_later_than(self.first_step, role))  # noqa: B023
        if self.first_step:
            report.say(f"Resuming from the checkpoint of step {self.first_step}.")
            self.checkpoints.restore(trainers, self.first_step)
        config = self.config
        files = ModelFiles(config.source, token=config.token)
        base = {
            "base_notes": base_notes(files, config),
            "base_convention": trainers[ACTOR].model.base.config.convention,
            "base_paths": {
                name: os.path.abspath(os.path.expanduser(value))
                for name, value in _paths(config).items()
                if value and os.path.exists(os.path.expanduser(value))
            },
            "base_source": config.source,
        }
        self.folder.record(self.identity | base)
        self.folder.rewind(self.first_step)
        with tempfile.TemporaryDirectory() as scratch:
            values, tower = config_values(files, config), bool(self.vision)
            write_companions(files, config, values, "float32", Path(scratch), tower=tower)
            if self.vision:
                self.vision.keep_in(Path(scratch))
            if self.settings.chat_template or self.settings.chat_template_path:
                Path(scratch, "chat_template.jinja").write_text(tokenizer.chat_template)
                # A processor would prefer this one.
                Path(scratch, "chat_template.json").unlink(missing_ok=True)
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                self.folder.write(str(path.relative_to(scratch)), path.read_bytes())


def _paths(config: Config) -> dict[str, str | None]:
    others = config.model_dump(include={"load_parameters_path", "hf_config_path"})
    return {"hf_model_name": config.source, **others}


@contextlib.contextmanager
def started(
    settings: Settings, config: Config, inputs: dict[str, Any], steps: int, vision: Vision | None
) -> Iterator[Run]:
    """Opens the run. `inputs` are what else must be the same when it resumes, such as its data."""
    logs.require_installed(settings)
    identity = {
        **settings.model_dump(include=set(settings.TASK.model_fields)),
        **config.model_dump(include=set(KEPT)),
        **inputs,
    }
    if vision:
        identity["mm_processor_kwargs"] = settings.mm_processor_kwargs
    with contextlib.ExitStack() as cleanup:
        path = folder_of(settings)
        folder = cleanup.enter_context(opened(path, settings, writes=processes.is_first()))
        processes.require_same(identity | {"history": folder.history})  # Also, all have read it.
        if folder.recorded:
            folder.require_same(identity)
        else:
            folder.record(identity)
        checkpoints = cleanup.enter_context(contextlib.closing(Checkpoints(folder, settings)))
        first_step = checkpoints.latest_step()
        _require_resumable(folder, settings, first_step, steps)
        yield Run(
            settings, config, folder, checkpoints, cleanup, identity, steps, first_step, vision
        )
        report.plot(folder, settings.MEASURE)


def _require_resumable(folder: RunFolder, settings: Settings, step: int, steps: int) -> None:
    reached = max((line["step"] for line in folder.steps()), default=0)
    if step > steps:
        raise ConfigError(
            f"{folder.path} has a checkpoint of step {step}, and these settings end at step "
            f"{steps}. Train for longer, or give another run_name."
        )
    # Killed while its first checkpoint was being written, a run just starts again.
    if reached >= steps and not settings.enable_checkpointing:
        raise ConfigError(
            f"{folder.path} holds {reached} steps of a run, and no checkpoint to go on from. Give "
            "another run_name, or remove the folder."
        )
