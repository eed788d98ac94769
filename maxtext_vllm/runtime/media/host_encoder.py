"""Runs a frozen tower for a trainer, and brings its output to the host."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.config import Config
from maxtext_vllm.model.vision.frames import Frame
from maxtext_vllm.model.vision.tower import TowerSource
from maxtext_vllm.runtime.media.embeddings import EncoderCache, MediaLimits
from maxtext_vllm.runtime.media.tower_runner import TowerRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.utils.integers import next_power_of_2


class HostEncoder:
    """It has one device, and so needs no other host or thread to be in step with it.

    It takes one image at a time, so that an image's rows do not depend on when a run resumed.
    """

    @no_ambient_mesh()
    def __init__(
        self, source: TowerSource, device: jax.Device, settings: Config, longest_frame: int
    ) -> None:
        self._runner = TowerRunner(source.config, serving_mesh([device]), settings, longest_frame)
        self._runner.load(source)

    @no_ambient_mesh()
    def __call__(self, frames: Sequence[Frame]) -> Float[np.ndarray, "tokens width"]:
        runner = self._runner
        count = sum(int(np.prod(frame.grid(runner.config.merge))) for frame in frames)
        limits = MediaLimits(runner.config.media, cached_rows=next_power_of_2(count))
        cache = EncoderCache(limits, 0, runner.plan, runner.dtype)
        (rows,) = runner.encode(cache, {None: frames}).values()
        return np.asarray(np.asarray(cache.table)[rows])
