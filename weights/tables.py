"""Which of transformers' tensors is which of MaxText's weights. Loading and export both read this.

A table may list weights that a given config does not have. One that the model has and the table
lacks is a bug, and fails on first use.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.transformer import EMBEDDING, FINAL_NORM, HEAD


class Form(enum.Enum):
    FLAT = "the same values as a vector"
    SAME = "the same array"
    LINEAR = "a matrix [outputs, inputs], of a kernel with one input axis"
    MERGING = "a matrix [outputs, inputs], of a kernel with one output axis"
    EXPERTS = "one matrix [outputs, inputs] for each expert"
    EVEN = "the even columns of a tensor"
    ODD = "its odd columns"


type Table = dict[str, tuple[str, Form]]


def _linear(ours: str, theirs: str, form: Form = Form.LINEAR) -> Table:
    return {
        f"{ours}/kernel": (f"{theirs}.weight", form),
        f"{ours}/bias": (f"{theirs}.bias", Form.FLAT),
    }


def _norm(ours: str, theirs: str) -> Table:
    return {f"{ours}/scale": (f"{theirs}.weight", Form.FLAT)}


def _mlp(ours: str, theirs: str) -> Table:
    parts = {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}
    return {
        k: v for a, b in parts.items() for k, v in _linear(f"{ours}/{a}", f"{theirs}.{b}").items()
    }


def _experts(
    ours: str, theirs: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Table:
    return _linear(f"{ours}/gate", f"{theirs}.gate") | {
        f"{ours}/{a}": (f"{theirs}.experts.{{expert}}.{b}.weight", Form.EXPERTS)
        for a, b in zip(("wi_0", "wi_1", "wo"), names, strict=True)
    }


_ENDS: Table = {
    EMBEDDING: ("model.embed_tokens.weight", Form.SAME),
    FINAL_NORM: ("model.norm.weight", Form.FLAT),
    HEAD: ("lm_head.weight", Form.LINEAR),
}

# Our side starts with a field of `LayerNames`.
_LLAMA: Table = {
    **_norm("{attention_norm}", "input_layernorm"),
    **_norm("{mlp_norm}", "post_attention_layernorm"),
    **_linear("{attention}/query", "self_attn.q_proj"),
    **_linear("{attention}/key", "self_attn.k_proj"),
    **_linear("{attention}/value", "self_attn.v_proj"),
    **_linear("{attention}/out", "self_attn.o_proj", Form.MERGING),
    **_mlp("{mlp}", "mlp"),
}
_QWEN3: Table = {
    **_LLAMA,
    **_norm("{attention}/query_norm", "self_attn.q_norm"),
    **_norm("{attention}/key_norm", "self_attn.k_norm"),
}
_GEMMA: Table = {
    **_QWEN3,
    **_norm("{attention_output_norm}", "post_attention_layernorm"),
    **_norm("{mlp_norm}", "pre_feedforward_layernorm"),
    **_norm("{mlp_output_norm}", "post_feedforward_layernorm"),
}
_GPT_OSS: Table = {
    **_LLAMA,
    **_linear("{mlp}/gate", "mlp.router"),
    "{attention}/sinks": ("self_attn.sinks", Form.FLAT),
    "{mlp}/wi_0": ("mlp.experts.gate_up_proj", Form.EVEN),
    "{mlp}/wi_1": ("mlp.experts.gate_up_proj", Form.ODD),
    "{mlp}/wo": ("mlp.experts.down_proj", Form.SAME),
    "{mlp}/wi_0_bias": ("mlp.experts.gate_up_proj_bias", Form.EVEN),
    "{mlp}/wi_1_bias": ("mlp.experts.gate_up_proj_bias", Form.ODD),
    "{mlp}/wo_bias": ("mlp.experts.down_proj_bias", Form.SAME),
}
_DEEPSEEK: Table = {
    **_LLAMA,
    **_linear("{attention}/wq_a", "self_attn.q_a_proj"),
    **_norm("{attention}/q_norm", "self_attn.q_a_layernorm"),
    **_linear("{attention}/wq_b", "self_attn.q_b_proj"),
    **_linear("{attention}/wkv_a", "self_attn.kv_a_proj_with_mqa"),
    **_norm("{attention}/kv_norm", "self_attn.kv_a_layernorm"),
    **_linear("{attention}/wkv_b", "self_attn.kv_b_proj"),
    **_experts("{mlp}/MoeBlock_0", "mlp"),
    **_mlp("{mlp}/shared_experts", "mlp.shared_experts"),
    "{mlp}/MoeBlock_0/gate/bias": ("mlp.gate.e_score_correction_bias", Form.FLAT),
}

TABLES: dict[str, Table] = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3 | _experts("{mlp}", "mlp"),
    "mixtral": _LLAMA | _experts("{mlp}", "block_sparse_moe", ("w1", "w3", "w2")),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt_oss": _GPT_OSS,
    "deepseek_v3": _DEEPSEEK,
}


@dataclasses.dataclass(frozen=True)
class Link:
    """One of our weights, and the tensors of transformers' that hold it."""

    shape: tuple[int, ...]
    name: str
    form: Form

    @property
    def names(self) -> list[str]:
        count = self.shape[0] if self.form is Form.EXPERTS else 1
        return [self.name.format(expert=expert) for expert in range(count)]

    @property
    def their_shape(self) -> tuple[int, ...]:
        match self.form:
            case Form.FLAT:
                return (math.prod(self.shape),)
            case Form.SAME:
                return self.shape
            case Form.LINEAR:
                return math.prod(self.shape[1:]), self.shape[0]
            case Form.MERGING:
                return self.shape[-1], math.prod(self.shape[:-1])
            case Form.EXPERTS:
                return self.shape[2], self.shape[1]
            case Form.EVEN | Form.ODD:
                return *self.shape[:-1], 2 * self.shape[-1]

    def view(self, tensor: np.ndarray) -> np.ndarray:
        """One of their tensors, arranged as our weight (or one expert of it), with no copy.

        Reading the view loads a checkpoint and writing to it exports one, so the two agree.
        """
        match self.form:
            case Form.FLAT | Form.SAME:
                return tensor.reshape(self.shape, copy=False)
            case Form.LINEAR | Form.MERGING:
                return tensor.T.reshape(self.shape, copy=False)
            case Form.EXPERTS:
                return tensor.T
            case Form.EVEN | Form.ODD:
                return tensor[..., int(self.form is Form.ODD) :: 2]


def links(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Link]:
    table = dict(_ENDS)
    for index, (block, layer) in enumerate(zip(config.blocks, config.layers, strict=True)):
        names = dataclasses.asdict(layer.names)
        for ours, (theirs, form) in TABLES[config.family].items():
            table[f"decoder/{block}/{ours.format(**names)}"] = (
                f"model.layers.{index}.{theirs}",
                form,
            )
    return {path: Link(shape, *table[path]) for path, shape in shapes.items()}
