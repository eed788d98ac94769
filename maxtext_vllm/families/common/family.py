"""Everything that differs between model families. Code outside `families/` asks a `Family`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes, layer_sizes
from maxtext_vllm.families.common.tensors import Renames, Table
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import AttentionConfig, ModelConfig

ANY_NAME = ".+"
OWN_ARCHITECTURE = "MaxTextForCausalLM"


class TrainingRun(NamedTuple):
    """What is known of a model that was pretrained in MaxText, and so has no config.json."""

    model_name: str
    sizes: Sizes
    settings: Mapping[str, Any]
    rope_parameters: Mapping[str, Any]


class RewardModel(NamedTuple):
    """A reward model's scoring: of every token, with no activation, or of steps, at `step_tag`."""

    step_tag: int | None = None


class ScanFolders(NamedTuple):
    """Where a scan keeps each block's last layer, and the others, which have a second scan axis."""

    parent: str
    stacks_remainder: bool
    local: str = "local_layers"
    last: str = "global_layer"


class M3Preset(NamedTuple):
    """A preset that MaxText builds in its `m3` package, where weights have other names."""

    paths: Mapping[str, tuple[str, ...]]
    """Each array's usual paths. Several lie along its last axis but one."""
    constants: Mapping[str, float]
    """Fields of config.json that MaxText has no setting for, each with the value that it uses."""


def separate_query_scale(attention: AttentionConfig, embed_dim: int, model_name: str) -> float:
    """Returns transformers' scale, for a family whose queries MaxText scales in the same way."""
    return attention.query_scale


def folded_query_scale(attention: AttentionConfig, embed_dim: int, model_name: str) -> float:
    """Returns 1, for a family whose query kernel holds the scale in MaxText."""
    return 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxTextModel:
    """How MaxText 0.2.7 names, stores and runs a family."""

    implemented: bool = True
    """False where MaxText's decoder lacks the family. See `layout_only`."""

    # Names.
    decoder_block: str
    name_pattern: str
    """Matches the whole of each `model_name` of the family, and of no other family."""
    default_name: str
    """Assumed when no `model_name` is given."""
    example_names: tuple[str, ...] = ()
    """Suggested in errors, beside `default_name`."""
    name_for: Callable[[ModelConfig], str | None] = lambda config: None
    """The name that fits a config, where `default_name` would compute another model."""
    ambiguous_names: Callable[[ModelConfig], tuple[str, ...]] = lambda config: ()
    """Published models that share this config, and whose checkpoints are read differently."""
    hub_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The Hugging Face model that MaxText takes for a `model_name`, when it is given no other."""
    multimodal_presets: str = "$"
    """Matches the start of each name under which MaxText builds a tower by default."""

    # What the stored numbers mean.
    query_scale: Callable[[AttentionConfig, int, str], float] = separate_query_scale
    """The factor that MaxText applies to queries at run time, under a `model_name`."""
    rope_type: Callable[[str], str | None] = lambda model_name: None
    """The `rope_type` that a name imposes, whatever the run's settings say."""
    keeps_norm_offset: bool = False
    """Whether MaxText adds a norm's offset at run time. Otherwise the stored scales hold it."""
    latent_epsilon: float | None = None
    """That of latent attention's two norms, where it is not the other norms'."""
    normalizes_routing: bool = True
    """Whether the chosen experts' weights sum to 1 in MaxText, whatever config.json says."""
    own_maths: Callable[[ModelConfig, str, Mapping[str, Any]], ModelConfig] | None = None
    """What MaxText computes, under a name and settings, where that is not the published model."""
    own_rope: bool = False
    """Whether `own_maths` settles RoPE, in place of `rope_type`."""
    own_maths_fields: Callable[[ModelConfig], Mapping[str, Any]] = lambda config: {}
    """The fields of config.json with which transformers computes what `own_maths` gave."""
    settings: Callable[[ModelConfig], Mapping[str, Any]] = lambda config: {}
    """MaxText's keys that describe a model of this family alone. None takes a usual key away."""
    normalizes_tied_logits: bool | None = None
    """None where the name does not settle `normalize_embedding_logits`."""
    dropped_token_ids: int = 0
    """How many of config.json's last token ids MaxText's embedding may lack."""
    unrecorded: Callable[[ModelConfig, str], Mapping[str, str]] = lambda config, model_name: {}
    """The keys that a checkpoint of MaxText's training cannot be read without, with the errors."""

    # Where they are stored.
    m3: M3Preset | None = None
    m3_mirrors_transformers: bool = False
    """Whether MaxText has the model only in `m3`, under transformers' names for its modules."""
    scan_period: int | None = None
    """Unlike layers are scanned in repeating blocks of this many."""
    scan_folders: ScanFolders | None = None
    """None where each layer of a block has a folder of its own."""
    scan_prefix: Callable[[ModelConfig], int] | None = None
    """How many layers come before the scanned blocks. Those, and any left over, are not scanned."""
    scans: Callable[[ModelConfig], bool] = lambda config: True
    layer_suffixes: tuple[str, ...] = ("",)
    """A suffix for each layer that a MaxText layer holds. It ends the names of its parts."""
    router_bias: tuple[str, ...] = ()
    """The paths in a layer of what picks experts but is no `Param`, and so is stacked on axis 0."""
    pipelines_last_layers: bool = False
    """Whether the layers that a pipeline leaves out come before it, and not after."""
    pipeline_repeats_first_layer: bool = False
    """Whether a run with a pipeline builds every layer like the first, and loses their pattern."""

    # What MaxText can express, and so what `convert` accepts.
    window_period: Callable[[str], int | None] = lambda model_name: None
    """Every nth layer has full attention and the rest do not. None where all are alike."""
    inexpressible: Callable[[ModelConfig], Mapping[str, bool]] = lambda config: {}
    """What else MaxText has no setting for, each with whether this model has it."""
    allows_attention_out_bias: bool = False
    requires_experts_in_every_layer: bool = False

    # For `inspect`, which has a checkpoint and no config.json.
    marker: str
    """Part of a weight's path that no family registered earlier has. A look-alike repeats one."""
    second_marker: str = ""
    """Part of another weight's path, where only the two together set the family apart."""
    sizes: Callable[[LayerShapes], Sizes] = layer_sizes
    presets: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """MaxText's settings by name. Each pattern that matches a name's start applies, in order."""
    yarn_fields: Mapping[str, Any] | None = None
    """What YaRN adds to `rope_parameters`. None where MaxText's YaRN is not implemented."""
    config_fields: Callable[[TrainingRun], Mapping[str, Any]] = lambda run: {}
    """Fields of config.json whose default in transformers is not what MaxText does."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    """transformers' defaults for the fields that a config.json may leave out."""
    read: Callable[[Fields], ModelConfig]
    tensors: Table
    """One layer's weights."""
    outer_tensors: Table = dataclasses.field(default_factory=dict)
    """The weights outside the layers, beside the embedding, the final norm and the head."""
    stacked_experts: Literal["outputs first", "inputs first"] | None = None
    """The axes of each expert's matrix, where transformers reads all of them from one tensor."""
    maxtext: MaxTextModel
    own_fields: tuple[str, ...] = ()
    """Fields of config.json that `read` implements, and that other families refuse."""
    unread_tensors: Callable[[ModelConfig, Collection[str]], list[str]] = lambda config, names: []
    """Patterns for stored tensors that transformers' text model does not read either."""
    mtp_tensors: Callable[[ModelConfig], Renames] | None = None
    """Gives the first MTP layer's tensors the names of a model that has only that layer."""
    wrappers: tuple[Wrapper, ...] = ()
    """The multimodal models that have this one as their decoder."""
    aliases: tuple[str, ...] = ()
    """Other values of `model_type` for the same maths."""
    renamed_tensors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Parts of names as transformers has them in memory, each with its spelling in `tensors`."""
    fused_in_memory: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """Tensors that transformers joins from equal parts, by their names' ends, with the parts'."""
    published_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Patterns in published files' names, each with its spelling in `tensors`. All apply."""
    constant_tensors: Callable[[ModelConfig], Mapping[str, list[int]]] = lambda config: {}
    """The vectors of integers that transformers stores, and that follow from config.json."""
    in_transformers: bool = True
    """False where only MaxText has the model, and its config.json is of our own making."""
    same_in_m3: bool = False
    """Whether MaxText's `use_m3_model` keeps the usual names and maths."""
    overflows_float16: bool = False
    reasoning_parser: str | None = None
    """The name of vLLM's parser, where the model's answers cannot be read without one."""
    reward_models: Mapping[str, RewardModel] = dataclasses.field(default_factory=dict)
    """The family's reward models by architecture, beside transformers' classifiers."""
