"""Scores a batch of samples, and finds the gradient of a loss that depends on the scores."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, cast

import jax
import numpy as np

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.mesh_axes import TENSOR_AXES
from maxtext_vllm.model.batch import TREE_LEVELS
from maxtext_vllm.model.transformer import checked_experts
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.source import free_memory
from maxtext_vllm.training import packing
from maxtext_vllm.training.budget import Budget
from maxtext_vllm.training.distillation import Losses, Teacher
from maxtext_vllm.training.images import with_images
from maxtext_vllm.training.packing import Inputs, Layout, Plan, Targets
from maxtext_vllm.training.parts import Gradients, Parts
from maxtext_vllm.training.passes import Pass, Tape
from maxtext_vllm.training.prefix_trees import forests
from maxtext_vllm.training.programs import Programs
from maxtext_vllm.training.samples import Batch, Sample, Scores
from maxtext_vllm.training.stages import Placement
from maxtext_vllm.utils import host
from maxtext_vllm.utils.placement import from_every_host, on_host

type Remat = Literal["auto", "none", "full"]

# Of the free memory. An accelerator's has holes, and a host's has other users.
_USABLE = {"cpu": 0.6, "gpu": 0.85, "tpu": 0.85}


@dataclasses.dataclass(frozen=True)
class Job:
    """One batch's passes over one model."""

    passes: Pass
    budget: Budget
    layout: Layout
    remat: Remat
    values: int  # The width of a sample's inputs.
    teacher: Teacher | None = None
    images: ImageTable | None = None

    def arrays(self, plan: Plan) -> tuple[Inputs, Targets]:
        inputs, targets = packing.arrays(plan, self.layout.rows, self.values)
        if self.images:
            inputs = with_images(inputs, plan, self.images, self.passes.parts.dtype)
        return inputs, targets

    def plans(self, samples: Sequence[Sample]) -> list[Plan]:
        levels = TREE_LEVELS if self.passes.parts.config.delta_net else None
        layout = self.layout
        return packing.plans(list(forests(samples, layout.most, levels, layout.preferred)), layout)

    def tape(self, length: int) -> Tape:
        rooms = {"none": math.inf, "full": 0, "auto": self.budget.room(length // self.layout.split)}
        return Tape(rooms[self.remat])

    def dry_run(self, length: int, gradients: Gradients | None) -> Tape | None:
        """Compiles the passes over packs of this length, and returns the tape at its fullest."""
        passes = dataclasses.replace(self.passes, dry=True)
        inputs, targets = self.arrays(Plan(length, []))
        if self.teacher:
            tape = self.tape(length)
            own = None if gradients is None else dict(gradients)
            self.teacher.teach(passes, inputs, targets, tape, own)
            return None
        if gradients is None:
            passes.forward(inputs, targets, 1.0)
            return None
        tape = self.tape(length)
        passes.forward(inputs, targets, 1.0, tape)
        emptied = dataclasses.replace(tape, layers=list(tape.layers))
        passes.backward(emptied, Scores.zeros((0,)), dict(gradients))
        return tape


def _alone[F: Callable[..., Any]](method: F) -> F:
    """Has a method's calls take turns, since each plans for all the memory that is free."""

    @functools.wraps(method)
    def in_turn(self: "PackedScorer", parts: Parts, *arguments: Any) -> Any:
        on_cpu = parts.mesh.devices.flat[0].platform == "cpu"
        with self.lock, host.reusing_freed_memory() if on_cpu else contextlib.nullcontext():
            return method(self, parts, *arguments)

    return cast(F, in_turn)


class PackedScorer:
    """Holds the compiled programs of any number of models.

    Args:
        remat: Which layers are computed again in the backward pass. With `auto`, it is those whose
            activations do not fit.
        max_tokens: The most tokens on a device at once. By default, as many as fit.
        options: For the compiler.
        images: What the ids past the vocabulary stand for.
    """

    def __init__(
        self,
        remat: Remat = "auto",
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        images: ImageTable | None = None,
    ) -> None:
        if max_tokens is not None and max_tokens < packing.SHORTEST:
            raise ConfigError(
                f"A device takes at least {packing.SHORTEST} tokens at once, not {max_tokens}. "
                "Raise the limit, or leave it unset."
            )
        self.lock = threading.Lock()
        self._remat = remat
        self._images = images
        self._max_tokens = max_tokens
        self._options = dict(options or {})
        self._programs: dict[Backend, Programs] = {}
        self._compiled: set[Hashable] = set()

    @_alone
    def scores(self, parts: Parts, batch: Batch, temperature: float) -> Scores:
        samples = _checked_samples(parts, batch, self._images)
        scores = Scores.zeros(batch.completions.shape)
        job = self.job(parts, batch, samples)
        for plan in self._compiled_plans(job, batch, samples, None):
            _forward(job, plan, temperature, scores)
        return scores

    def zero_gradients(self, parts: Parts) -> Gradients:
        passes = Pass(parts, self._programs_of(parts), Placement(parts.mesh, (), ()), chunk=0)
        return {name: passes.zeros(arrays) for name, arrays in parts.trained.items()}

    @_alone
    def add_gradient(
        self,
        parts: Parts,
        batch: Batch,
        temperature: float,
        slopes: Callable[[Scores], Scores],
        guess: Scores,
        gradients: Gradients,
    ) -> Scores:
        """Adds the gradient of a loss to `gradients`, and returns the batch's scores.

        `slopes` gives the loss's gradient with respect to the scores. A pack's backward pass asks
        for it while later rows still hold `guess`. That is exact if the loss is a sum over rows.
        If it is not, the rows that were given wrong slopes go through again, with the difference.
        """
        samples = _checked_samples(parts, batch, self._images)
        job = self.job(parts, batch, samples)
        scores = Scores(*(np.array(each, np.float32) for each in guess))
        used = Scores.zeros(batch.completions.shape)

        def missing() -> Scores:
            return Scores(*(np.asarray(a) - b for a, b in zip(slopes(scores), used, strict=True)))

        def unfinished() -> list[Sample]:
            given = missing()
            return [s for s in samples if any(each[s.row, s.columns].any() for each in given)]

        def differentiate(some: list[Sample], cotangents: Callable[[], Scores]) -> None:
            for plan in self._compiled_plans(job, batch, some, gradients):
                tape = job.tape(plan.length)
                places = _forward(job, plan, temperature, scores, tape)
                own = Scores(*(each[places] for each in cotangents()))
                if any(each.any() for each in own):
                    job.passes.backward(tape, own, gradients)
                    for total, each in zip(used, own, strict=True):
                        total[places] = each

        wanted = {sample.prompt for sample in unfinished()}
        idle = [sample for sample in samples if sample.prompt not in wanted]
        for plan in self._compiled_plans(job, batch, idle, gradients):
            _forward(job, plan, temperature, scores, job.tape(plan.length))
        differentiate([sample for sample in samples if sample.prompt in wanted], missing)
        rest = missing()
        differentiate(unfinished(), lambda: rest)
        _check_unscored(rest, samples)
        return scores

    @_alone
    def distil(
        self, parts: Parts, batch: Batch, teacher: Teacher, gradients: Gradients | None
    ) -> Losses:
        """Returns the losses' sums over the scored tokens, and adds to `gradients`, if given."""
        samples = _checked_samples(parts, batch)
        _checked_samples(teacher.parts, batch)
        job = self.job(parts, batch, samples)
        passes = dataclasses.replace(job.passes, chunk=job.passes.chunk // 2)  # Two sets of logits.
        job = dataclasses.replace(job, passes=passes, teacher=teacher)
        chunks = []
        for plan in self._compiled_plans(job, batch, samples, gradients):
            chunks += teacher.teach(job.passes, *job.arrays(plan), job.tape(plan.length), gradients)
        return Losses(*np.sum(jax.device_get(chunks), axis=0))

    def job(
        self, parts: Parts, batch: Batch, samples: Sequence[Sample], free: float | None = None
    ) -> Job:
        """Chooses the shape of a batch's packs. `free` is by default what the devices report."""
        mesh = parts.mesh
        platform = mesh.devices.flat[0].platform
        if free is None:
            free = free_memory(mesh.local_devices)
            if mesh.is_multi_process:  # All hosts must make the same packs.
                free = float(from_every_host(mesh, np.array([free])).min())
        width = self._images.config.width if self._images else 0
        budget = Budget(parts, free * _USABLE[platform], width)
        axes = {name: size for name, size in mesh.shape.items() if name not in TENSOR_AXES}
        groups = len({sample.prompt for sample in samples})
        # A row for each device saves exchanges, and one row for all needs no balancing. A TPU's
        # kernel takes a square mask, so its rows stay short.
        count = packing.row_axes(groups, list(axes.values()), 1 if platform == "tpu" else 2)
        placement = Placement(mesh, tuple(axes)[:count], tuple(axes)[count:])
        rows = math.prod(axes[name] for name in placement.row_axes)
        split = math.prod(axes.values()) // rows
        most, preferred = budget.most_tokens, budget.preferred_tokens
        if self._max_tokens:
            most = preferred = packing.rounded_down(self._max_tokens)
            longest = max((len(sample.inputs) for sample in samples), default=0)
            if longest > self._max_tokens * split:
                raise ConfigError(
                    f"A sample has {longest} tokens, and the limit of {self._max_tokens} on each "
                    f"device leaves room for {self._max_tokens * split}. Raise the limit."
                )
        passes = Pass(parts, self._programs_of(parts), placement, budget.head_tokens * rows * split)
        values = 1 if batch.experts is None else 1 + math.prod(batch.experts.shape[2:])
        layout = Layout(rows, split, preferred * split, most * split)
        return Job(passes, budget, layout, self._remat, values, images=self._images)

    def _programs_of(self, parts: Parts) -> Programs:
        options = parts.backend.compiler_options(quantized=False) | self._options
        return self._programs.setdefault(parts.backend, Programs(options))

    def _compiled_plans(
        self, job: Job, batch: Batch, samples: Sequence[Sample], gradients: Gradients | None
    ) -> list[Plan]:
        """Plans the packs. A new length compiles with all that later batches are likely to have."""
        plans = job.plans(samples)
        passes = job.passes
        model = tuple(part.structure for part in passes.parts.by_name.values())
        kind = model, passes.placement, job.values, gradients is None, job.teacher is None
        if new := [plan.length for plan in plans if (kind, plan.length) not in self._compiled]:
            parts = passes.parts
            taught = job.teacher.parts.config.layers if job.teacher else ()
            for layer in dict.fromkeys((*parts.config.layers, *taught)):
                parts.backend.check_trees(layer, parts.dtype, parts.mesh.local_devices[0])
            likely = min(
                max(job.layout.preferred, 2 * max(new)), job.layout.most, _bound(job, batch)
            )
            lengths = job.layout.lengths(max(likely, *new))
            lengths = [length for length in lengths if (kind, length) not in self._compiled]
            job.dry_run(lengths[-1], gradients)  # First, for the programs that all lengths share.
            with ThreadPoolExecutor(host.cpu_threads()) as pool:
                list(pool.map(lambda length: job.dry_run(length, gradients), lengths))
            self._compiled |= {(kind, length) for length in lengths}
            host.return_freed_memory()  # The compiler's.
        return plans


def _bound(job: Job, batch: Batch) -> int:
    """Returns the most tokens that a row could have, in a batch of this shape and grouping."""
    rows, completion = batch.completions.shape
    groups = batch.num_groups
    group = batch.prompts.shape[1] + -(-rows // groups) * completion
    return max(group, min(groups * group, job.layout.preferred))


def _forward(
    job: Job, plan: Plan, temperature: float, scores: Scores, tape: Tape | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Writes a pack's scores, and returns their places."""
    inputs, targets = job.arrays(plan)
    chunks = job.passes.forward(inputs, targets, temperature or 1.0, tape)
    places = targets.rows, targets.columns
    found = zip(*jax.tree.map(on_host, [chunk.scores for chunk in chunks]), strict=True)
    for whole, own in zip(scores, found, strict=True):
        whole[places] = np.concatenate(own)[: len(targets.rows)]
    if np.isnan(scores.logprobs[places]).any():
        raise FloatingPointError("The logits are not finite. Has the training diverged?")
    return places


def _check_unscored(slopes: Scores, samples: Sequence[Sample]) -> None:
    used = np.any(slopes, axis=0)
    for sample in samples:
        used[sample.row, sample.columns] = False
    if used.any():
        row, column = np.argwhere(used)[0]
        raise ValueError(
            f"The loss depends on token {column} of completion {row}, which is padding. If the pad "
            "id is also a real token, use another, or give compute_per_token_logps a token_mask."
        )


def _checked_samples(parts: Parts, batch: Batch, images: ImageTable | None = None) -> list[Sample]:
    config = parts.config
    tokens = np.concatenate([batch.prompts, batch.completions], axis=1)[batch.real]
    end = images.end_id if images else config.vocab.size
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < end:
        raise ValueError(
            f"Tokens run from {tokens.min()} to {tokens.max()}, outside the vocabulary of "
            f"{config.vocab.size}. Is one of them padding, and not the rollout's pad id?"
        )
    config.check_length(int(batch.real.sum(axis=1).max()))
    if batch.experts is not None:
        checked_experts(config, batch.real.shape, batch.experts)
    return batch.samples()
