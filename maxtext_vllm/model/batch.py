"""The tokens of one forward pass: ragged for serving, or in whole sequences for training."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Int


class GroupedBatch(NamedTuple):
    """Each data-parallel attention group's part of a `ForwardBatch`, packed afresh.

    `tokens` and `sequences` index the whole batch. `places` says where each token has gone.
    """

    tokens: Int[Array, "groups capacity"]
    sequences: Int[Array, "groups sequences"]
    positions: Int[Array, "groups capacity"]
    query_start_loc: Int[Array, "groups sequences_and_end"]
    seq_lens: Int[Array, "groups sequences"]
    places: Int[Array, " tokens"]


class ForwardBatch(NamedTuple):
    """Chunks of new tokens from several sequences, end to end and then padded.

    Sequence s owns tokens `query_start_loc[s]:query_start_loc[s + 1]`, which are the last of its
    `seq_lens[s]` so far. Prefill, chunks, prefix hits and decode differ only in those numbers.
    Unused sequences come last, and are empty. `block_tables` are one layer's.
    `lora_slots` says which adapter each token has, or -1 for none. `entry_tables` are for a layer
    that keeps its compressed entries in other pages than its tokens.

    Two fields are for images. `rope_positions` has a position for each pair of RoPE's columns, in
    place of `positions`. `last_visible` is the last position that each token sees. It is the
    token's own or a later one in its chunk, and never decreases along a chunk.
    """

    token_ids: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    query_start_loc: Int[Array, " sequences_and_end"]
    seq_lens: Int[Array, " sequences"]
    block_tables: Int[Array, "sequences pages"]
    lora_slots: Int[Array, " tokens"] | None = None
    grouped: GroupedBatch | None = None
    rope_positions: Int[Array, "tokens pairs"] | None = None
    last_visible: Int[Array, " tokens"] | None = None
    entry_tables: Int[Array, "sequences pages"] | None = None


TREE_LEVELS = 3
"""How many states a recurrent layer holds at once while it goes through a prefix tree."""


class PrefixTrees(NamedTuple):
    """Rows of prefix trees, each laid out depth first, so that sequences share their first tokens.

    Token t's descendants are those after it and before `ends[t]`. A root's parent is -1.

    A token has its parent's level if it is the last child, and one more if not. In a model with
    recurrent layers, levels stay below `TREE_LEVELS`. Padding is roots of level -1.
    """

    ends: Int[Array, "batch length"]
    parents: Int[Array, "batch length"]
    levels: Int[Array, "batch length"]


class DenseBatch(NamedTuple):
    """A token sees itself and the tokens before it in its row, if they have its segment id.

    A sliding window counts `positions`. `mask[b, query, key]` hides a key where it is false.
    With `trees`, in place of both, a token sees itself and its ancestors.

    `rope_positions` are as in `ForwardBatch`. In a `two_way` layer, a token also sees those after
    it in its row, up to the index `last_visible`. Only a model that reads `token_ids` has them.
    """

    positions: Int[Array, "batch length"]
    segment_ids: Int[Array, "batch length"] | None = None
    mask: Bool[Array, "#batch length length"] | None = None
    trees: PrefixTrees | None = None
    rope_positions: Int[Array, "batch length pairs"] | None = None
    last_visible: Int[Array, "batch length"] | None = None
    token_ids: Int[Array, "batch length"] | None = None
