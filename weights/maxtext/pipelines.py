"""Where a run with pipeline parallelism keeps its layers."""

import dataclasses
import math
import re

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import Shapes

FOLDER = "pipeline_module/layers"
_NORM = re.compile(
    rf"decoder/{FOLDER}(?:/(scanned_layers|layers_\d+))?/pre_self_attention\w*/scale"
)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The layout of the layers in a pipeline.

    Each array leads with the `stages` axes: repeats, if there are several, and then stages. A stage
    is one layer, or several in `folders`, or several on a scan axis in one folder.
    """

    stages: tuple[int, ...]
    folders: tuple[str, ...]
    layers_per_stage: int
    scanned: bool

    @classmethod
    def of(cls, found: Shapes, scan_axis: int) -> "Pipeline | None":
        norms = {match[1]: found[match[0]] for match in map(_NORM.fullmatch, found) if match}
        if not norms:
            return None
        if shape := norms.get("scanned_layers"):
            return cls(shape[:-2], (f"{FOLDER}/scanned_layers",), shape[-2:][scan_axis], True)
        if shape := norms.get(None):
            return cls(shape[:-1], (FOLDER,), 1, False)
        folders = tuple(f"{FOLDER}/layers_{index}" for index in range(len(norms)))
        return cls(next(iter(norms.values()))[:-1], folders, len(folders), False)

    @property
    def num_layers(self) -> int:
        return math.prod(self.stages) * self.layers_per_stage

    def indexes(self, config: ModelConfig, count: int) -> range:
        """Returns which of the `count` layers of the model's last kind are in the pipeline."""
        if count < self.num_layers:
            raise WeightsError(
                f"The pipeline holds {self.num_layers} layers, and config.json has {count} of that "
                "kind. Check that the weights and config.json are of the same model."
            )
        first = count - self.num_layers if family_of(config).maxtext.pipelines_last_layers else 0
        return range(first, first + self.num_layers)


def is_pipelined(found: Shapes) -> bool:
    return any(path.startswith(f"decoder/{FOLDER}/") for path in found)


def as_a_pipeline_runs_it(config: ModelConfig) -> ModelConfig:
    if family_of(config).maxtext.pipeline_repeats_first_layer:
        return dataclasses.replace(config, layers=config.layers[:1] * len(config.layers))
    return config
