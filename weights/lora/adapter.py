"""A LoRA adapter, whichever format it came from, and a model with one merged into its weights."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.lora.slots import Factors
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import LazySource, Source, model_shapes
from maxtext_vllm.utils.lazy_tensor import Box, LazyTensor
from maxtext_vllm.weights.maxtext.refold import folds

MERGED_ADAPTERS = "maxtext_vllm_merged_adapters"
"""The field of config.json in which `convert` lists each merged adapter's `digest_of_factors`."""


class LowRank(NamedTuple):
    """A kernel's update, `scale * a @ b`. Both factors are float32, with their heads flattened."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return len(self.b)


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter. `updates` are by each kernel's path, for weights in `config`'s convention.

    `tower` has what it changes in a vision tower, by the file's name for each module, with None
    where that is no pair of factors.
    """

    location: str
    config: ModelConfig
    updates: Mapping[str, LowRank]
    tower: Mapping[str, LowRank | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for path, update in self.updates.items():
            if not all(np.isfinite(part).all() for part in update):
                raise WeightsError(
                    f"The update to {path} in {self.location} is not finite. Has the training "
                    "diverged? Use an earlier step."
                )

    @functools.cached_property
    def digest_of_factors(self) -> str:
        """Returns a digest of A and B, which is the same whatever alpha the adapter is given."""
        digest = hashlib.sha256()
        for path, (a, b, _) in sorted(self.updates.items()):
            digest.update(repr((path, a.shape)).encode())
            digest.update(a.tobytes())
            digest.update(b.tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def digest(self) -> str:
        scales = [self.updates[path].scale for path in sorted(self.updates)]
        return hashlib.sha256(repr((self.digest_of_factors, scales)).encode()).hexdigest()

    def refolded(self, config: ModelConfig) -> "Adapter":
        """Returns the adapter for the same model in another convention.

        Only B changes, since a kernel's fold is linear and acts on its outputs.
        """
        updates = dict(self.updates)
        shapes = model_shapes(config)
        for path, fold in folds(self.config, config).items():
            if update := updates.get(path):
                by_head = update.b.reshape(update.rank, *shapes[path][1:])
                updates[path] = update._replace(b=fold.apply(by_head).reshape(update.b.shape))
        return dataclasses.replace(self, config=config, updates=updates)

    def factors(self, config: ModelConfig) -> Factors:
        """Returns the adapter as a slot takes it, for the model in `config`'s convention."""
        updates = self.refolded(config).updates
        return {path: (update.a, update.scale * update.b) for path, update in updates.items()}


class Merged:
    """A `Source` with an adapter merged into its weights.

    The adapted kernels are float32, since 16 bits would round an update away.
    """

    def __init__(self, base: Source, adapter: Adapter, *, is_beside_base: bool = False) -> None:
        self.config = base.config
        self.adapter_digest = adapter.digest
        self.base = base
        self.adapter = adapter
        self.is_beside_base = is_beside_base  # It came from the model's own folder.
        self._updates = adapter.refolded(base.config).updates

    def tensors(self) -> Iterator[tuple[str, Any]]:
        return self._merged(self.base.tensors())

    def lazy_tensors(self, coded: Set[str]) -> Iterator[tuple[str, Any]]:
        base = self.base
        return self._merged(
            base.lazy_tensors(coded) if isinstance(base, LazySource) else base.tensors()
        )

    def _merged(self, tensors: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for path, tensor in tensors:
            update = self._updates.get(path)
            yield path, updated(tensor, update) if update else tensor
            del tensor  # Or it would live on while the next is read.


def updated(kernel: Any, update: LowRank) -> Any:
    delta = (update.a @ (np.float32(update.scale) * update.b)).reshape(kernel.shape)
    if not isinstance(kernel, LazyTensor):
        return np.asarray(kernel, np.float32) + delta

    def read(boxes: Sequence[Box]) -> list[np.ndarray]:
        pairs = zip(boxes, kernel.read(boxes), strict=True)
        return [shard.astype(np.float32) + delta[box] for box, shard in pairs]

    return LazyTensor(kernel.shape, read)
