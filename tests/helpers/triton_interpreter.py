"""Runs Triton kernels on a CPU, in Triton's own interpreter.

That lacks bfloat16 and inline PTX, which are added here. It is also made stricter than a GPU: an
access outside the arguments fails, only results may be written, they start as garbage, and the
programs run in a shuffled order.
"""

import contextlib
import dataclasses
import functools
import re
import threading
import types
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from jax.experimental.buffer_callback import buffer_callback
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.compat.jax import triton_call

# The interpreter replaces parts of `triton.language` while it runs.
_LOCK = threading.Lock()
_BITS = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}
_HALVES = {"bf16x2": ml_dtypes.bfloat16, "f16x2": np.float16}
# XLA's threads would take a subnormal for 0 as they converted it.
with np.errstate(invalid="ignore"):
    _EXACT = {h: np.arange(2**16, dtype=np.uint16).view(h).astype(float) for h in _HALVES.values()}


def _numbers(handle):
    kind = _BITS.get(handle.dtype.scalar)
    return handle.data.view(kind).astype(np.float32) if kind else handle.data


def _handle(numbers, dtype):
    stored = interpreter._get_np_dtype(dtype)
    if dtype == tl.float8e4nv:
        numbers = np.clip(numbers, -448, 448)
    return TensorHandle(numbers.astype(_BITS.get(dtype, stored)).view(stored), dtype)


def run_ptx(text, first):
    """The few instructions that the kernels use, on 32-bit registers. `first` is operand $1."""
    registers = {"$1": first}
    for name, operands in re.findall(r"(?<![\w.])([a-z][\w.]+) ([^;]*);", text.split(";", 1)[1]):
        target, *sources = operands.split(", ")
        a, b, c, table = (
            registers[each] if each in registers else np.full_like(first, int(each, 0))
            for each in [*sources, "0", "0", "0"][:4]
        )
        if name == "lop3.b32":
            result = np.zeros_like(first)
            for row in range(8):
                x, y, z = (v if row >> bit & 1 else ~v for v, bit in ((a, 2), (b, 1), (c, 0)))
                result |= (x & y & z) * (table >> row & 1)
        elif name.startswith("fma.rn."):
            half = _HALVES[name.removeprefix("fma.rn.")]
            x, y, z = (_EXACT[half][each.view(np.uint16)] for each in (a, b, c))
            result = (x * y + z).astype(half).view(np.uint32)
        else:
            plain = {"mov.b32": a, "and.b32": a & b, "shl.b32": a << b, "shr.b32": a >> b}
            result = (plain | {"mad.lo.u32": a * b + c})[name]
        registers[target] = result
    return registers["$0"]


class _Builder(interpreter.InterpreterBuilder):
    def __init__(self, readable, writable):
        super().__init__()
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)
        self.readable, self.writable = (
            np.array(sorted((a.ctypes.data, a.ctypes.data + a.nbytes) for a in arrays), np.uint64)
            for arrays in (readable, writable)
        )

    def _require_within(self, spans, pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if used.size:
            start, end = spans[np.searchsorted(spans[:, 0], used.min(), side="right") - 1]
            assert start <= used.min() and used.max() < end, "an access outside its array"

    def create_masked_load(self, pointers, mask, *arguments):
        self._require_within(self.readable, pointers, mask)
        return super().create_masked_load(pointers, mask, *arguments)

    def create_masked_store(self, pointers, value, mask, *arguments):
        self._require_within(self.writable, pointers, mask)
        return super().create_masked_store(pointers, value, mask, *arguments)

    def cast_impl(self, source, dtype):
        return _handle(_numbers(source), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding):
        return self.cast_impl(source, dtype)

    def binary_op(self, a, b, op):
        if a.dtype.scalar != tl.bfloat16:
            return super().binary_op(a, b, op)
        result = op(_numbers(a), _numbers(b))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _handle(result, a.dtype)

    def create_dot(self, a, b, total, *_):
        product = np.matmul(_numbers(a), _numbers(b), dtype=total.data.dtype)
        return TensorHandle(product + total.data, total.dtype.scalar)

    def create_inline_asm(self, text, constraints, values, results, is_pure, pack):
        (words,) = values
        assert constraints == "=r,r" and pack * words.data.itemsize == 4
        result = run_ptx(text, np.ascontiguousarray(words.data).view(np.uint32))
        dtype = results[0].scalar
        handle = TensorHandle(result.view(interpreter._get_np_dtype(dtype)), dtype)
        return mock.Mock(get_result=lambda index: handle)


@functools.cache
def _as_python(function):
    return InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _interpreting(builder):
    def call(function, *arguments, **keywords):
        plain = [each.value if isinstance(each, tl.constexpr) else each for each in arguments]
        return _as_python(function.fn)(*plain, **keywords)

    with (
        _LOCK,
        np.errstate(all="ignore"),
        mock.patch.object(interpreter, "interpreter_builder", builder),
        mock.patch.object(interpreter.interpreter_semantic, "builder", builder),
        mock.patch.object(triton.JITFunction, "__call__", call),
    ):
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={1: tl, 2: tl.core}))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        # Its loops count in Python's integers, where a compiled kernel's have a tensor's methods.
        scope.set_attr(tl, "range", _range)
        try:
            yield
        finally:
            scope.restore()


def _range(*bounds, **options):
    return map(interpreter._implicit_cvt, range(*bounds))


def _argument(value):
    if isinstance(value, int):
        return interpreter._implicit_cvt(value)
    kind = tl.str_to_ty(triton_call.signature(value), None)
    return tl.tensor(TensorHandle(np.array([value.ctypes.data], np.uint64), kind), kind)


@dataclasses.dataclass(frozen=True)
class InterpretedGpu(Gpu):
    multiprocessors: int = 4
    interpret: bool = True

    def run(self, kernel, constants, launch, inputs, updated=(), results=()):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (results, updated))
        leaves, tree = jax.tree.flatten(inputs)

        def on_host(_, outputs, arrays, before):
            given = map(np.asarray, arrays)
            flat = [leaf if isinstance(leaf, int) else next(given) for leaf in leaves]
            fresh, updated = jax.tree.map(np.asarray, outputs)
            jax.tree.map(lambda new, old: np.copyto(new, np.asarray(old)), updated, before)
            jax.tree.map(lambda x: x.view(f"i{x.itemsize}").fill(-1), fresh)
            written = jax.tree.leaves((updated, fresh))
            builder = _Builder([x for x in flat if not isinstance(x, int)] + written, written)
            builder.set_grid_dim(launch.programs, 1, 1)
            arguments = jax.tree.map(_argument, (*tree.unflatten(flat), *updated, *fresh))
            with _interpreting(builder):
                for program in np.random.default_rng(0).permutation(launch.programs):
                    builder.set_grid_idx(int(program), 0, 0)
                    kernel(*arguments, constants)

        arrays = [leaf for leaf in leaves if not isinstance(leaf, int)]
        fresh, written = buffer_callback(on_host, shapes)(arrays, updated)
        return *fresh, *written

    def compile(self, *arguments):
        raise AssertionError("Nothing is compiled for the interpreter.")
