"""Teaches one model another's distribution over the whole vocabulary, a chunk of tokens at a time.

Both read the same pack. Their logits meet in one program, which also starts the backward pass.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.training.packing import Inputs, Targets
from maxtext_vllm.training.parts import ENDS, Arrays, Gradients, Parts
from maxtext_vllm.training.passes import Pass, Tape
from maxtext_vllm.training.stages import Stage

_LEAST_LOGIT = -1e9  # It keeps a token that is never predicted from giving NaN.


class Objective(NamedTuple):
    """The loss is `alpha * temperature**2 * divergence + (1 - alpha) * cross_entropy`.

    The divergence is of the student from the teacher, or with `reverse` the other way round.
    """

    alpha: float
    temperature: float
    reverse: bool


class Losses(NamedTuple):
    """Sums over tokens."""

    loss: Any
    divergence: Any
    cross_entropy: Any


class _Chunk(NamedTuple):
    students: Float[Array, "chunk embed"]
    teachers: Float[Array, "chunk teacher_embed"]
    targets: Int[Array, " chunk"]
    real: Float[Array, " chunk"]


@dataclasses.dataclass(frozen=True)
class Teacher:
    parts: Parts
    objective: Objective

    def teach(
        self,
        student: Pass,
        inputs: Inputs,
        targets: Targets,
        tape: Tape,
        gradients: Gradients | None,
    ) -> list[Losses]:
        """Returns the losses of each chunk of a pack, and adds to `gradients`, if given."""
        teacher = dataclasses.replace(student, parts=self.parts)
        teachers = teacher.hidden(inputs)
        students = student.hidden(inputs, None if gradients is None else tape)
        static = student.stage(ENDS), teacher.stage(ENDS), self.objective
        heads = student.parts.by_name[ENDS].arrays, self.parts.by_name[ENDS].arrays
        cotangent = student.zeros(students)
        real = np.ones(len(targets.tokens), np.float32)
        found = []
        for sources, *rest in student.in_chunks(targets.sources, targets.tokens, real):
            chunk = _Chunk(student.pick(students, sources), teacher.pick(teachers, sources), *rest)
            if gradients is None:
                found.append(student.programs(losses, static, *heads, chunk))
                continue
            gradients[ENDS], picked, own = student.programs(
                losses_backward, static, gradients[ENDS], *heads, chunk, donate=(0,)
            )
            cotangent = student.put_back(cotangent, sources, picked)
            found.append(own)
        if gradients is not None:
            student.hidden_backward(tape, cotangent, gradients)
        return found


def _logits(ends: Transformer, hidden: Array) -> Array:
    return jnp.maximum(ends.logits(ends.decoder.final_norm(hidden)), _LEAST_LOGIT)


def losses(
    student: Stage,
    teacher: Stage,
    objective: Objective,
    students_head: Arrays,
    teachers_head: Arrays,
    chunk: _Chunk,
) -> Losses:
    own = student.structure.call(_logits, students_head, chunk.students)
    taught = teacher.structure.call(_logits, teachers_head, chunk.teachers)
    size = min(own.shape[1], taught.shape[1])  # Models with one tokenizer pad it differently.
    p, q = (jax.nn.log_softmax(x[:, :size] / objective.temperature) for x in (taught, own))
    if objective.reverse:
        p, q = q, p
    divergence = (chunk.real * (jnp.exp(p) * (p - q)).sum(axis=1)).sum()
    is_target = jnp.arange(own.shape[1]) == chunk.targets[:, None]
    surprise = jax.nn.logsumexp(own, axis=1) - jnp.where(is_target, own, 0).sum(axis=1)
    cross_entropy = (chunk.real * surprise).sum()
    soft = objective.alpha * objective.temperature**2 * divergence
    return Losses(soft + (1 - objective.alpha) * cross_entropy, divergence, cross_entropy)


def losses_backward(
    student: Stage,
    teacher: Stage,
    objective: Objective,
    gradients: list[Array],
    students_head: Arrays,
    teachers_head: Arrays,
    chunk: _Chunk,
) -> tuple[list[Array], Array, Losses]:
    """Returns the head's gradients, the cotangent of the student's input to it, and the losses."""

    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def slopes(trained: list[Array], hidden: Array) -> tuple[Array, Losses]:
        heads = students_head._replace(trained=trained), teachers_head
        found = losses(student, teacher, objective, *heads, chunk._replace(students=hidden))
        return found.loss, found

    (more, earlier), found = slopes(students_head.trained, chunk.students)
    earlier = jax.lax.with_sharding_constraint(earlier, student.placement.of_tokens)
    return student.add(gradients, more), earlier, found
