"""The parts of a table that says which of transformers' tensors is which of MaxText's weights.

Loading and export read the same table. It may list weights that a given config does not have. One
that the model has and the table lacks is a bug, and fails on first use.
"""

import enum


class Form(enum.Enum):
    FLAT = "the same values as a vector"
    SAME = "the same array"
    LINEAR = "a matrix [outputs, inputs], of a kernel with one input axis"
    ROWS = "some rows of such a matrix, which several weights share in the table's order"
    MERGING = "a matrix [outputs, inputs], of a kernel with one output axis"
    EXPERTS = "one matrix [outputs, inputs] for each expert, or their stack if no name has {expert}"
    EVEN = "the even columns of a tensor"
    ODD = "its odd columns"
    REVERSED = "the array with its axes in the opposite order"
    QKV_AND_Z = "two matrices [outputs, inputs], whose rows we have in groups for each key head"
    B_AND_A = "two more such matrices"
    PATCHES = "a convolution's [outputs, channels, *sizes], of a kernel [*sizes, channels, outputs]"
    SWAPPED = "the array with its first two axes exchanged"
    SCALAR = "one number"
    QUERIES = "the first third of the outputs, of a matrix [outputs, inputs] or of a bias"
    KEYS = "the second third"
    VALUES = "the last third"
    RUN = "some numbers of a vector, which several weights share in the table's order"
    GROUPS = "a matrix [groups * outputs, inputs], of a kernel [groups, inputs, outputs]"
    BY_HEAD = "a vector as [1, 1, heads, 1]"
    INTEGERS = "the same array, in int64"
    GAINS = "factors of a matrix's inputs, which transformers has within that matrix"


# By our path within a layer, which may start with a field of `LayerNames`. Two names have a "|".
type Table = dict[str, tuple[str, Form]]
# Patterns for the start of a tensor's name, each with its replacement. The first that matches
# applies. A tensor is left out if none does, or if the replacement is None.
type Renames = dict[str, str | None]

_OUR_MLP = ("wi_0", "wi_1", "wo")
_THEIR_MLP = ("gate_proj", "up_proj", "down_proj")


def linear(ours: str, theirs: str, form: Form = Form.LINEAR) -> Table:
    return {
        f"{ours}/kernel": (f"{theirs}.weight", form),
        f"{ours}/bias": (f"{theirs}.bias", Form.FLAT),
    }


def norm(ours: str, theirs: str) -> Table:
    return {f"{ours}/scale": (f"{theirs}.weight", Form.FLAT)}


def mlp(ours: str, theirs: str) -> Table:
    table: Table = {}
    for our_part, their_part in zip(_OUR_MLP, _THEIR_MLP, strict=True):
        table |= linear(f"{ours}/{our_part}", f"{theirs}.{their_part}")
    return table


def experts(
    ours: str, theirs: str, parts: tuple[str, ...] = _THEIR_MLP, router: str = "gate"
) -> Table:
    """Returns the table for the experts and their router.

    `theirs` is the module that holds them, or is empty if the layer itself does.
    """
    prefix = f"{theirs}." if theirs else ""
    table = linear(f"{ours}/gate", prefix + router)
    for our_part, their_part in zip(_OUR_MLP, parts, strict=True):
        name = f"{prefix}experts.{{expert}}.{their_part}.weight"
        table[f"{ours}/{our_part}"] = (name, Form.EXPERTS)
    return table


DECODER_LAYER: Table = {
    **norm("{attention_norm}", "input_layernorm"),
    **norm("{mlp_norm}", "post_attention_layernorm"),
    **linear("{attention}/query", "self_attn.q_proj"),
    **linear("{attention}/key", "self_attn.k_proj"),
    **linear("{attention}/value", "self_attn.v_proj"),
    **linear("{attention}/out", "self_attn.o_proj", Form.MERGING),
    **mlp("{mlp}", "mlp"),
}
QK_NORMS: Table = {
    **norm("{attention}/query_norm", "self_attn.q_norm"),
    **norm("{attention}/key_norm", "self_attn.k_norm"),
}
