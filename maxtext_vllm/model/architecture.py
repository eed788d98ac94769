"""What a model computes, as plain data that can key a compilation cache.

Hugging Face and MaxText store one model differently: MaxText folds some scales into the weights
and orders RoPE's columns by model name. The fields marked *convention* say which form the weights
are in, so that neither has to be re-rounded to look like the other.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils.integers import cdiv

if TYPE_CHECKING:
    from maxtext_vllm.backends.base import Backend
    from maxtext_vllm.backends.paged import PagedAttention
    from maxtext_vllm.backends.recurrence import PagedRecurrence
    from maxtext_vllm.backends.sparse import SparsePages

type Code = Literal["int8", "fp8", "int4", "fp4"]
"""How a quantized weight holds each number. The floats are e4m3 and e2m1."""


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
class LongRopeScaling:
    """One of LongRoPE's two sets of factors. Each factor slows one pair of columns."""

    factors: tuple[float, ...]
    amplitude: float


@dataclass(frozen=True)
class Rope:
    theta: float
    linear_factor: float = 1.0
    scaling: Llama3Scaling | YarnScaling | LongRopeScaling | None = None
    interleaved: bool = False  # Convention: pairs are (2i, 2i + 1) rather than (i, i + dim / 2).
    fraction: float = 1.0  # Of a head's columns, the first of which turn as a head of that size.
    trailing: bool = False  # Those columns are the last ones instead.
    turning: float = 1.0  # Of the pairs. The slowest stand still, and the others are as they were.
    axes: int = (
        1  # An image's: each in turn has a share of the pairs, as a head of that size would.
    )
    axes_apart: bool = False  # Each axis has a run of the columns, and pairs them within that.


@dataclass(frozen=True)
class Norm:
    epsilon: float
    offset: float = 0.0  # Convention: added to the stored scale.
    centered: bool = False  # A layer norm, with a bias, and not an RMS norm.


@dataclass(frozen=True)
class Latent:
    """DeepSeek's low-rank projections. `q_rank` is None where queries are not compressed."""

    q_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int
    norm: Norm


@dataclass(frozen=True)
class Pooling:
    """Makes one *entry* of each `stride` tokens of a sequence, once the last of them has come.

    It is their mean, or with `gated` their sum by a softmax in each column. If entries `overlap`,
    each token has two vectors: the first for the next entry, and the second for its own.
    """

    stride: int
    gated: bool = True
    overlap: bool = False

    @property
    def reach(self) -> int:
        """Returns how many tokens an entry is made of."""
        return self.stride * (1 + self.overlap)

    def input_width(self, dim: int) -> int:
        """Returns how many numbers a token brings to entries of size `dim`."""
        return dim * (1 + self.overlap) * (1 + self.gated)


def gets_no_gradient(path: Iterable[object]) -> bool:
    """Returns whether a module or weight is an indexer's, whose choice is not differentiable."""
    return "indexer" in path


@dataclass(frozen=True)
class Indexer:
    """Picks the `top_k` tokens that a query attends to, or with `pooling` that many entries.

    A `borrowed` one has no weights, and takes the selection of the last layer that made one.
    """

    heads: int
    dim: int
    top_k: int
    rope: Rope
    norm: Norm
    pooling: Pooling | None = None
    borrowed: bool = False

    @property
    def stride(self) -> int:
        return self.pooling.stride if self.pooling else 1


@dataclass(frozen=True)
class Compressed:
    """DeepSeek V4's attention. One vector is a token's key and its value, for all heads.

    A query sees its window, and the entries of `pooling`: all of them, or its indexer's choice.
    The output passes through `out_rank` numbers for each of `groups` of heads.
    """

    q_rank: int
    groups: int
    out_rank: int
    recent: int  # The most tokens that a window or an entry spans, in any layer of the model.
    pooling: Pooling | None = None


@dataclass(frozen=True)
class QueryTemperature:
    """Queries are multiplied by 1 + `scale` * ln(1 + (position + `offset`) // `period`)."""

    scale: float
    period: int
    offset: int = 1


class CacheSpec(NamedTuple):
    """How much of the past a layer needs. `size` is that of a window or a chunk."""

    kind: Literal["full", "window", "chunk", "state"]
    size: int = 0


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
    chunk: int | None = None  # A query sees only its own run of so many positions.
    norm_spans_heads: bool = False  # `qk_norm` takes all of a token's heads as one vector.
    unit_qk: bool = False  # Queries and keys are normalized with no scale.
    unit_values: bool = False
    values_from_keys: bool = False  # The key projection gives the values too.
    output_gate: bool = False  # The query projection also gives a gate for each output.
    temperature: QueryTemperature | None = None
    shared_kv: Literal["lends", "borrows"] | None = None  # See `ModelConfig.cache_owners`.
    two_way: bool = False  # The tokens of one image see each other, later ones too.
    indexer: Indexer | None = None
    compressed: Compressed | None = None

    @property
    def is_sparse(self) -> bool:
        """Returns whether each query has a list of its own keys."""
        return bool(self.indexer or self.compressed)

    @property
    def keeps_entries_apart(self) -> bool:
        """Returns whether it also has entries that outlive the tokens of its `cache_spec`."""
        return bool(self.compressed and self.compressed.pooling)

    def cache_spec(self) -> CacheSpec:
        if self.compressed:
            return CacheSpec("window", self.compressed.recent)
        if self.chunk:
            return CacheSpec("chunk", self.chunk)
        return CacheSpec("window", self.window) if self.window else CacheSpec("full")

    def paged_kernel(
        self, backend: "Backend", dtype: Any, page_size: int, quantized: Any
    ) -> "PagedAttention | SparsePages":
        if self.is_sparse:
            return backend.sparse_pages(page_size, quantized)
        return backend.paged_attention(self, dtype, page_size, quantized)

    @property
    def activation_width(self) -> int:
        """Returns how many numbers a token has in the layer's widest attention array."""
        cached = self.latent.kv_rank + self.latent.rope_dim if self.latent else 0
        return self.heads * max(self.head_dim, cached)

    def with_own_indexer(self) -> "AttentionConfig":
        return replace(self, indexer=self.indexer and replace(self.indexer, borrowed=False))

    def indivisible_by(self, shards: int) -> str | None:
        """Names what so many devices cannot share, if there is anything. KV heads may repeat."""
        kv_heads_fit = shards % self.kv_heads == 0 or self.kv_heads % shards == 0
        if self.compressed and self.compressed.groups % shards:
            return f"{self.compressed.groups} groups of heads"
        if self.heads % shards == 0 and kv_heads_fit:
            return None
        return f"{self.heads} heads with {self.kv_heads} KV heads"

    def shard(self, shards: int) -> "AttentionConfig":
        """Returns the part that each of so many devices computes."""
        own = replace(self, heads=self.heads // shards, kv_heads=cdiv(self.kv_heads, shards))
        if compressed := self.compressed:
            return replace(own, compressed=replace(compressed, groups=compressed.groups // shards))
        return own


@dataclass(frozen=True)
class DeltaNetConfig:
    """A gated delta net: linear attention, whose whole past is a matrix for each value head.

    In Kimi's form each row of that matrix has its own decay. With a `decay_floor`, a sigmoid keeps
    the logarithm of a decay above it.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    gate: Literal["silu", "sigmoid"] = "silu"
    decays_by_row: bool = False
    decay_floor: float | None = None
    keeps_entries_apart = False

    @property
    def decays(self) -> int:
        """Returns how many decays a token has for each value head."""
        return self.key_dim if self.decays_by_row else 1

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Returns the convolution's channel count: all queries, all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def cache_spec(self) -> CacheSpec:
        return CacheSpec("state")

    def paged_kernel(
        self, backend: "Backend", dtype: Any, page_size: int, quantized: Any
    ) -> "PagedRecurrence":
        """Returns the back end's recurrence kernel. A state is never quantized."""
        return backend.paged_recurrence(self, dtype, page_size)

    @property
    def activation_width(self) -> int:
        return 3 * self.channels  # Most of these are in float32.

    def indivisible_by(self, shards: int) -> str | None:
        return f"the delta net's {self.key_heads} key heads" if self.key_heads % shards else None

    def shard(self, shards: int) -> "DeltaNetConfig":
        key_heads = self.key_heads // shards
        return replace(self, key_heads=key_heads, value_heads=key_heads * self.group)


@dataclass(frozen=True)
class ClampedSwiglu:
    alpha: float
    limit: float
    shift: float = 1.0  # Added to the other factor.


type Activation = Literal["silu", "gelu", "gelu_tanh", "relu"] | ClampedSwiglu


@dataclass(frozen=True)
class MlpConfig:
    width: int
    activation: Activation
    bias: bool = False
    gated: bool = True


@dataclass(frozen=True)
class MoeConfig:
    """Experts are chosen from the `topk_group` best of their `groups`.

    `sharing` says how the `shared` MLP's output joins theirs: as it is, through a gate of its own,
    or with each of the two between norms. With `token_table`, a table of that many token ids has
    each token's experts, and the router only weighs them.
    """

    expert: MlpConfig
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    topk_group: int = 1
    shared: MlpConfig | None = None
    sharing: Literal["summed", "gated", "normed"] = "summed"
    apply_router_weight_on_input: bool = False
    token_table: int = 0

    @property
    def selection_bias(self) -> bool:
        """Returns whether a bias steers the choice of experts, and leaves their weights alone."""
        unbiased = self.apply_router_weight_on_input or self.token_table
        return self.scoring != "softmax" and not unbiased


@dataclass(frozen=True)
class Streams:
    """Hyper-connections: `count` residual streams, which each branch reads and writes by weights.

    With "sinkhorn" the streams also mix with each other, and with "independent" they do not.
    "gated" has a weight for each number that is read, from a projection of that `rank`.
    """

    count: int
    kind: Literal["sinkhorn", "independent", "gated"]
    epsilon: float = 0.0
    iterations: int = 0
    magnitude: float = 2.0  # The largest weight of a write.
    rank: int = 0
    averaged: bool = False  # The head reads the streams' mean, and has no weights for them.
    stored_in_parts: bool = False  # As MaxText's DeepSeek V4 keeps a connection's weights.


@dataclass(frozen=True)
class Ngrams:
    """Embeds hashes of the n-grams that end at each token, and adds them to the streams.

    There is a multiplier for each place in the longest n-gram. The heads take the lengths from 2 up
    in equal shares, and each has a table of its own size. No n-gram reaches past `end_token`.
    """

    multipliers: tuple[int, ...]
    table_sizes: tuple[int, ...]
    rows: int  # Of all the tables, padded.
    width: int  # Of all the heads.
    end_token: int
    conv_width: int


@dataclass(frozen=True)
class LayerNames:
    """MaxText's names for a layer's parts. A norm that has no name is not there."""

    attention: str = "self_attention"
    mlp: str = "mlp"
    attention_norm: str | None = "pre_self_attention_layer_norm"
    mlp_norm: str | None = "post_self_attention_layer_norm"
    attention_output_norm: str | None = None
    mlp_output_norm: str | None = None
    output_scale: str | None = None  # One number, which multiplies the layer's whole output.
    nests_attention: bool = False  # Its weights lie one level down, and `out` has its heads flat.
    connections: tuple[str, str] = "attn_hc", "ffn_hc"  # Hyper-connections, if the layer has them.


@dataclass(frozen=True)
class DraftHead:
    """Makes a model of one layer read another's hidden states. See `families/draft_heads.py`."""

    kind: Literal["mtp", "eagle3"]
    taps: tuple[int, ...] = ()  # The target's layers whose inputs it reads. Or else its output.
    tap_width: int = 0
    normed_taps: bool = False
    normed_each_tap: bool = False  # After the norm over them all, if there is one.
    normed_residual: bool = False  # The features join the residual stream after their norm.
    normed_features: bool = False  # Its own output is normed before it serves as features.
    vocab_size: int | None = None  # Where it predicts only some of the target's ids.


@dataclass(frozen=True)
class LayerConfig:
    """One decoder layer. It holds no index, so that equal layers share one compiled program."""

    embed_dim: int
    norm: Norm
    attention: AttentionConfig | DeltaNetConfig
    mlp: MlpConfig | MoeConfig
    names: LayerNames = LayerNames()
    input_width: int = 0  # Of the layer's own embedding of each token, if it has one.
    draft_head: DraftHead | None = None
    clipped: bool = False  # Each projection clips its input and its output to stored bounds.
    branch_scale: float = 1.0  # Multiplies the mixer's and the MLP's output, before each is added.
    narrow_width: int = 0  # Of the mixer's output, where that is the MLP's only input.
    streams: Streams | None = None
    ngrams: Ngrams | None = None

    @property
    def hidden_width(self) -> int:
        return self.embed_dim * (self.streams.count if self.streams else 1)

    @property
    def reads_token_ids(self) -> bool:
        return bool(self.ngrams or (isinstance(self.mlp, MoeConfig) and self.mlp.token_table))

    @property
    def sparse_attention(self) -> AttentionConfig | None:
        attention = self.softmax_attention
        return attention if attention and attention.is_sparse else None

    @property
    def softmax_attention(self) -> AttentionConfig | None:
        return self.attention if isinstance(self.attention, AttentionConfig) else None

    @property
    def delta_net(self) -> DeltaNetConfig | None:
        return self.attention if isinstance(self.attention, DeltaNetConfig) else None

    def with_attention(self, change: Callable[[AttentionConfig], AttentionConfig]) -> "LayerConfig":
        """Returns the layer with its attention changed. A recurrent layer stays as it is."""
        attention = self.softmax_attention
        return replace(self, attention=change(attention)) if attention else self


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
    logits_scale: float = 1.0  # Granite's, or a convention that undoes that scale in a tied head.
    prompt_embeds_scale: float = 1.0  # For embeddings that a request gives in place of tokens.
    head_in_bfloat16: bool = False  # Convention: MaxText rounds a tied head, even in float32.
    layer_inputs: tuple[int, int] | None = None  # How many layers have an embedding, and its width.
    draft_head: DraftHead | None = None
    streams: Streams | None = None
    selection_width: int = 0  # Of the indexers' selection, where one layer hands it to others.

    @property
    def hidden_width(self) -> int:
        """Returns how many numbers a token has between layers: all its streams, end to end."""
        return self.embed_dim * (self.streams.count if self.streams else 1)


@dataclass(frozen=True)
class ModelConfig:
    """A whole model's architecture.

    `blocks[i]` names the MaxText layer that holds layer i; Gemma 2 keeps two in each.
    """

    family: str
    vocab: VocabConfig
    layers: tuple[LayerConfig, ...]
    blocks: tuple[str, ...]
    max_positions: int
    convention: Literal["huggingface", "maxtext"] = "huggingface"
    longer_needs: str | None = None  # What is not implemented, and applies past `max_positions`.
    longer_with: str | None = None  # A flag of config.json that lifts that limit, by other maths.
    config_json: str = field(default="{}", compare=False, repr=False)  # What it was read from.

    @property
    def attentions(self) -> list[AttentionConfig]:
        """Returns the attention configs of the layers that are not recurrent."""
        return [layer.softmax_attention for layer in self.layers if layer.softmax_attention]

    @property
    def delta_net(self) -> DeltaNetConfig | None:
        return next((layer.delta_net for layer in self.layers if layer.delta_net), None)

    @property
    def moe(self) -> MoeConfig | None:
        mlps = (layer.mlp for layer in self.layers)
        return next((mlp for mlp in mlps if isinstance(mlp, MoeConfig)), None)

    @property
    def reads_token_ids(self) -> bool:
        """Returns whether a layer needs the tokens' ids, beside their embeddings."""
        return any(layer.reads_token_ids for layer in self.layers)

    @property
    def cache_owners(self) -> list[int]:
        """Returns, for each layer, the index of the layer whose KV cache it reads.

        That is its own, unless it borrows from an earlier layer that has the same window.
        """
        owners = list(range(len(self.layers)))
        lenders = {}
        for index, layer in enumerate(self.layers):
            match layer.attention:
                case AttentionConfig(shared_kv="lends", window=window):
                    lenders[window] = index
                case AttentionConfig(shared_kv="borrows", window=window):
                    owners[index] = lenders[window]
        return owners

    def with_attentions(
        self, change: Callable[[AttentionConfig], AttentionConfig]
    ) -> "ModelConfig":
        return replace(self, layers=tuple(layer.with_attention(change) for layer in self.layers))

    @property
    def rope_factors(self) -> list[float]:
        """Returns the factors that LongRoPE uses, if the model has it."""
        scalings = (each.rope.scaling for each in self.attentions)
        return next((list(s.factors) for s in scalings if isinstance(s, LongRopeScaling)), [])

    def check_length(self, length: int) -> None:
        if self.longer_needs and length > self.max_positions:
            flag = self.longer_with
            other_way = f" Or set {flag} to true, in config.json or with vllm_hf_overrides."
            raise ConfigError(
                f"{length} positions would need {self.longer_needs}, which is not implemented. "
                f"Keep to {self.max_positions}, up to which the model does not use it."
                + (other_way if flag else "")
            )
