"""Quantized tensors in safetensors files: FP8, compressed-tensors, ModelOpt, GPTQ, AWQ and MXFP4.

The several tensors that a library stores for a matrix appear as the one that they stand for.
Activations get their scales as they are rounded, so those in a checkpoint are left out.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import ml_dtypes
import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families.common.quantization import PER_CHANNEL, PER_TENSOR, Block, Scheme
from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant.coded import CodedMatrix, Layout, bits_of, code_dtype
from maxtext_vllm.utils.integers import cdiv
from maxtext_vllm.weights.huggingface.tensor_files import Stored

type Tensors = dict[str, Stored]

_FOR_ACTIVATIONS = re.compile(
    r".*[._](input|output|activation|k|v|kv|q|prob)_(scale|global_scale|scale_ub|zero_point)"
    r"|.*\.[kv]_proj\.[kv]_bias"  # ModelOpt's offsets for a quantized KV cache.
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in a word each of eight columns is.
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_EXPONENTS = "uint8", "F8_E8M0"
_SCALE_DTYPES = {
    "float16": np.dtype(np.float16),
    **dict.fromkeys(("bfloat16", *_EXPONENTS), _BFLOAT16),
}
_UNPACKED: dict[str, Code] = {"I8": "int8", "F8_E4M3": "fp8", "uint8": "fp4"}


@dataclasses.dataclass(frozen=True)
class QuantizedTensor(Stored):
    """A quantized tensor, which `read` decodes.

    `coded` gives its codes as `[*experts, inputs, outputs]`, whichever way round the tensor is.
    """

    layout: Layout
    coded: Callable[[], CodedMatrix]
    inputs_first: bool = False


def with_quantized(tensors: Tensors, scheme: Scheme | None) -> Tensors:
    tensors = {_with_usual_scale(name, tensors): each for name, each in tensors.items()}
    left = dict(tensors)
    found = {}
    for name, stored in tensors.items():
        module = name.rpartition(".")[0]
        if name.endswith("_blocks") and f"{name[:-7]}_scales" in left:
            found[name[:-7]] = _mxfp4(name[:-7], left)
        elif name.endswith(".qweight"):
            found[f"{module}.weight"] = _gptq_or_awq(module, left, _needed(scheme, name))
        elif name.endswith((".weight_packed", "_proj_packed")):
            found[name[:-7]] = _packed(name[:-7], left, _needed(scheme, name))
        elif stored.dtype in _UNPACKED and _scale_name(name) & left.keys():
            found[name] = _unpacked(name, left, _needed(scheme, name))
        elif stored.dtype in _UNPACKED and f"{name}_weight_scale" in left:
            found[name] = _modelopt_experts(name, left, _needed(scheme, name))
    if scheme:
        left = {name: each for name, each in left.items() if not _FOR_ACTIVATIONS.fullmatch(name)}
    if twice := left.keys() & found.keys():
        raise WeightsError(f"The files hold {min(twice)} both quantized and not. Save it again.")
    return left | found


def _with_usual_scale(name: str, tensors: Tensors) -> str:
    """Returns the usual name of a weight's scales, which DeepSeek V4's files call just `scale`."""
    module, _, leaf = name.rpartition(".")
    return (
        f"{module}.weight_scale_inv" if leaf == "scale" and f"{module}.weight" in tensors else name
    )


def _needed(scheme: Scheme | None, name: str) -> Scheme:
    if scheme is None:
        raise WeightsError(
            f"{name} is quantized, and config.json has no quantization_config to say how. Use the "
            "config.json that was saved with these weights."
        )
    return scheme


def _scale_name(name: str) -> set[str]:
    return {f"{name}_scale", f"{name}_scale_inv"}  # Both are multiplied by.


def _take(tensors: Tensors, name: str) -> Stored:
    if name not in tensors:
        raise WeightsError(f"The quantized checkpoint lacks {name}. Download it again.")
    return tensors.pop(name)


def _require(holds: bool, name: str, scheme: Scheme) -> None:
    if not holds:
        raise WeightsError(
            f"The tensors of {name} are not what config.json's {scheme.method} quantization_config "
            "describes. Use the config.json that was saved with these weights."
        )


def _block(name: str, shape: tuple[int, ...], scales: tuple[int, ...], scheme: Scheme) -> Block:
    """Returns how many outputs and inputs share a scale, in `[*experts, outputs, inputs]`."""
    *experts, outputs, inputs = shape
    counts = (*scales[len(experts) :], 1, 1)[:2]
    fitting = set()
    for rows, columns in *(part.block for part in scheme.parts), PER_CHANNEL, PER_TENSOR:
        block = min(rows or outputs, outputs), min(columns or inputs, inputs)
        if (cdiv(outputs, block[0]), cdiv(inputs, block[1])) == counts:
            fitting.add(block)
    same_experts = scales[: len(experts)] == tuple(experts) and len(scales) <= len(shape)
    _require(len(fitting) == 1 and same_experts, name, scheme)
    return fitting.pop()


def _unpack(words: np.ndarray, bits: int, axis: int) -> np.ndarray:
    """Unpacks words into unsigned integers of a byte each. A word's lowest bits come first."""
    values = np.ascontiguousarray(np.moveaxis(words, axis, -1)).view(np.uint8)
    if bits == 4:
        values = np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], -1)
    return np.moveaxis(values, -1, axis)


def _centred_codes(unsigned: np.ndarray, code: Code) -> np.ndarray:
    return (unsigned ^ np.uint8(2 ** (bits_of(code) - 1))).view(code_dtype(code))


def _centred_zeros(unsigned: np.ndarray, code: Code) -> np.ndarray:
    return (unsigned - np.uint8(2 ** (bits_of(code) - 1))).view(np.int8)


def _layout(
    scheme: Scheme, code: Code, group: int, scales: Stored, zeros: bool, act_order: bool
) -> Layout:
    dtype = _SCALE_DTYPES.get(scales.dtype, np.dtype(np.float32))
    return Layout(code, group, dtype, zeros, act_order, group * (code in scheme.rounds_input))


def _read_scales(name: str, scales: Stored, layout: Layout, scheme: Scheme) -> np.ndarray:
    """Returns the scales in the layout's dtype. Those stored as bytes are exponents of 2."""
    _require("float" in scales.dtype or scales.dtype in _EXPONENTS, name, scheme)
    values = scales.read()
    if scales.dtype == "uint8":
        values = values.view(ml_dtypes.float8_e8m0fnu)
    return values.astype(layout.scale_dtype)


def _row_groups(
    name: str, indices: Stored | None, layout: Layout, depth: int, scheme: Scheme
) -> np.ndarray | None:
    in_order = np.arange(depth, dtype=np.int32) // layout.group
    given = in_order if indices is None else indices.read().astype(np.int32)
    if (given == -1).all():  # As compressed-tensors leaves them when it has not reordered.
        given = in_order
    _require(np.array_equal(np.sort(given) if layout.act_order else given, in_order), name, scheme)
    return given[:, None] if layout.act_order else None


def _outputs_first(
    shape: tuple[int, ...], layout: Layout, coded: Callable[[], CodedMatrix]
) -> QuantizedTensor:
    def read() -> np.ndarray:
        return coded().decode().swapaxes(-1, -2)

    return QuantizedTensor(shape, layout.code, read, layout, coded)


def _unpacked(name: str, tensors: Tensors, scheme: Scheme) -> QuantizedTensor:
    weight = tensors.pop(name)
    code = _UNPACKED[weight.dtype]
    _require(len(weight.shape) >= 2, name, scheme)
    if code == "fp4" or (code, scheme.for_module(name).code) == ("int8", "fp4"):
        return _fp4(name, weight, tensors, scheme)

    def codes() -> np.ndarray:
        values = weight.read().view(code_dtype(code))
        if code == "fp8" and (values & 0x7F).max() == 0x7F:
            raise WeightsError(f"{name} holds a NaN. Download or quantize the model again.")
        return values

    return _with_scales(name, tensors, scheme, weight.shape, code, codes)


def _fp4(name: str, pairs: Stored, tensors: Tensors, scheme: Scheme) -> QuantizedTensor:
    _require(any(part.code == "fp4" for part in scheme.parts), name, scheme)
    shape = *pairs.shape[:-1], 2 * pairs.shape[-1]
    return _with_scales(name, tensors, scheme, shape, "fp4", lambda: _unpack(pairs.read(), 4, -1))


def _packed(name: str, tensors: Tensors, scheme: Scheme) -> QuantizedTensor:
    words = tensors.pop(f"{name}_packed")
    _require(words.dtype in ("I32", "uint8") and len(words.shape) >= 2, name, scheme)
    if words.dtype == "uint8":
        return _fp4(name, words, tensors, scheme)
    inputs = _packed_inputs(name, words, tensors, scheme)
    code: Code = "int4" if words.shape[-1] == cdiv(inputs, 8) else "int8"
    _require(words.shape[-1] == cdiv(inputs * bits_of(code), 32), name, scheme)

    def codes() -> np.ndarray:
        return _centred_codes(_unpack(words.read(), bits_of(code), -1)[..., :inputs], code)

    return _with_scales(name, tensors, scheme, (*words.shape[:-1], inputs), code, codes)


def _packed_inputs(name: str, words: Stored, tensors: Tensors, scheme: Scheme) -> int:
    """Returns how many codes a row of words holds. Stacked experts often do not record it."""
    if len(words.shape) == 2 or f"{name}_shape" in tensors:
        return int(_take(tensors, f"{name}_shape").read().ravel()[-1])
    scales = tensors.get(f"{name}_scale")
    integers = [part for part in scheme.parts if part.code in ("int4", "int8")]
    _require(bool(integers), name, scheme)
    counts = [(part, words.shape[-1] * 32 // bits_of(part.code)) for part in integers]
    fitting = (n for part, n in counts if scales and scales.shape[-1:] == (_groups(part, n),))
    return next(fitting, counts[0][1])  # A wrong count would not fit the model.


def _groups(scheme: Scheme, inputs: int) -> int:
    return cdiv(inputs, scheme.block[1] or inputs)


def _modelopt_experts(name: str, tensors: Tensors, scheme: Scheme) -> QuantizedTensor:
    """Returns experts that ModelOpt left stacked, as Llama 4's are, with their inputs first."""
    weight = tensors.pop(name)
    scales = tensors.pop(f"{name}_weight_scale")
    _require(len(weight.shape) == 3, name, scheme)
    own = {name: weight, f"{name}_scale": scales}
    if overall := tensors.pop(f"{name}_weight_scale_2", None):
        own[f"{name}_scale_2"] = overall
    if len(scales.shape) == 3 and scales.shape[1] == weight.shape[1]:  # One for each output.
        return _unpacked(name, own, scheme)
    turned = {key: _turned(each) if len(each.shape) == 3 else each for key, each in own.items()}
    tensor = _unpacked(name, turned, scheme)
    shape = _turned(tensor).shape
    return dataclasses.replace(tensor, shape=shape, read=_turned(tensor).read, inputs_first=True)


def _turned(stored: Stored) -> Stored:
    experts, rows, columns = stored.shape
    return Stored((experts, columns, rows), stored.dtype, lambda: stored.read().swapaxes(1, 2))


def _take_scales(name: str, tensors: Tensors, scheme: Scheme, experts: list[int]) -> Stored:
    """Returns a weight's scales, `[*experts, outputs, groups]` or the start of that."""
    scales = _take(tensors, min(_scale_name(name) & tensors.keys(), default=f"{name}_scale"))
    if scales.dtype == "F8_E4M3":
        return _nvfp4_scales(name, scales, tensors, scheme)
    if len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks.
        shape = scales.shape[::2]
        return Stored(shape, scales.dtype, lambda: scales.read().reshape(shape))
    if experts and scales.shape in ((), (1,)):
        return Stored(tuple(experts), scales.dtype, lambda: np.broadcast_to(scales.read(), experts))
    return scales


def _nvfp4_scales(name: str, scales: Stored, tensors: Tensors, scheme: Scheme) -> Stored:
    """Joins FP8 scales with the one for their matrix, in float32, which alone holds the result.

    ModelOpt's multiplies them, and compressed-tensors' divides. Stacked experts may have one each,
    or one for each of the gate and the up projection.
    """
    divides = scheme.method == "compressed-tensors"
    overall = _take(tensors, f"{name}_global_scale" if divides else f"{name}_scale_2")
    count = math.prod(overall.shape)
    experts = math.prod(scales.shape[:-2])
    _require(count in (1, experts, 2 * experts * (len(scales.shape) == 3)), name, scheme)

    def read() -> np.ndarray:
        by_matrix = scales.read().astype(np.float32).reshape(count, -1)
        factors = overall.read().astype(np.float32).reshape(count, 1)
        with np.errstate(all="ignore"):
            joined = by_matrix / factors if divides else by_matrix * factors
        if not np.isfinite(joined).all():
            raise WeightsError(f"{name} has a scale that is not finite. Quantize the model again.")
        return joined.reshape(scales.shape)

    return Stored(scales.shape, "float32", read)


def _with_scales(
    name: str,
    tensors: Tensors,
    scheme: Scheme,
    shape: tuple[int, ...],
    code: Code,
    codes: Callable[[], np.ndarray],
) -> QuantizedTensor:
    """Joins codes with their scales and zero points, all of which have their outputs first."""
    *experts, outputs, inputs = shape
    scales = _take_scales(name, tensors, scheme, experts)
    zeros = tensors.pop(f"{name}_zero_point", None)
    indices = tensors.pop(f"{name}_g_idx", None)
    rows, group = _block(name, shape, scales.shape, scheme)
    has_zeros = bool(zeros) and code in ("int4", "int8")
    _require(has_zeros or scheme.symmetric or bool(scheme.others), name, scheme)
    _require(bool(indices) or not scheme.act_order or bool(scheme.others), name, scheme)
    _require(not (indices and experts), name, scheme)
    layout = _layout(scheme, code, group, scales, has_zeros, act_order=bool(indices))
    counts = *experts, cdiv(outputs, rows), cdiv(inputs, group)

    def by_column(array: np.ndarray) -> np.ndarray:
        _require(array.size == np.prod(counts), name, scheme)
        return array.reshape(counts)[..., np.arange(outputs) // rows, :].swapaxes(-1, -2)

    def zero_points(stored: Stored) -> np.ndarray:
        if stored.dtype != "I32":
            return stored.read().astype(np.int8)
        return _centred_zeros(_unpack(stored.read(), bits_of(code), -2)[..., : counts[-2], :], code)

    def coded() -> CodedMatrix:
        return CodedMatrix(
            code,
            group,
            codes=codes().swapaxes(-1, -2),
            scales=by_column(_read_scales(name, scales, layout, scheme)),
            zeros=by_column(zero_points(zeros)) if zeros and has_zeros else None,
            row_groups=_row_groups(name, indices, layout, inputs, scheme),
        )

    return _outputs_first(shape, layout, coded)


def _gptq_or_awq(module: str, tensors: Tensors, scheme: Scheme) -> QuantizedTensor:
    """Returns a module's GPTQ or AWQ weight.

    Both store their inputs first. GPTQ packs a column's codes together, and AWQ a row's.
    """
    words, zeros, scales = (
        _take(tensors, f"{module}.{n}") for n in ("qweight", "qzeros", "scales")
    )
    indices = tensors.pop(f"{module}.g_idx", None)
    require = functools.partial(_require, name=module, scheme=scheme)
    is_awq = scheme.method == "awq"
    require(is_awq or scheme.method == "gptq")
    require(words.dtype == zeros.dtype == "I32" and len(words.shape) == len(scales.shape) == 2)
    if scheme.others:
        scheme = _rule_for(module, words, zeros, scales, scheme)
    code = scheme.code
    bits = bits_of(code)
    groups, outputs = scales.shape
    inputs = _inputs(words, scheme)
    require(zeros.shape == (groups, cdiv(outputs * bits, 32)))
    require(words.shape[1] == (zeros.shape[1] if is_awq else outputs))
    require(bool(indices) or not scheme.act_order)
    _, group = _block(module, (outputs, inputs), (outputs, groups), scheme)
    layout = _layout(scheme, code, group, scales, not scheme.symmetric, scheme.act_order)

    def along_rows(packed: np.ndarray) -> np.ndarray:
        values = _unpack(packed, bits, 1)
        if is_awq:
            values = values.reshape(len(values), -1, 8)[..., _AWQ_ORDER].reshape(values.shape)
        return values[:, :outputs]

    def coded() -> CodedMatrix:
        ones = np.uint32(0xFFFFFFFF // (2**bits - 1) if scheme.zeros_less_one else 0)
        points = _centred_zeros(along_rows(zeros.read().view(np.uint32) + ones), code)
        # Symmetric codes are centred, whichever of the two formats their zero points were saved in.
        require(layout.has_zeros or np.unique(points).tolist() in ([-1], [0], [1]))
        unsigned = along_rows(words.read()) if is_awq else _unpack(words.read(), bits, 0)
        return CodedMatrix(
            code,
            group,
            codes=_centred_codes(unsigned, code),
            scales=_read_scales(module, scales, layout, scheme),
            zeros=points if layout.has_zeros else None,
            row_groups=_row_groups(module, indices, layout, inputs, scheme),
        )

    return _outputs_first((outputs, inputs), layout, coded)


def _inputs(words: Stored, scheme: Scheme) -> int:
    return words.shape[0] * (1 if scheme.method == "awq" else 32 // bits_of(scheme.code))


def _rule_for(module: str, words: Stored, zeros: Stored, scales: Stored, scheme: Scheme) -> Scheme:
    """Returns the part of a scheme that a module's tensors fit, trying its own rule first.

    A rule may go by vLLM's name for the module, such as `qkv_proj`, which no file has.
    """
    outputs = scales.shape[1]

    def fits(part: Scheme) -> bool:
        own_groups = _groups(part, _inputs(words, part))
        return zeros.shape == (own_groups, cdiv(outputs * bits_of(part.code), 32))

    ruled = scheme.for_module(module)
    return next(filter(fits, (ruled, *scheme.parts)), ruled)


def _mxfp4(name: str, tensors: Tensors) -> QuantizedTensor:
    """Returns an MXFP4 tensor, inputs first. Blocks are `[experts, outputs, groups, 16]` bytes."""
    blocks = tensors.pop(f"{name}_blocks")
    scales = tensors.pop(f"{name}_scales")
    if (blocks.dtype, scales.dtype, blocks.shape) != ("uint8", "uint8", (*scales.shape[:3], 16)):
        raise WeightsError(
            f"{name}_blocks {blocks.shape} and _scales {scales.shape} are not MXFP4."
        )
    experts, outputs, groups = scales.shape

    def coded() -> CodedMatrix:
        codes = _unpack(blocks.read().reshape(experts, outputs, -1), 4, -1)
        powers = scales.read().view(ml_dtypes.float8_e8m0fnu).astype(_BFLOAT16)
        return CodedMatrix("fp4", 32, codes.swapaxes(1, 2), powers.swapaxes(1, 2))

    def read() -> np.ndarray:
        return coded().decode(_BFLOAT16)

    shape = experts, groups * 32, outputs
    return QuantizedTensor(
        shape, "fp4", read, Layout("fp4", 32, _BFLOAT16), coded, inputs_first=True
    )
