"""Drafts by a smaller model, whose KV cache goes by the target's page numbers.

So vLLM's prefix hits and preemptions hold for both models.
"""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime import aot
from maxtext_vllm.runtime.batching import SequenceChunk, placeholder
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sampler import SamplingParameters
from maxtext_vllm.runtime.sampling_ops import FAILED
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights


def load_draft(vllm_config: VllmConfig, target: ModelRunner) -> ModelRunner:
    config = vllm_config.speculative_config
    token = vllm_config.model_config.hf_token
    files = ModelFiles(config.model, config.revision, token, vllm_config.load_config.download_dir)
    dummy = vllm_config.load_config.load_format == "dummy"
    settings = Config(dtype=target.dtype.name, load_format="dummy" if dummy else "auto")  # type: ignore[arg-type]
    source = open_weights(files.config(), files, settings)
    if source.config.delta_net:
        raise ConfigError("A draft model cannot have recurrent layers. Choose another, or ngram.")
    layout = target.kv_cache.layout
    limits = Limits(
        max_length=min(target.limits.max_length, config.draft_model_config.max_model_len),
        max_sequences=target.limits.max_sequences,
        max_tokens=target.limits.max_tokens,
        page_size=layout.groups[layout.full_group].page_size,
    )
    progress = vllm_config.load_config.use_tqdm_on_load
    return ModelRunner.build(source, target.plan.mesh, limits, settings, progress=progress)


@dataclasses.dataclass
class ModelDrafter:
    """`group` is the target's cache group that keeps every page."""

    core: ModelRunner
    group: int
    _computed: dict[str, int] = dataclasses.field(default_factory=dict)  # Drafts included.

    def propose(
        self,
        requests: Mapping[str, Request],
        chunks: Mapping[str, SequenceChunk],
        counts: Mapping[str, int],
    ) -> dict[str, list[int]]:
        """Every token that the target has computed is computed here too, for later prefix hits."""
        if not self.core.weights.complete:  # It sleeps, and the target has been synced.
            return {}
        longest = self.core.limits.max_length
        room = {id_: min(n, longest + 1 - len(requests[id_].tokens)) for id_, n in counts.items()}
        own = {
            id_: self._catching_up(id_, requests[id_], c, id_ in counts)
            for id_, c in chunks.items()
        }
        steps = []
        while own := {id_: chunk for id_, chunk in own.items() if chunk.token_ids}:
            drafting = [id_ for id_ in own if room.get(id_, 0) > len(steps)]
            parameters = [requests[id_].draft_parameters(len(steps)) for id_ in drafting]
            steps.append((drafting, self._step(own, drafting, parameters)))
            own = {
                id_: SequenceChunk([placeholder(row)], self._computed[id_], own[id_].pages)
                for row, id_ in enumerate(drafting)
                if room[id_] > len(steps)
            }
        drafts: dict[str, list[int]] = {id_: [] for id_ in counts}
        for ids, blocks in steps:
            tokens = [
                token for rows, block in blocks for token in np.asarray(block)[:rows].tolist()
            ]
            for id_, token in zip(ids, tokens, strict=True):
                drafts[id_].append(token)
        return {id_: [] if FAILED in tokens else tokens for id_, tokens in drafts.items()}

    def _catching_up(
        self, id_: str, request: Request, verified: SequenceChunk, drafts: bool
    ) -> SequenceChunk:
        """From the first token that differs from what was drafted, or that has not been seen."""
        settled = len(request.tokens) - 1
        start = min(self._computed.get(id_, verified.start), settled)
        stop = settled + 1 if drafts else min(verified.start + len(verified.token_ids), settled)
        self._computed[id_] = start
        tokens = request.tokens[start : min(stop, self.core.limits.max_length)]
        return SequenceChunk(tokens, start, verified.tables[self.group])

    def _step(
        self,
        chunks: Mapping[str, SequenceChunk],
        drafting: list[str],
        parameters: list[SamplingParameters],
    ) -> list[tuple[int, jax.Array]]:
        """The new tokens stay on the device, where the next step reads them."""
        last = {}
        end = 0
        for id_, chunk in chunks.items():
            end += len(chunk.token_ids)
            last[id_] = end - 1
            self._computed[id_] = chunk.start + len(chunk.token_ids)
        indices = [last[id_] for id_ in drafting]
        outputs = self.core.forward(list(chunks.values()), indices)
        blocks = []
        for rows, logits in self.core.logits(outputs, indices):
            sampled = self.core.sampler.sample(logits, parameters[rows], offset=rows.start)
            blocks.append((rows.stop - rows.start, sampled.tokens))
        return blocks

    def forget(self, id_: str) -> None:
        self._computed.pop(id_, None)

    def warm_up(self) -> None:
        aot.warm_up(self.core)
