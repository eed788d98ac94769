"""A LoRA adapter, whichever format it came from, and a model with one merged into its weights."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.lora.slots import Factors
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.source import LazySource, Source, model_shapes
from maxtext_vllm.utils.lazy_tensor import Box, LazyTensor, whole_box
from maxtext_vllm.weights.maxtext.refold import folds

MERGED_ADAPTERS = "maxtext_vllm_merged_adapters"
"""The field of config.json in which `convert` lists each merged adapter's `digest_of_factors`."""


class LowRank(NamedTuple):
    """A kernel's update, `scale * a @ b`. Both factors are float32, with their heads flattened.

    Those of routed experts have a first axis for the expert.
    """

    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return int(self.b.shape[-2])


class Magnitudes(NamedTuple):
    """DoRA's lengths for some of an updated kernel's columns, counted on through its experts."""

    columns: np.ndarray
    lengths: np.ndarray


class TowerChange(NamedTuple):
    """What becomes of a tower's tensor, in transformers' shape. `lengths` are DoRA's, by row."""

    saved: np.ndarray | None = None
    update: LowRank | None = None
    lengths: np.ndarray | None = None


def untied(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, vocab=dataclasses.replace(config.vocab, tied=False))


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter. `updates` are by each kernel's path, for weights in `config`'s convention.

    `tower` has what it changes in a vision tower, by the file's name for each tensor. `saved` has
    whole weights, which replace the base's before any update. With `unties`, a tied head is a
    weight of its own, and starts as the embedding.
    """

    location: str
    config: ModelConfig
    updates: Mapping[str, LowRank]
    tower: Mapping[str, TowerChange] = dataclasses.field(default_factory=dict)
    saved: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    magnitudes: Mapping[str, Magnitudes] = dataclasses.field(default_factory=dict)
    unties: bool = False

    def __post_init__(self) -> None:
        for path, parts in [*self.updates.items(), *self._beyond_factors()]:
            if not all(np.isfinite(part).all() for part in parts):
                raise WeightsError(
                    f"The update to {path} in {self.location} is not finite. Has the training "
                    "diverged? Use an earlier step."
                )

    def _beyond_factors(self) -> list[tuple[str, Sequence[Any]]]:
        saved = [(path, [self.saved[path]]) for path in sorted(self.saved)]
        return [*saved, *sorted(self.magnitudes.items())]

    @property
    def is_plain(self) -> bool:
        """Returns whether it only adds one product of two matrices to each of some weights."""
        stacked = any(update.b.ndim > 2 for update in self.updates.values())
        return not (stacked or self.saved or self.magnitudes or self.unties)

    @functools.cached_property
    def digest_of_factors(self) -> str:
        """Returns a digest of its tensors, which is the same whatever alpha it is given."""
        digest = hashlib.sha256()
        for path, (a, b, _) in sorted(self.updates.items()):
            digest.update(repr((path, a.shape)).encode())
            digest.update(a.tobytes())
            digest.update(b.tobytes())
        for path, parts in self._beyond_factors():
            digest.update(path.encode())
            for part in parts:
                digest.update(part.tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def digest(self) -> str:
        scales = [self.updates[path].scale for path in sorted(self.updates)]
        return hashlib.sha256(repr((self.digest_of_factors, scales)).encode()).hexdigest()

    def refolded(self, config: ModelConfig) -> "Adapter":
        """Returns the adapter for the same model in another convention.

        A does not change, since a kernel's fold is linear and acts on its outputs.
        """
        updates, saved, magnitudes = dict(self.updates), dict(self.saved), dict(self.magnitudes)
        shapes = model_shapes(untied(config))
        changes = folds(self.config, config)
        if self.unties and EMBEDDING in changes:  # The norm makes up for the table's scale.
            changes[HEAD] = changes[EMBEDDING]

        def by_output(path: str, array: np.ndarray) -> np.ndarray:
            by_head = array.reshape(-1, *shapes[path][1:])
            return np.reshape(changes[path].apply(by_head), array.shape)

        for path, fold in changes.items():
            if update := updates.get(path):
                updates[path] = update._replace(b=by_output(path, update.b))
            if dora := magnitudes.get(path):
                magnitudes[path] = dora._replace(lengths=by_output(path, dora.lengths))
            if path in saved:
                saved[path] = fold.apply(saved[path])
        return dataclasses.replace(
            self, config=config, updates=updates, saved=saved, magnitudes=magnitudes
        )

    def factors(self, config: ModelConfig) -> Factors:
        """Returns the adapter as a slot takes it, for the model in `config`'s convention."""
        updates = self.refolded(config).updates
        return {path: (update.a, update.scale * update.b) for path, update in updates.items()}


class Merged:
    """A `Source` with an adapter merged into its weights.

    The adapted kernels are float32, since 16 bits would round an update away.
    """

    def __init__(self, base: Source, adapter: Adapter, *, is_beside_base: bool = False) -> None:
        self.config = untied(base.config) if adapter.unties else base.config
        self.adapter_digest = adapter.digest
        self.base = base
        self.adapter = adapter
        self.is_beside_base = is_beside_base  # It came from the model's own folder.
        self._own = adapter.refolded(base.config)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        return self._merged(self.base.tensors())

    def lazy_tensors(self, coded: Set[str]) -> Iterator[tuple[str, Any]]:
        return self._merged(_lazily(self.base, coded))

    def _merged(self, tensors: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        own = self._own
        for path, tensor in _with_head(tensors) if own.unties else tensors:
            tensor = own.saved.get(path, tensor)
            if update := own.updates.get(path):
                tensor = updated(tensor, update)
                if magnitudes := own.magnitudes.get(path):
                    tensor = rescaled(_whole(tensor), update, magnitudes)
            yield path, tensor
            del tensor  # Or it would live on while the next is read.


def changed_weights(adapter: Adapter, base: Source) -> Iterator[str]:
    """Yields the paths of the adapter's `saved` weights that are not the base's own."""
    saved = dict(adapter.refolded(base.config).saved)
    tensors = _lazily(base, frozenset())
    if adapter.unties:
        tensors = _with_head(tensors)
    while saved:
        path, tensor = next(tensors)
        if path in saved and not _is_same(saved.pop(path), _whole(tensor)):
            yield path


def _is_same(saved: np.ndarray, own: np.ndarray) -> bool:
    """A trainer may have loaded a frozen weight in 16 bits, and a fold rounds its last bit."""
    dtypes = own.dtype, ml_dtypes.bfloat16, np.float16
    if any(np.array_equal(saved, own.astype(each, copy=False)) for each in dtypes):
        return True
    return np.allclose(np.asarray(saved, np.float32), np.asarray(own, np.float32), 1e-6, 0)


def _lazily(source: Source, coded: Set[str]) -> Iterator[tuple[str, Any]]:
    return source.lazy_tensors(coded) if isinstance(source, LazySource) else source.tensors()


def _whole(tensor: Any) -> np.ndarray:
    if isinstance(tensor, LazyTensor):
        return tensor.read([whole_box(tensor.shape)])[0]
    return np.asarray(tensor)


def _with_head(tensors: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yields a tied model's tensors, and the head that gives the same logits untied."""
    for path, tensor in tensors:
        yield path, tensor
        if path == EMBEDDING:
            yield HEAD, _whole(tensor).T
        del tensor


def rescaled(kernel: np.ndarray, update: LowRank, magnitudes: Magnitudes) -> np.ndarray:
    """Returns a kernel that has had this update, with DoRA's lengths."""
    matrices = kernel.reshape(*update.a.shape[:-1], -1)
    norms = np.sqrt(np.square(matrices).sum(axis=-2, keepdims=True, dtype=np.float64))
    scales = np.ones(norms.shape, np.float32)
    scales.flat[magnitudes.columns] = magnitudes.lengths / norms.flat[magnitudes.columns]
    return np.reshape(matrices * scales, kernel.shape)


def updated(kernel: Any, update: LowRank) -> Any:
    delta = (update.a @ (np.float32(update.scale) * update.b)).reshape(kernel.shape)
    if not isinstance(kernel, LazyTensor):
        return np.asarray(kernel, np.float32) + delta

    def read(boxes: Sequence[Box]) -> list[np.ndarray]:
        pairs = zip(boxes, kernel.read(boxes), strict=True)
        return [shard.astype(np.float32) + delta[box] for box, shard in pairs]

    return LazyTensor(kernel.shape, read)
