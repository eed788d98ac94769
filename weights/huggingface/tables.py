"""A family's tensor table, applied to one model. Loading and export both read the result."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.families import family_of
from maxtext_vllm.families.common.tensors import Form, Table, linear, norm
from maxtext_vllm.model.architecture import DeltaNetConfig, ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, FINAL_NORM, HEAD

_EMBEDDING_AND_HEAD: Table = {
    EMBEDDING: ("model.embed_tokens.weight", Form.SAME),
    FINAL_NORM: ("model.norm.weight", Form.FLAT),
    HEAD: ("lm_head.weight", Form.LINEAR),
    "decoder/predicted_ids": ("d2t", Form.FLAT),
    **linear("decoder/tap_projection", "model.fc"),
    **norm("decoder/tap_norm", "model.input_norm"),
}
_THIRDS = Form.QUERIES, Form.KEYS, Form.VALUES
_DRAFT_LAYER: Table = {
    **linear("merge", "eh_proj"),
    **norm("embedding_norm", "enorm"),
    **norm("features_norm", "hnorm"),
}


@dataclasses.dataclass(frozen=True)
class Link:
    """One of our weights, and the tensors of transformers' that hold it."""

    shape: tuple[int, ...]
    name: str
    form: Form
    delta_net: DeltaNetConfig | None = None
    rows_around: tuple[int, int] = (0, 0)  # Other weights' rows of the tensor, before and after.

    @property
    def rows(self) -> slice:
        """Returns which rows of a matrix [outputs, inputs] are this weight's."""
        return slice(self.rows_around[0], self.their_shape[0] - self.rows_around[1])

    @property
    def names(self) -> list[str]:
        if self.form is Form.EXPERTS:
            return [self.name.format(expert=expert) for expert in range(self.shape[0])]
        return self.name.split("|")

    @property
    def columns(self) -> list[np.ndarray]:
        """Returns, for a weight made of two tensors, which of its columns each one's rows are."""
        if self.form not in (Form.QKV_AND_Z, Form.B_AND_A):
            return []
        net = self.delta_net
        assert net is not None
        by_key_head = np.arange(self.shape[1]).reshape(net.key_heads, -1)
        if self.form is Form.B_AND_A:
            return [part.ravel() for part in np.split(by_key_head, 2, axis=1)]
        ends = np.cumsum([net.key_dim, net.key_dim, net.group * net.value_dim])
        *qkv, z = (part.ravel() for part in np.split(by_key_head, ends, axis=1))
        return [np.concatenate(qkv), z]

    @property
    def their_shapes(self) -> dict[str, tuple[int, ...]]:
        if columns := self.columns:
            return {n: (len(c), self.shape[0]) for n, c in zip(self.names, columns, strict=True)}
        if self.form is Form.GAINS:
            return {}
        return dict.fromkeys(self.names, self.their_shape)

    @property
    def their_shape(self) -> tuple[int, ...]:
        match self.form:
            case Form.FLAT | Form.RUN:
                return (math.prod(self.shape) + sum(self.rows_around),)
            case Form.SAME | Form.INTEGERS | Form.GAINS:
                return self.shape
            case Form.BY_HEAD:
                return 1, 1, *self.shape, 1
            case Form.GROUPS:
                return self.shape[0] * self.shape[2], self.shape[1]
            case Form.REVERSED:
                return self.shape[::-1]
            case Form.LINEAR | Form.ROWS | Form.QKV_AND_Z | Form.B_AND_A:
                return math.prod(self.shape[1:]) + sum(self.rows_around), self.shape[0]
            case Form.MERGING:
                return self.shape[-1], math.prod(self.shape[:-1])
            case Form.EXPERTS:
                return self.shape[2], self.shape[1]
            case Form.EVEN | Form.ODD:
                return *self.shape[:-1], 2 * self.shape[-1]
            case Form.PATCHES:
                return self.shape[-1], self.shape[-2], *self.shape[:-2]
            case Form.SWAPPED:
                return self.shape[1], self.shape[0], *self.shape[2:]
            case Form.SCALAR:
                return ()
            case Form.QUERIES | Form.KEYS | Form.VALUES:
                inputs = self.shape[: self.name.endswith("weight")]
                return 3 * math.prod(self.shape[len(inputs) :]), *inputs

    def view(self, tensor: np.ndarray) -> np.ndarray:
        """Returns a view of one of transformers' tensors as our weight, or as its part of that.

        Reading the view loads a checkpoint and writing to it exports one, so the two agree.
        """
        match self.form:
            case Form.FLAT | Form.SAME | Form.SCALAR | Form.BY_HEAD | Form.INTEGERS | Form.GAINS:
                return tensor.reshape(self.shape, copy=False)
            case Form.RUN:
                return tensor[self.rows].reshape(self.shape, copy=False)
            case Form.GROUPS:
                return tensor.reshape(self.shape[0], -1, self.shape[1], copy=False).swapaxes(1, 2)
            case Form.LINEAR | Form.ROWS | Form.MERGING:
                return tensor[self.rows].T.reshape(self.shape, copy=False)
            case Form.EXPERTS | Form.REVERSED | Form.QKV_AND_Z | Form.B_AND_A:
                return tensor.T
            case Form.EVEN | Form.ODD:
                return tensor[..., int(self.form is Form.ODD) :: 2]
            case Form.PATCHES:
                return np.moveaxis(tensor, (0, 1), (-1, -2))
            case Form.SWAPPED:
                return tensor.swapaxes(0, 1)
            case Form.QUERIES | Form.KEYS | Form.VALUES:
                third = np.split(tensor, 3)[_THIRDS.index(self.form)]
                return third.T.reshape(self.shape, copy=False)


@dataclasses.dataclass(frozen=True)
class ExpertStack:
    """The tensor in which transformers 5 can keep one matrix of every expert.

    The gate and the up projection share a tensor, in which the gate's matrix comes first.
    """

    link: Link
    part: str  # The last word of our path.
    inputs_first: bool

    @classmethod
    def of(cls, config: ModelConfig, path: str, link: Link) -> "ExpertStack":
        inputs_first = family_of(config).stacked_experts == "inputs first"
        return cls(link, path.rpartition("/")[2], inputs_first)

    @property
    def is_whole(self) -> bool:
        return self.part == "wo"

    @property
    def name(self) -> str:
        stem, by_expert, _ = self.link.name.partition(".{expert}")
        if not by_expert:
            return stem
        return f"{stem}.down_proj" if self.is_whole else f"{stem}.gate_up_proj"

    @property
    def their_shape(self) -> tuple[int, ...]:
        experts, inputs, outputs = self.link.shape
        outputs *= 1 if self.is_whole else 2
        return (experts, inputs, outputs) if self.inputs_first else (experts, outputs, inputs)

    @property
    def outputs(self) -> slice:
        width = self.link.shape[2]
        return slice(width, None) if self.part == "wi_1" else slice(width)

    def view(self, tensor: np.ndarray) -> np.ndarray:
        return (tensor if self.inputs_first else tensor.swapaxes(1, 2))[..., self.outputs]


def links(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Link]:
    table = _EMBEDDING_AND_HEAD | family_of(config).outer_tensors
    for index in range(len(head.taps) if (head := config.vocab.draft_head) else 0):
        table |= norm(f"decoder/tap_norm_{index}", f"model.fc_norm.{index}")
    for index, (block, layer) in enumerate(zip(config.blocks, config.layers, strict=True)):
        names = dataclasses.asdict(layer.names)
        for ours, (theirs, form) in (family_of(config).tensors | _DRAFT_LAYER).items():
            path = f"decoder/{block}/{ours.format(**names)}"
            table[path] = ("|".join(f"model.layers.{index}.{n}" for n in theirs.split("|")), form)
    delta_net = config.delta_net
    around = _rows_around(table, shapes)
    return {
        path: Link(shape, *table[path], delta_net, around.get(path, (0, 0)))
        for path, shape in shapes.items()
    }


def _rows_around(table: Table, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, int]]:
    sharing: dict[str, dict[str, int]] = {}
    for path, (name, form) in table.items():
        if form in (Form.ROWS, Form.RUN) and path in shapes:
            sharing.setdefault(name, {})[path] = math.prod(shapes[path][form is Form.ROWS :])
    around: dict[str, tuple[int, int]] = {}
    for rows in sharing.values():
        counts = list(rows.values())
        around |= {path: (sum(counts[:i]), sum(counts[i + 1 :])) for i, path in enumerate(rows)}
    return around
