"""The JSON files that sentence-transformers writes beside a model, field by field.

A field that is not listed, or has a value that is not, is refused.
"""

from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from maxtext_vllm.errors import ConfigError

type Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
type _Pooled = Literal["sentence_embedding"]

_ACTIVATIONS = "Identity", "GELU", "ReLU", "Sigmoid", "SiLU", "Tanh"
# Older files have a switch for each mode. The results are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _activation_name(path: str | None) -> str | None:
    if path is None:
        return None
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise ValueError(f"Input should be one of torch.nn's {', '.join(_ACTIVATIONS)}")
    return name


class _File(pydantic.BaseModel, extra="forbid"):
    pass


class ModuleEntry(pydantic.BaseModel):
    path: str
    type: str


class ModelSettings(_File):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    # These do not change the result.
    version: Any = Field(None, alias="__version__")
    requirements: Any = None
    keep_in_fp32_modules: Any = None

    _name = pydantic.field_validator("activation_fn")(_activation_name)

    @pydantic.field_validator("default_prompt_name")
    @classmethod
    def _has_prompt(cls, name: str | None, info: pydantic.ValidationInfo) -> str | None:
        if name is not None and name not in info.data.get("prompts", ()):
            raise ValueError("Input should be a key of prompts")
        return name


class _Output(_File):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]


class _MessageOutput(_Output):
    format: Literal["flat", "structured"]


class _Modalities(_File, extra="ignore"):  # Only text is sent.
    text: _Output | None = None
    message: _MessageOutput | None = None


class _Processing(_File):
    chat_template: dict[str, Any] = {}

    @pydantic.field_validator("chat_template")
    @classmethod
    def _only_renders(cls, given: dict[str, Any]) -> dict[str, Any]:
        if names := given.keys() & {"max_length", "padding", "restore_suffix", "truncation"}:
            raise ValueError(f"Input should have no {min(names)}")
        return given


class Transformer(_File):
    transformer_task: Literal[
        "feature-extraction", "sequence-classification", "text-generation"
    ] = "feature-extraction"
    modality_config: _Modalities = _Modalities()
    processing_kwargs: _Processing = _Processing()
    max_seq_length: PositiveInt | None = None
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    do_lower_case: Literal[False] = False
    query_length: None = None
    document_length: None = None
    query_expansion: None = None
    unpad_inputs: bool | None = None  # Nothing is ever padded.


class Pooling(_File):
    embedding_dimension: PositiveInt = Field(
        validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension")
    )
    pooling_mode: tuple[Mode, ...] = Field(min_length=1)
    include_prompt: bool = True

    @pydantic.model_validator(mode="before")
    @classmethod
    def _list_modes(cls, values: dict[str, Any]) -> dict[str, Any]:
        switched = [mode for key, mode in _SWITCHES.items() if values.get(key)]
        modes = values.get("pooling_mode", switched or "mean")
        others = {key: value for key, value in values.items() if key not in _SWITCHES}
        return others | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class _OfPooled(_File):
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: _Pooled | None = None


class Dense(_OfPooled):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False

    _name = pydantic.field_validator("activation_function")(_activation_name)


class LayerNorm(_File):
    dimension: PositiveInt


class Normalize(_OfPooled):
    pass


class LogitScore(_File):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


def parse[T](kind: type[T], values: Any, where: Path | str) -> T:
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    name = ".".join(map(str, error["loc"])) or "the whole"
    if error["type"] == "missing":
        raise ConfigError(f"{where} has no {name}. Download or save the model again.")
    unknown = error["type"] == "extra_forbidden"
    allowed = "" if unknown else f" {error['msg'].removeprefix('Value error, ')}."
    raise ConfigError(
        f"{where} has {name} = {error['input']!r}, which maxtext-vllm does not implement.{allowed} "
        "Run this model with sentence-transformers."
    )
