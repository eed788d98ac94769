"""What a model computes, as plain data that can key a compilation cache.

Hugging Face and MaxText store one model differently: MaxText folds some scales into the weights
and orders RoPE's columns by model name. The fields marked *convention* say which form the weights
are in, so that neither has to be re-rounded to look like the other.
"""

from dataclasses import dataclass
from typing import Literal

from maxtext_vllm.errors import ConfigError


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_length: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float


@dataclass(frozen=True)
class Rope:
    theta: float
    linear_factor: float = 1.0
    scaling: Llama3Scaling | YarnScaling | None = None
    interleaved: bool = False  # Convention: pairs are (2i, 2i + 1) rather than (i, i + dim / 2).


@dataclass(frozen=True)
class Norm:
    epsilon: float
    offset: float = 0.0  # Convention: added to the stored scale.


@dataclass(frozen=True)
class Latent:
    """DeepSeek's low-rank projections. `q_rank` is None where queries are not compressed."""

    q_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int
    norm: Norm


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    query_scale: float  # Convention: 1 where the query kernel holds the scale.
    window: int | None = None  # Positions seen, the current one included.
    soft_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    latent: Latent | None = None


@dataclass(frozen=True)
class ClampedSwiglu:
    alpha: float
    limit: float


type Activation = Literal["silu", "gelu", "gelu_tanh", "relu"] | ClampedSwiglu


@dataclass(frozen=True)
class MlpConfig:
    width: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class MoeConfig:
    """`sigmoid` is DeepSeek's routing: a bias and the best groups steer the choice of experts."""

    expert: MlpConfig
    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared: MlpConfig | None = None


@dataclass(frozen=True)
class LayerNames:
    """MaxText's names for a layer's parts. Only Gemma norms a branch's output."""

    attention: str = "self_attention"
    mlp: str = "mlp"
    attention_norm: str = "pre_self_attention_layer_norm"
    mlp_norm: str = "post_self_attention_layer_norm"
    attention_output_norm: str | None = None
    mlp_output_norm: str | None = None


@dataclass(frozen=True)
class LayerConfig:
    """Equal layers share one compiled program, so this holds no index."""

    embed_dim: int
    norm: Norm
    attention: AttentionConfig
    mlp: MlpConfig | MoeConfig
    names: LayerNames = LayerNames()


@dataclass(frozen=True)
class VocabConfig:
    """The model's two ends: the embedding table, and the final norm with the output head."""

    size: int
    embed_dim: int
    norm: Norm
    tied: bool
    soft_cap: float | None = None
    stored: int | None = None  # Where the checkpoint has fewer ids; the rest are never predicted.
    embedding_scale: float = 1.0  # Convention: 1 where the table holds the scale.
    logits_scale: float = 1.0  # Convention: undoes that scale in a tied head.
    head_in_bfloat16: bool = False  # Convention: MaxText rounds a tied head, even in float32.


@dataclass(frozen=True)
class ModelConfig:
    """`blocks[i]` is the MaxText layer that holds layer i; Gemma 2 keeps two in each."""

    family: str
    vocab: VocabConfig
    layers: tuple[LayerConfig, ...]
    blocks: tuple[str, ...]
    max_positions: int
    convention: Literal["huggingface", "maxtext"] = "huggingface"
    longer_needs: str | None = None  # What is not implemented, and applies past `max_positions`.

    def check_length(self, length: int) -> None:
        if self.longer_needs and length > self.max_positions:
            raise ConfigError(
                f"{length} positions would need {self.longer_needs}, which is not implemented. "
                f"Keep to {self.max_positions}, up to which the model does not use it."
            )
