"""Examples that the student writes itself, for the teacher to score."""

from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.packed.models import trained_kind
from maxtext_vllm.adapters.tunix.train.data.examples import Example
from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker, Row
from maxtext_vllm.adapters.tunix.train.data.turns import Tokens
from maxtext_vllm.adapters.tunix.train.rollout import Rollout, rollout_config
from maxtext_vllm.config import Config
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.sharding import serving_mesh


class OwnSamples:
    """Samples through vLLM on the trainer's devices, with the weights that the student has now."""

    def __init__(
        self,
        student: Any,
        tokenizer: Any,
        mesh: Mesh,
        config: Config,
        prompts: PromptMaker,
        lengths: Lengths,
        seed: int,
        clock: Clock,
    ) -> None:
        self._student = student
        self._prompts = prompts
        self._seed = seed
        self._clock = clock
        self._sampling = rollout_config(config, lengths, **sampling_options(config))
        split = {axis: mesh.shape[axis] for axis in ("expert", "tensor")}
        data = mesh.size // (split["expert"] * split["tensor"])
        self._rollout = Rollout(
            rollout_actor=student,
            tokenizer=tokenizer,
            mesh=serving_mesh(list(mesh.devices.flat), data=data, **split),
            rollout_config=self._sampling,
            config=config,
            total_length=lengths.total,
        )

    def __call__(self, rows: Sequence[Row], step: int) -> list[Example]:
        with self._clock.timing("sync"):
            self._rollout.update_params(nnx.state(self._student, trained_kind(self._student)))
        with self._clock.timing("rollout"):
            prompts = [self._prompts.encode(row.prompt) for row in rows]
            self._rollout.seed(self._sampling, self._seed, step)
            output = self._rollout.generate(None, self._sampling, prompt_token_ids=prompts)
            self._rollout.release_for_training()
        return [
            Example([Tokens.of(prompt + tokens.tolist(), len(prompt))], row.place, b"")
            for row, prompt, tokens in zip(rows, prompts, output.tokens, strict=True)
        ]
