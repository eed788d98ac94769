"""The paged step: chunks of sequences in, logits out, the KV cache updated in place."""

import bisect
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from maxtext_vllm.compat.jax import unsafe_cublas
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import check_dtype
from maxtext_vllm.lora.method import LORA
from maxtext_vllm.lora.slots import LoraLimits, LoraSlots
from maxtext_vllm.mesh_axes import DATA
from maxtext_vllm.model.architecture import CacheSpec, ModelConfig
from maxtext_vllm.model.layers import ngrams
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.tower import TowerSource
from maxtext_vllm.runtime import batching
from maxtext_vllm.runtime.attention_groups import AttentionGroups
from maxtext_vllm.runtime.batching import Buckets, SequenceChunk, StepInputs, padded
from maxtext_vllm.runtime.forward import Experts, ForwardPrograms, HeadLora, Stage
from maxtext_vllm.runtime.joined import Joined
from maxtext_vllm.runtime.kv_cache.block_tables import BlockTables
from maxtext_vllm.runtime.kv_cache.cache_layout import CacheLayout, CachePlanner
from maxtext_vllm.runtime.kv_cache.pools import KVCache
from maxtext_vllm.runtime.media.embeddings import EncoderCache, MediaLimits
from maxtext_vllm.runtime.media.tower_runner import TowerRunner
from maxtext_vllm.runtime.paged_layer import Activations, paged_layer
from maxtext_vllm.runtime.sampling.sampler import LogprobOptions, Sampler
from maxtext_vllm.runtime.sampling.sampling_ops import Logits
from maxtext_vllm.runtime.sampling.vocab_shards import vocab_shards
from maxtext_vllm.runtime.token_slots import TokenSlots
from maxtext_vllm.runtime.weights.serving_weights import (
    ServingWeights,
    Weights,
    coded_layouts,
    prepare_weights,
)
from maxtext_vllm.runtime.weights.weight_preparer import Layouts, WeightPreparer
from maxtext_vllm.source import Source
from maxtext_vllm.utils import nvidia
from maxtext_vllm.utils.integers import cdiv

logger = logging.getLogger(__name__)

_SPARE_TABLE_UPDATES = 1024  # For the pages of prefix hits.


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a front end may ask of one step. More tokens or sequences are run in several passes."""

    max_length: int
    max_sequences: int
    max_tokens: int
    page_size: int | None = None  # By default, the back end's. A cache group's may be a multiple.
    cache_groups: bool = False  # Whether the front end keeps a list of pages for each.
    dp_attention: bool = False  # Whether it keeps a sequence's pages in one attention group.
    returns_experts: bool = False
    lora: LoraLimits | None = None
    taps: tuple[int, ...] = ()  # The layers whose inputs a draft head reads.
    max_drafts: int = 0  # For each sequence, if they are made on the device.
    rewinds: bool = False  # Whether a chunk or a sampled row may have a `rewind`.
    media: MediaLimits | None = None  # Where chunks may have embeddings in place of tokens.
    uncut_tokens: int = 0  # One pass must hold as many. A draft head repeats the target's passes.

    @property
    def token_slots(self) -> TokenSlots:
        return TokenSlots(self.max_sequences, self.max_drafts)


class PassOutput(NamedTuple):
    """The result of one pass. `selected` starts with the rows of `hidden` at `logits_indices`."""

    hidden: Activations
    selected: Array
    experts: Experts
    taps: list[Activations]
    chunks: Sequence[SequenceChunk] = ()
    num_tokens: int = 0
    logits_indices: Sequence[int] = ()


class ModelRunner:
    """Owns a model's serving weights and KV cache. The front end decides who holds which page."""

    @classmethod
    def build(
        cls,
        source: Source | ModelConfig,
        mesh: Mesh,
        limits: Limits,
        settings: Config,
        *,
        logprobs: LogprobOptions | None = None,
        progress: bool = True,
    ) -> "ModelRunner":
        """Builds a runner; all are made here. Given only a config, it has no weights yet."""
        nvidia.require_plugin_started(jax.default_backend())
        unsafe_cublas.refuse()
        config = source if isinstance(source, ModelConfig) else source.config
        check_dtype(config, settings.dtype)
        config.check_length(limits.max_length)
        preparer = WeightPreparer(config, mesh, settings, dp_attention=limits.dp_attention)
        runner = cls(preparer, limits, logprobs or LogprobOptions())
        logger.info(
            "Computing in %s on %d %s device(s) with the %s back end: products by %s, attention "
            "by %s.",
            runner.dtype,
            mesh.size,
            mesh.devices.flat[0].device_kind,
            runner.backend.name,
            runner.backend.matmul_name,
            " and ".join(sorted({kernel.name for kernel in runner.kv_cache.layout.kernels})),
        )
        if not isinstance(source, ModelConfig):
            runner.weights.update(runner.prepare(source, progress=progress))
        return runner

    def __init__(self, preparer: WeightPreparer, limits: Limits, logprobs: LogprobOptions) -> None:
        self.plan = plan = preparer.plan
        self.backend = backend = preparer.backend
        self.dtype = dtype = preparer.dtype
        self.limits = limits
        token_sizes = [size * plan.size(DATA) for size in backend.token_buckets(dtype)]
        self._whole_frames = bool(limits.media and limits.media.config.two_way)
        frame = limits.media.longest_frame if limits.media and self._whole_frames else 0
        while token_sizes[-1] < max(frame, limits.uncut_tokens):
            token_sizes.append(2 * token_sizes[-1])
        self.token_buckets = Buckets.covering(token_sizes, limits.max_tokens)
        # A prompt's log-probabilities take many rows, however few sequences there are.
        max_rows = min(max(limits.max_sequences, 64), limits.max_tokens)
        self.row_buckets = Buckets.covering(backend.row_buckets(dtype), max_rows)
        self._options = backend.compiler_options(preparer.method.quantized)
        vocab = vocab_shards(plan, preparer.config.vocab.size)
        slots = limits.token_slots.size
        self.sampler = Sampler(backend, plan.sharding(), slots, logprobs, vocab, limits.rewinds)
        self._set_model(preparer)
        layout = self._cache_layout()
        self.page_size = layout.page_size
        self.kv_cache = KVCache(layout, plan, backend)
        self._writes_first = all(getattr(each, "writes_first", True) for each in layout.kernels)
        self.set_programs()
        self.set_max_length(limits.max_length)
        self.encoder_cache: EncoderCache | None = None
        self.tower: TowerRunner | None = None
        if media := limits.media:
            self.encoder_cache = EncoderCache(media, self.token_buckets.largest, plan, dtype)
            if media.tower:
                self.tower = self._tower_runner(media.tower)

    def _tower_runner(self, config: TowerConfig) -> TowerRunner:
        assert self.limits.media is not None
        longest = self.limits.media.longest_frame
        return TowerRunner(config, self.plan.mesh, self.preparer.settings, longest)

    def load_tower(self, source: TowerSource) -> None:
        """Replaces the tower's weights, and drops all that the old ones gave."""
        assert self.tower and self.encoder_cache is not None
        self.encoder_cache.clear()
        if source.config != self.tower.config:  # It is in another convention.
            self.tower = self._tower_runner(source.config)
        self.tower.load(source)

    def _set_model(self, preparer: WeightPreparer) -> None:
        self.preparer = preparer
        self.config = preparer.config
        self.weights = ServingWeights(preparer)
        self.set_lora(self.limits.lora)

    def set_lora(self, limits: LoraLimits | None) -> None:
        """Replaces the LoRA slots with empty ones of these limits."""
        self.limits = dataclasses.replace(self.limits, lora=limits)
        self.lora = LoraSlots(self.preparer, limits) if limits else None

    def _cache_layout(self) -> CacheLayout:
        limits = self.limits
        histories = enumerate(ngrams.history(layer, self.dtype) for layer in self.config.layers)
        planner = CachePlanner(
            mixers=tuple(self.plan.cached(layer).attention for layer in self.config.layers),
            owners=tuple(self.config.cache_owners),
            backend=self.backend,
            dtype=self.dtype,
            quantized=self.preparer.settings.cache_quantization,
            histories={index: history for index, history in histories if history},
        )
        size = limits.page_size or self.backend.page_size(limits.max_length, limits.max_sequences)
        if limits.cache_groups:
            return planner.by_cache_spec(size, limits.max_length)
        return planner.one_group(
            limits.page_size or planner.roomy_page_size(size, limits.max_length)
        )

    def set_config(self, config: ModelConfig) -> None:
        """Drops the weights. The model may differ from the first only in its convention."""
        config.check_length(self.limits.max_length)
        if self.kv_cache.layout.frees_pages and _cache_specs(config) != _cache_specs(self.config):
            raise WeightsError(
                "These weights are of a model whose layers have other windows than those that the "
                "KV cache was laid out for. Start the engine with this model."
            )
        self._set_model(self.preparer_for(config))
        self.set_programs()

    def set_programs(self, options: Mapping[str, Any] | None = None) -> None:
        """Builds the forward programs. `options` are XLA's, added to the back end's own."""
        spec = self.plan.spec(("devices",))
        layout = self.kv_cache.layout
        layers = [
            paged_layer(layer, self.backend, kernel, self.plan, spec, self.limits.returns_experts)
            for layer, kernel in zip(self.config.layers, layout.kernels, strict=True)
        ]
        options = {**self._options, **(options or {})}
        formats = self.kv_cache.formats
        self.programs = ForwardPrograms(
            self.config,
            self.dtype,
            self.plan,
            layers,
            layout.routes,
            formats,
            options,
            self.limits.taps,
            self.backend.replays_graphs,
        )

    def set_max_length(self, max_length: int) -> None:
        self.limits = dataclasses.replace(self.limits, max_length=max_length)
        width = cdiv(max_length, self.page_size)
        rows = self.limits.max_sequences * len(self.kv_cache.layout.groups)
        self.block_tables = BlockTables(rows, width, self.plan.sharding())

    def prepare(self, source: Source, *, progress: bool = True) -> Weights:
        """Checks the kernels on the device, and returns serving weights for `weights.update`."""
        preparer = self.preparer_for(source.config)
        device = self.plan.mesh.local_devices[0]
        kernels = dict(zip(self.config.layers, self.kv_cache.layout.kernels, strict=True))
        for layer, kernel in kernels.items():
            local = self.plan.cached(layer)
            self.backend.check_serving(local, kernel, preparer.method, self.dtype, device)
        return prepare_weights(source, preparer, progress=progress)

    def coded_layouts(self, source: Source) -> Layouts:
        """Returns those of the source's matrices that would be served as they are stored."""
        return coded_layouts(source, self.preparer_for(source.config))

    def preparer_for(self, config: ModelConfig) -> WeightPreparer:
        """Returns the preparer that the runner would have after `set_config(config)`."""
        if config == self.config:
            return self.preparer
        settings = self.preparer.settings
        dp_attention = self.limits.dp_attention
        return WeightPreparer(config, self.plan.mesh, settings, dp_attention=dp_attention)

    def forward(
        self,
        chunks: Sequence[SequenceChunk],
        logits_indices: Sequence[int] = (),
        hidden_states: list[Array] | None = None,
    ) -> list[PassOutput]:
        """Starts the step on the device, and does not wait.

        Args:
            logits_indices: What `logits` will be asked for, which saves it a program.
            hidden_states: Gets each layer's output.
        """
        outputs = []
        offset = 0
        for piece in self._pieces(chunks):
            count = sum(len(chunk.token_ids) for chunk in piece)
            _, indices = next(self._blocks(logits_indices, offset, count), (None, []))
            outputs.append(self.forward_pass(piece, indices, hidden_states=hidden_states))
            offset += count
        return outputs

    def forward_pass(
        self,
        chunks: Sequence[SequenceChunk],
        logits_indices: list[int],
        features: Activations | None = None,
        hidden_states: list[Array] | None = None,
    ) -> PassOutput:
        """Runs chunks that fit one pass, with at most `row_buckets.largest` logits indices."""
        count = sum(len(chunk.token_ids) for chunk in chunks)
        size = self.pass_size(chunks)
        stages = None if self.backend.fuses_step else self.programs.stages(size)
        if hidden_states is not None:
            stages = self.programs.one_by_one
        inputs = self.step_inputs(size, chunks, logits_indices)._replace(features=features)
        if self.encoder_cache is not None:
            inputs = self.encoder_cache.with_media(inputs, chunks)
        output = self.run_pass(inputs, stages, hidden_states)
        return output._replace(chunks=chunks, num_tokens=count, logits_indices=logits_indices)

    def pass_size(self, chunks: Sequence[SequenceChunk]) -> int:
        if groups := self._attention_groups:
            return groups.pass_size(chunks)
        return self.token_buckets.fit(sum(len(chunk.token_ids) for chunk in chunks))

    @property
    def _attention_groups(self) -> AttentionGroups | None:
        if (count := self.plan.attention_groups) == 1:
            return None
        return AttentionGroups(count, self.kv_cache.num_pages, self.token_buckets)

    def _pieces(self, chunks: Sequence[SequenceChunk]) -> Iterator[list[SequenceChunk]]:
        runs: Iterable[Sequence[SequenceChunk]] = [chunks]
        if not self._writes_first:
            page_sizes = [group.page_size for group in self.kv_cache.layout.groups]
            runs = batching.independent(chunks, page_sizes)
        most = self.token_buckets.largest, self.limits.max_sequences
        for run in runs:
            yield from batching.split(run, *most, self._whole_frames)

    def step_inputs(
        self,
        size: int,
        chunks: Sequence[SequenceChunk] = (),
        logits_indices: Sequence[int] = (),
    ) -> StepInputs:
        """Returns the chunks packed as the inputs of a pass of `size` tokens."""
        num_sequences = min(size, self.limits.max_sequences)
        groups = len(self.kv_cache.layout.groups)
        pages = [table for chunk in chunks for table in chunk.tables]
        assert len(pages) == groups * len(chunks), "a list of pages for each cache group"
        rows, updates = self.block_tables.assign(pages, _SPARE_TABLE_UPDATES + groups * size)
        batch = batching.pack(chunks, size, num_sequences)
        if attention_groups := self._attention_groups:
            batch = batch._replace(grouped=attention_groups.pack(chunks, size, num_sequences))
        rewinds = (
            batching.pack_rewinds(chunks, size, num_sequences) if self.limits.rewinds else None
        )
        return StepInputs(
            batch=batch,
            table_rows=padded(rows, groups * num_sequences).reshape(-1, groups).T,
            table_updates=updates,
            logits_indices=padded(logits_indices, self.row_buckets.largest),
            rewinds=rewinds,
        )

    def outer_weights(self, inputs: StepInputs) -> Weights:
        if self.lora is None or inputs.batch.lora_slots is None:
            return self.weights.outer
        return {**self.weights.outer, **self.lora.outer(EMBEDDING)}

    def layer_weights(self, inputs: StepInputs) -> list[Weights]:
        if self.lora is None or inputs.batch.lora_slots is None:
            return self.weights.layers
        pairs = zip(self.weights.layers, self.lora.layers(inputs.batch.lora_slots), strict=True)
        return [{**own, **lora} for own, lora in pairs]

    def run_pass(
        self,
        inputs: StepInputs,
        stages: Sequence[Stage] | None,
        hidden_states: list[Array] | None = None,
    ) -> PassOutput:
        """Runs one pass, a stage at a time, or as one program if `stages` is None."""
        if not self.weights.complete:
            raise RuntimeError("The weights have been freed, or a sync was cut short. Sync again.")
        outer = self.outer_weights(inputs)
        weights = self.layer_weights(inputs)
        cache = self.kv_cache
        cache.ensure_allocated()
        arguments = self.block_tables.take(), self.sampler.last_tokens
        if stages is None:
            output = self.programs.whole(outer, weights, cache.pools, *arguments, Joined.of(inputs))
            cache.pools = output.caches
            self.block_tables.give_back(output.block_tables)
            return PassOutput(output.hidden, output.selected, output.experts, output.taps)
        carry, batches, layer_inputs, tables = self.programs.embed(outer, *arguments, inputs)
        experts: Experts = []
        taps = [carry.hidden] * self.limits.taps.count(0)
        for stage in stages:
            carry, chosen = stage.run(weights, carry, cache.pools, batches, layer_inputs)
            taps += [carry.hidden] * self.limits.taps.count(stage.layers.stop)
            experts += chosen
            if hidden_states is not None:
                hidden_states.append(carry.hidden)
        selected = self.programs.select(carry.hidden, inputs.logits_indices)
        self.block_tables.give_back(tables)
        return PassOutput(carry.hidden, selected, experts, taps)

    def logits(
        self, outputs: Sequence[PassOutput], indices: Sequence[int]
    ) -> Iterator[tuple[slice, Logits]]:
        """Yields logits for the step's tokens at the ascending `indices`, a block at a time.

        Each block comes with the slice of `indices` that its leading rows stand for. Its columns
        are sharded as the head is, and padded with -inf if the devices do not divide them.
        """
        for output, block, rows in self._blocks_by_pass(outputs, indices):
            yield block, self.logits_at(output, rows)

    def logits_at(self, output: PassOutput, rows: Sequence[int]) -> Logits:
        """Returns logits for up to `row_buckets.largest` tokens of one pass."""
        selected = self.select(output, rows).selected
        size = self.row_buckets.fit(len(rows))
        arguments = self.weights.outer, selected, np.int32(len(rows)), size
        if (
            self.lora
            and (slots := batching.lora_slots(output.chunks, output.num_tokens)) is not None
        ):
            own = padded(slots[list(rows)], size, fill=-1)
            if self.lora.adapts(own, {HEAD}):
                return self.programs.head(*arguments, self.head_lora(own))
        return self.programs.head(*arguments)

    def head_lora(self, slots: np.ndarray) -> HeadLora | None:
        """Returns the head's LoRA for rows with these slots, if it has room for any."""
        stacks = self.lora and self.lora.outer(HEAD).get(HEAD + LORA)
        return (stacks, slots) if stacks else None

    def hidden_rows(
        self, outputs: Sequence[PassOutput], indices: Sequence[int]
    ) -> Iterator[tuple[slice, Array]]:
        """Yields the last layer's output for tokens at `indices`, in blocks as `logits` does."""
        for output, block, rows in self._blocks_by_pass(outputs, indices):
            yield block, self.select(output, rows).selected

    def select(self, output: PassOutput, rows: Sequence[int]) -> PassOutput:
        """Returns the same pass, with `rows` as its `logits_indices`."""
        if rows == output.logits_indices:
            return output
        selected = self.programs.select(output.hidden, padded(rows, self.row_buckets.largest))
        return output._replace(selected=selected, logits_indices=rows)

    def _blocks_by_pass(
        self, outputs: Sequence[PassOutput], indices: Sequence[int]
    ) -> Iterator[tuple[PassOutput, slice, list[int]]]:
        offset = 0
        for output in outputs:
            for block, rows in self._blocks(indices, offset, output.num_tokens):
                yield output, block, rows
            offset += output.num_tokens

    def _blocks(
        self, indices: Sequence[int], offset: int, count: int
    ) -> Iterator[tuple[slice, list[int]]]:
        """Yields the `indices` that are in the pass at `offset`, in blocks, counted from there."""
        end = bisect.bisect_left(indices, offset + count)
        for first in range(bisect.bisect_left(indices, offset), end, self.row_buckets.largest):
            block = slice(first, min(first + self.row_buckets.largest, end))
            yield block, [index - offset for index in indices[block]]


def _cache_specs(config: ModelConfig) -> list[CacheSpec]:
    return [layer.attention.cache_spec() for layer in config.layers]
