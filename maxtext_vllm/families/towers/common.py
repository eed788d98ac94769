"""What every family's tower has: a reader of config.json, and its weights' names elsewhere."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form, Table
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    LayerConfig,
    LayerNames,
    MlpConfig,
    ModelConfig,
    Norm,
    Rope,
)
from maxtext_vllm.model.vision.architecture import TowerConfig

NAMES = LayerNames(attention="attention", attention_norm="attention_norm", mlp_norm="mlp_norm")
NO_ROPE = Rope(1.0, fraction=0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """In the tables, `{i}` stands for a layer's number, or a deepstack projector's."""

    model_type: str
    architecture: str
    vllm_module: str
    """Where vLLM has its class for the architecture, which names the processor."""
    defaults: Mapping[str, Any]
    """transformers' defaults for the fields that `vision_config` may leave out."""
    read: Callable[[Fields, Fields, ModelConfig], TowerConfig]
    """Takes the whole config.json, its `vision_config`, and the decoder."""
    tensors: Table
    """By our path. transformers' names are without `prefix`."""
    prefix: str = "model."
    renamed_tensors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Starts of names as transformers has them in memory, each with its spelling in `tensors`."""
    decoder_prefix: tuple[str, str] = "model.", "model.language_model."
    """The start of the decoder's tensor names when it is alone, and when it has this tower."""
    turns_experts: bool = False
    """Whether files have each layer's experts in one tensor, with their inputs first."""
    maxtext_name: str | None = None
    """A `model_name` under which MaxText builds the tower, if the decoder's usual one has none."""
    maxtext: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """MaxText's path for the start of each of ours. The first that matches applies."""
    as_maxtext_runs_it: Callable[[TowerConfig], TowerConfig] = lambda config: config
    maxtext_settings: Callable[[TowerConfig], Mapping[str, Any]] = lambda config: {}
    """What MaxText needs to build the tower, beside the sizes that all towers have."""
    in_maxtext: Callable[[TowerConfig], bool] = lambda config: True
    maxtext_leading_axis: tuple[str, ...] = ()
    """Our paths of the weights that have a first axis of 1 in MaxText."""
    takes_video: bool = False
    largest_image: int = 0
    """In tokens, as the published processor sizes images, where they are not cut into tiles."""
    unread_tensors: str = ""

    def usual_name(self, name: str) -> str:
        """Returns a tensor's name as `tensors` spells it."""
        name = name.removeprefix("model.")
        for in_memory, in_files in self.renamed_tensors.items():
            if not name.startswith(in_files):
                name = name.replace(in_memory, in_files, 1)
        return name

    def decoder_name(self, name: str) -> str:
        alone, beside = self.decoder_prefix
        return beside + name.removeprefix(alone) if name.startswith(alone) else name

    def link(self, path: str) -> tuple[str, Form]:
        pattern, index = _numbered(path)
        name, form = self.tensors[pattern]
        return name.format(i=index), form

    def maxtext_path(self, path: str) -> str:
        pattern, index = _numbered(path)
        ours = next(each for each in self.maxtext if f"{pattern}/".startswith(f"{each}/"))
        return f"vision_encoder/{self.maxtext[ours]}{pattern.removeprefix(ours)}".format(i=index)


def _numbered(path: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(layers|deepstack)_(\d+)(/.*)", path)
    return (f"{match[1]}_{{i}}{match[3]}", match[2]) if match else (path, None)


def layer_norm(ours: str, theirs: str) -> Table:
    return tensors.norm(ours, theirs) | {f"{ours}/bias": (f"{theirs}.bias", Form.FLAT)}


def within(ours: str, theirs: str, table: Table) -> Table:
    return {f"{ours}/{path}": (f"{theirs}.{name}", form) for path, (name, form) in table.items()}


def attention_tensors(out: str) -> Table:
    return {
        **tensors.linear("attention/query", "self_attn.q_proj"),
        **tensors.linear("attention/key", "self_attn.k_proj"),
        **tensors.linear("attention/value", "self_attn.v_proj"),
        **tensors.linear("attention/out", f"self_attn.{out}", Form.MERGING),
    }


def plain_layer(vision: Fields, mlp: MlpConfig, epsilon: float, rope: Rope) -> LayerConfig:
    """Returns a layer with layer norms, biases everywhere, and an MLP that has no gate."""
    width = vision.count("hidden_size")
    name = "num_heads" if vision.get("num_heads") else "num_attention_heads"
    heads = vision.count(name)
    if width % heads or width // heads % (2 * rope.axes if rope.fraction else 1):
        vision.refuse(name, f"it must divide hidden_size, {width}, into heads that suit RoPE")
    dim = width // heads
    biases: dict[str, Any] = {"qkv_bias": True, "out_bias": True}
    attention = AttentionConfig(heads, heads, dim, rope, dim**-0.5, **biases, two_way=True)
    mlp = dataclasses.replace(mlp, bias=True, gated=False)
    return LayerConfig(width, Norm(epsilon, centered=True), attention, mlp, NAMES)


def axial_rope(vision: Fields, theta: float, **layout: Any) -> Rope:
    rope = Fields(vision.mapping("rope_parameters"), prefix="vision_config.rope_parameters.")
    rope.choice("rope_type", {"axial": None, "default": None}, "axial")
    return Rope(rope.number("rope_theta", vision.number("rope_theta", theta)), axes=2, **layout)


def depth(vision: Fields, name: str = "num_hidden_layers") -> int:
    if (layers := vision.count(name)) > common.MAX_LAYERS:
        vision.refuse(name, f"at most {common.MAX_LAYERS} are supported")
    return layers


def tile_side(vision: Fields, merge: int) -> int:
    """Returns how many patches a tile has along each side."""
    vision.only("num_channels", 3)
    side = vision.count("image_size") // vision.count("patch_size")
    if not merge or not side or side % merge:
        vision.refuse("image_size", f"its {side} patches must divide into the projector's squares")
    return side
