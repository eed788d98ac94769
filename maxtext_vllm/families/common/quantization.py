"""A config.json's `quantization_config`: which schemes are read, and what files do not show."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import Code

type Block = tuple[int, int]
"""The outputs and the inputs that share a scale. 0 is all of them."""

SCHEME_KEYS = "quantization_config", "compression_config"
"""Where a config gives its scheme. The second is the key of older compressed-tensors."""

MODELOPT_NAMES = "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"
"""What vLLM also calls the method `modelopt`."""

PER_CHANNEL: Block = 1, 0
PER_TENSOR: Block = 0, 0
NVFP4_BLOCK: Block = 1, 16
MX_BLOCK: Block = 1, 32

_INTEGERS: dict[int, Code] = {4: "int4", 8: "int8"}
_FLOATS: dict[int, Code] = {4: "fp4", 8: "fp8"}
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantized.

    It may mix several schemes. Then this is the first, and it lists the `others`.
    """

    method: str
    code: Code
    block: Block
    symmetric: bool = True
    act_order: bool = False
    zeros_less_one: bool = False  # As GPTQ's first format stores them.
    skipped: tuple[str, ...] = ()  # Patterns of the modules that are left as floats.
    rounds_input: frozenset[Code] = frozenset()  # Weights that were made for 8-bit activations.
    modules: str | None = None  # A pattern of the modules that this is for, if the config has one.
    others: tuple["Scheme", ...] = ()

    @property
    def parts(self) -> tuple["Scheme", ...]:
        return dataclasses.replace(self, others=()), *self.others

    def for_module(self, module: str) -> "Scheme":
        """Returns the first part whose pattern matches, or else the first of all."""
        ruled = (each for each in self.others if each.modules and re.match(each.modules, module))
        return next(ruled, self.parts[0])


def given_scheme(values: Mapping[str, Any]) -> Fields | None:
    parts = Fields(values), Fields(Fields(values).mapping("text_config"))
    found = ((key, part.mapping(key)) for part in parts for key in SCHEME_KEYS)
    return next((Fields(given, prefix=f"{key}.") for key, given in found if given), None)


def read_scheme(values: Mapping[str, Any]) -> Scheme | None:
    if (fields := given_scheme(values)) is None:
        return None
    # ModelOpt's hf_quant_config.json nests its fields, and names no method.
    if isinstance(fields.get("quantization"), Mapping):
        fields = fields.within("quantization", quant_method="modelopt")
    default = "modelopt" if fields.get("quant_algo") else ""
    scheme = fields.choice("quant_method", _READERS, default)(fields)
    if scheme.code == "fp8" and values.get("expert_dtype") == "fp4":  # As DeepSeek V4 has it.
        experts = Scheme(scheme.method, "fp4", (1, 32), modules=r".*\.experts\.")
        scheme = dataclasses.replace(scheme, others=(experts,))
    return dataclasses.replace(scheme, skipped=scheme.skipped + _skipped(fields))


def _skipped(fields: Fields) -> tuple[str, ...]:
    patterns = []
    for key in "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules":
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


def _code(fields: Fields, name: str, codes: Mapping[int, Code] = _INTEGERS) -> Code:
    bits = fields.count(name, 4)
    if bits not in codes:
        fields.refuse(name, f"only {' and '.join(map(str, codes))} bits are implemented")
    return codes[bits]


def _mixture(schemes: Sequence[Scheme]) -> Scheme:
    """Joins schemes. A code's input is rounded only if all with that code were made for it."""
    exact = {each.code for each in schemes if not each.rounds_input}
    rounded = frozenset(each.code for each in schemes) - exact
    return dataclasses.replace(schemes[0], others=tuple(schemes[1:]), rounds_input=rounded)


def _only_kv_cache(method: str) -> Scheme:
    """Returns the scheme of a checkpoint whose weights are floats, beside its cache's scales."""
    return Scheme(method, "fp8", PER_TENSOR, skipped=(".*",))


def _group(fields: Fields) -> Block:
    return 1, max(fields.count("group_size", 128, least=-1), 0)


def _fp8(fields: Fields) -> Scheme:
    fields.choice("fmt", dict.fromkeys(("e4m3", "float8_e4m3fn")), "e4m3")
    block = _block(fields, "weight_block_size") if fields.get("weight_block_size") else PER_CHANNEL
    scheme = Scheme(fields.get("quant_method"), "fp8", block)
    if scheme.method == "fbgemm_fp8":  # Its activations need a bound on their scales.
        return scheme
    return dataclasses.replace(scheme, rounds_input=frozenset({"fp8"}))


def _gptq(fields: Fields) -> Scheme:
    """Reads GPTQ. Each of GPTQModel's `dynamic` rules changes some modules, or leaves them out."""
    rules = fields.within("dynamic")
    skipped = []
    others = []
    for rule in rules.values:
        pattern = rule.removeprefix("-:").removeprefix("+:")
        try:
            re.compile(pattern)
        except re.error as error:
            rules.refuse(rule, f"its key must be a regular expression ({error})")
        if rule.startswith("-:"):
            skipped.append(pattern)
        else:
            changed = _uniform_gptq(rules.within(rule, **fields.values))
            others.append(dataclasses.replace(changed, modules=pattern))
    return dataclasses.replace(_uniform_gptq(fields), skipped=tuple(skipped), others=tuple(others))


def _uniform_gptq(fields: Fields) -> Scheme:
    key = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    fields.only("is_marlin_format", False)
    fields.only("pack_dtype", "int32")
    fields.only("adapter", None)
    fields.only("rotation", None)
    block = _group(fields)
    scattered = fields.flag("desc_act") and not fields.flag("static_groups")
    return Scheme(
        "gptq",
        _code(fields, "bits"),
        block,
        symmetric=fields.flag("sym", True),
        act_order=scattered and block != PER_CHANNEL,
        zeros_less_one=fields.choice(key, {"gptq": True, "gptq_v2": False}, "gptq"),
    )


def _awq(fields: Fields) -> Scheme:
    for key in "version", "format":
        if str(fields.get(key, "gemm")).lower() != "gemm":
            fields.refuse(key, "only AWQ's gemm packing is implemented")
    if fields.get("backend") == "llm-awq":
        fields.refuse("backend", "only AutoAWQ's packing is implemented")
    return Scheme("awq", _code(fields, "bits", {4: "int4"}), _group(fields), symmetric=False)


def _auto_round(fields: Fields) -> Scheme:
    """Reads AutoRound, which packs as GPTQ or AWQ does. `extra_config` changes some modules."""
    packings = {"auto_round:auto_gptq": _uniform_gptq, "auto_round:auto_awq": _awq}
    packing = fields.choice("packing_format", packings, "auto_round:auto_gptq")

    def read(own: Fields) -> Scheme:
        own.only("data_type", "int")
        return packing(own)

    scheme = read(fields)
    extra = fields.within("extra_config")
    skipped: list[str] = []
    changed: dict[Scheme, list[str]] = collections.defaultdict(list)
    for name in extra.values:
        own = extra.within(name, **fields.values)
        names = skipped if own.count("bits", 4) >= 16 else changed[read(own)]
        names.append(f"{re.escape(name)}$")
    others = (dataclasses.replace(each, modules="|".join(n)) for each, n in changed.items())
    return dataclasses.replace(scheme, skipped=tuple(skipped), others=tuple(others))


def _compressed_tensors(fields: Fields) -> Scheme:
    if fields.mapping("transform_config"):
        fields.refuse("transform_config", "rotations of weights and inputs are not implemented")
    fields.within("sparsity_config").only("format", "dense")
    groups = fields.within("config_groups")
    schemes = []
    for group in map(groups.within, groups.values):
        if group.mapping("weights"):
            scheme = _config_group(group.within("weights"))
            if _suits(group.mapping("input_activations"), scheme.code):
                scheme = dataclasses.replace(scheme, rounds_input=frozenset({scheme.code}))
            schemes.append(scheme)
    if not schemes and fields.get("kv_cache_scheme"):
        return _only_kv_cache("compressed-tensors")
    fields.choice("format", dict.fromkeys(_FORMATS))
    if not schemes:
        fields.refuse("config_groups", "one of them must say how the weights are quantized")
    return _mixture(schemes)


def _suits(activations: Mapping[str, Any], code: Code) -> bool:
    """Returns whether these are the symmetric 8-bit activations that go with such weights."""
    kinds = {"fp8": "float", "int8": "int", "int4": "int"}
    same_kind = activations.get("type", "int") == kinds.get(code)
    return activations.get("num_bits") == 8 and same_kind and activations.get("symmetric", True)


def _config_group(fields: Fields) -> Scheme:
    floats = fields.choice("type", {"int": False, "float": True}, "int")
    if floats:
        fields.only("symmetric", True)
    blocks: dict[str, Callable[[], Block]] = {
        "tensor": lambda: PER_TENSOR,
        "channel": lambda: PER_CHANNEL,
        "group": lambda: _group(fields),
        "tensor_group": lambda: _group(fields),
        "block": lambda: _block(fields, "block_structure"),
    }
    return Scheme(
        "compressed-tensors",
        _code(fields, "num_bits", _FLOATS if floats else _INTEGERS),
        fields.choice("strategy", blocks)(),
        symmetric=fields.flag("symmetric", True),
        act_order=fields.get("actorder") in ("group", "dynamic", True),
    )


def _mxfp4(fields: Fields) -> Scheme:
    return Scheme("mxfp4", "fp4", MX_BLOCK, skipped=(r"(?!.*\.experts\.)",))


def _modelopt(fields: Fields) -> Scheme:
    for_cache = fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme")
    if for_cache and not fields.get("quant_algo"):
        return _only_kv_cache("modelopt")
    if str(fields.get("quant_algo")).upper() != "MIXED_PRECISION":
        return _modelopt_algorithm(fields)
    layers = fields.within("quantized_layers")
    if not layers.values:
        fields.refuse("quantized_layers", "it must give the quant_algo of each quantized layer")
    counts = collections.Counter(_modelopt_algorithm(layers.within(n)) for n in layers.values)
    return _mixture([scheme for scheme, _ in counts.most_common()])


def _modelopt_algorithm(fields: Fields) -> Scheme:
    name = str(fields.get("quant_algo")).upper()
    if name not in _MODELOPT:
        fields.refuse("quant_algo", f"only these are implemented: {', '.join(_MODELOPT)}")
    code, block = _MODELOPT[name]
    if block in (PER_TENSOR, PER_CHANNEL):
        return Scheme("modelopt", code, block, rounds_input=frozenset({code}))
    size = fields.optional_count("group_size") or block[1]
    return Scheme("modelopt", code, (size if block[0] > 1 else 1, size))


_MODELOPT: dict[str, tuple[Code, Block]] = {
    "FP8": ("fp8", PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", PER_CHANNEL),
    "FP8_PB_WO": ("fp8", (128, 128)),
    "FP8_BLOCK_SCALES": ("fp8", (128, 128)),
    "MXFP8": ("fp8", MX_BLOCK),
    "NVFP4": ("fp4", NVFP4_BLOCK),
    "W4A16_NVFP4": ("fp4", NVFP4_BLOCK),
}
_READERS: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    **dict.fromkeys(MODELOPT_NAMES, _modelopt),
}
