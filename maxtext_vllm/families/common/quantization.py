"""A config.json's `quantization_config`: which schemes are read, and what files do not show."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import Code

type Block = tuple[int, int]
"""The outputs and the inputs that share a scale. 0 is all of them."""

SCHEME_KEYS = "quantization_config", "compression_config"
"""Where a config gives its scheme. The second is the key of older compressed-tensors."""

PER_CHANNEL: Block = 1, 0
PER_TENSOR: Block = 0, 0

_INTEGERS: dict[int, Code] = {4: "int4", 8: "int8"}
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantized.

    It may mix several schemes. Then `code` and the first of `blocks` are those of the first.
    """

    method: str
    code: Code
    blocks: tuple[Block, ...]
    symmetric: bool = True
    act_order: bool = False
    zeros_less_one: bool = False  # As GPTQ's first format stores them.
    skipped: tuple[str, ...] = ()  # Patterns of the modules that are left as floats.
    rounds_input: frozenset[Code] = frozenset()  # Weights that were made for 8-bit activations.


def read_scheme(values: Mapping[str, Any]) -> Scheme | None:
    parts = Fields(values), Fields(Fields(values).mapping("text_config"))
    found = [(key, part.mapping(key)) for part in parts for key in SCHEME_KEYS if part.mapping(key)]
    if not found:
        return None
    key, given = found[0]
    fields = Fields(given, prefix=f"{key}.")
    scheme = fields.choice("quant_method", _READERS)(fields)
    return dataclasses.replace(scheme, skipped=scheme.skipped + _skipped(fields))


def _skipped(fields: Fields) -> tuple[str, ...]:
    patterns = []
    for key in "modules_to_not_convert", "ignored_layers", "ignore":
        names = fields.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            fields.refuse(key, "it must be a list of names")
        for name in names:
            plain = re.escape(name.replace("language_model.", "")).replace(r"\*", ".*")
            patterns.append(name[3:] if name.startswith("re:") else rf"(.*\.)?{plain}(\.|$)")
    return tuple(patterns)


def _block(fields: Fields, name: str) -> Block:
    block = fields.get(name)
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in block):
        fields.refuse(name, "it must be two positive integers")
    return block[0], block[1]


def _integers(fields: Fields, name: str, allowed: tuple[int, ...] = (4, 8)) -> Code:
    bits = fields.count(name, 4)
    if bits not in allowed:
        fields.refuse(name, f"only {' and '.join(map(str, allowed))} bits are implemented")
    return _INTEGERS[bits]


def _group(fields: Fields) -> Block:
    return 1, max(fields.count("group_size", 128, least=-1), 0)


def _fp8(fields: Fields) -> Scheme:
    fields.choice("fmt", dict.fromkeys(("e4m3", "float8_e4m3fn")), "e4m3")
    block = _block(fields, "weight_block_size") if fields.get("weight_block_size") else PER_CHANNEL
    scheme = Scheme(fields.get("quant_method"), "fp8", (block,))
    if scheme.method == "fbgemm_fp8":  # Its activations need a bound on their scales.
        return scheme
    return dataclasses.replace(scheme, rounds_input=frozenset({"fp8"}))


def _gptq(fields: Fields) -> Scheme:
    key = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    rules = fields.mapping("dynamic")
    if any(changes for pattern, changes in rules.items() if not pattern.startswith("-:")):
        fields.refuse("dynamic", "only rules that leave modules out are implemented")
    fields.only("is_marlin_format", False)
    fields.only("pack_dtype", "int32")
    fields.only("adapter", None)
    fields.only("rotation", None)
    block = _group(fields)
    scattered = fields.flag("desc_act") and not fields.flag("static_groups")
    return Scheme(
        "gptq",
        _integers(fields, "bits"),
        (block,),
        symmetric=fields.flag("sym", True),
        act_order=scattered and block != PER_CHANNEL,
        zeros_less_one=fields.choice(key, {"gptq": True, "gptq_v2": False}, "gptq"),
        skipped=tuple(pattern[2:] for pattern in rules if pattern.startswith("-:")),
    )


def _awq(fields: Fields) -> Scheme:
    for key in "version", "format":
        if str(fields.get(key, "gemm")).lower() != "gemm":
            fields.refuse(key, "only AWQ's gemm packing is implemented")
    if fields.get("backend") == "llm-awq":
        fields.refuse("backend", "only AutoAWQ's packing is implemented")
    return Scheme("awq", _integers(fields, "bits", (4,)), (_group(fields),), symmetric=False)


def _compressed_tensors(fields: Fields) -> Scheme:
    if fields.mapping("transform_config"):
        fields.refuse("transform_config", "rotations of weights and inputs are not implemented")
    sparsity = fields.mapping("sparsity_config")
    Fields(sparsity, prefix="quantization_config.sparsity_config.").only("format", "dense")
    fields.choice("format", dict.fromkeys(_FORMATS))
    groups = Fields(fields.mapping("config_groups"), prefix="quantization_config.config_groups.")
    schemes = []
    exact: set[Code] = set()
    for name in groups.values:
        prefix = f"quantization_config.config_groups.{name}."
        group = Fields(groups.mapping(name), prefix=prefix)
        if weights := group.mapping("weights"):
            schemes.append(_config_group(Fields(weights, prefix=f"{prefix}weights.")))
            if not _suits(group.mapping("input_activations"), schemes[-1].code):
                exact.add(schemes[-1].code)
    if not schemes:
        fields.refuse("config_groups", "one of them must say how the weights are quantized")
    blocks = tuple(each.blocks[0] for each in schemes)
    rounded = frozenset(each.code for each in schemes) - exact
    return dataclasses.replace(schemes[0], blocks=blocks, rounds_input=rounded)


def _suits(activations: Mapping[str, Any], code: Code) -> bool:
    """Returns whether these are the symmetric 8-bit activations that go with such weights."""
    same_kind = activations.get("type", "int") == ("float" if code == "fp8" else "int")
    return activations.get("num_bits") == 8 and same_kind and activations.get("symmetric", True)


def _config_group(fields: Fields) -> Scheme:
    floats = fields.choice("type", {"int": False, "float": True}, "int")
    if floats:
        fields.only("num_bits", 8)
        fields.only("symmetric", True)
    blocks: dict[str, Callable[[], Block]] = {
        "tensor": lambda: PER_TENSOR,
        "channel": lambda: PER_CHANNEL,
        "group": lambda: _group(fields),
        "block": lambda: _block(fields, "block_structure"),
    }
    return Scheme(
        "compressed-tensors",
        "fp8" if floats else _integers(fields, "num_bits"),
        (fields.choice("strategy", blocks)(),),
        symmetric=fields.flag("symmetric", True),
        act_order=fields.get("actorder") in ("group", "dynamic", True),
    )


def _mxfp4(fields: Fields) -> Scheme:
    return Scheme("mxfp4", "fp4", ((1, 32),), skipped=(r"(?!.*\.experts\.)",))


_READERS: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}
