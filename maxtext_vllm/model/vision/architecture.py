"""What a tower computes, and how the decoder takes its output. This is plain data."""

from dataclasses import dataclass
from typing import Literal

from maxtext_vllm.model.architecture import Activation, AttentionConfig, LayerConfig, Norm

type TowerKind = Literal["idefics3", "gemma3", "gemma4", "qwen3_vl", "llama4"]


@dataclass(frozen=True)
class MediaConfig:
    """How a decoder takes embeddings in place of tokens.

    A row of them has the embedding, and then the features that are added to the output of each of
    the first `deepstack` layers.
    """

    embed_dim: int
    deepstack: int = 0
    rope_axes: tuple[
        int, ...
    ] = ()  # For each of RoPE's pairs: 0 for time, 1 for rows, 2 for columns.
    two_way: bool = False  # Whether an image's tokens see each other, in some layer.
    filler: int = 0  # The token that the layers' own embeddings have in an image's place.

    @property
    def width(self) -> int:
        return self.embed_dim * (1 + self.deepstack)


@dataclass(frozen=True)
class TowerConfig:
    """A vision transformer, and the projector that makes a token of each square of patches."""

    kind: TowerKind
    media: MediaConfig
    layer: LayerConfig
    depth: int
    patch_size: int
    patch_shape: tuple[int, ...]  # The input axes of the first kernel.
    side: int  # How many learned positions there are along each axis.
    merge: int  # The side of that square.
    output_norm: Norm
    deepstack_layers: tuple[int, ...] = ()  # Their outputs are projected too.
    projector_widths: tuple[int, ...] = ()
    projector_activation: Activation = "gelu"  # Convention: MaxText has tanh's form in Qwen's.
    standardize: bool = False

    @property
    def attention(self) -> AttentionConfig:
        assert self.layer.softmax_attention is not None
        return self.layer.softmax_attention

    @property
    def tile_patches(self) -> int | None:
        """Returns the length of a frame, where images are cut into tiles of one size."""
        if self.kind in ("gemma4", "qwen3_vl"):
            return None
        return self.side**2 + (self.kind == "llama4")

    @property
    def tile_tokens(self) -> int | None:
        return (self.side // self.merge) ** 2 if self.tile_patches else None
