"""Calls a Triton kernel from JAX, through jaxlib's own launcher, as jax-triton does.

jax-triton 0.4 asks for Triton 3.7 and our torch for 3.6, so pip cannot install both. The calls of
earlier releases stay outside CUDA graphs. This can go when torch's Triton suits jax-triton.
"""

import dataclasses
import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jaxlib import gpu_triton
from triton.backends.compiler import GPUTarget

from maxtext_vllm.utils import host

_ALIGNMENT = 16  # Of every buffer that XLA gives a call, in bytes.
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32"}
_TYPES |= {"int8": "i8", "uint8": "u8", "uint16": "u16"}


def signature(arguments: Any) -> Any:
    """Returns Triton's types for a tree of tuples, whose leaves are arrays, integers or None."""
    if isinstance(arguments, tuple):
        types = map(signature, arguments)
        return type(arguments)(*types) if hasattr(arguments, "_fields") else tuple(types)
    if arguments is None:
        return "constexpr"
    return "i32" if isinstance(arguments, int) else f"*{_TYPES[jnp.dtype(arguments.dtype).name]}"


def _leaves(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(types, str):
        yield path, types
    else:
        for index, each in enumerate(types):
            yield from _leaves(each, (*path, index))


@functools.cache
def compiled(
    kernel: Any,
    types: tuple[Any, ...],
    constants: Any,
    capability: int,
    warps: int,
    stages: int,
    registers: int | None,
) -> Any:
    """Compiles a kernel whose last parameter takes the dataclass `constants`. It needs no GPU."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(host.cache_dir() / "triton"))
    leaves = dict(_leaves(types))
    absent = {path: None for path, kind in leaves.items() if kind == "constexpr"}
    # Triton takes no bare integer in a shape.
    fields = {name: triton.language.constexpr(value) for name, value in vars(constants).items()}
    aligned = [["tt.divisibility", _ALIGNMENT]]
    source = triton.compiler.ASTSource(
        kernel,
        dict(zip(kernel.arg_names, (*types, "constexpr"), strict=True)),
        absent | {(len(types),): dataclasses.replace(constants, **fields)},
        {path: aligned for path, kind in leaves.items() if kind.startswith("*")},
    )
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    # XLA's assembler reads this PTX, and may be older than the one that Triton writes for.
    options["ptx_version"] = 87 if capability < 100 else 88
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def call(
    kernel: Any,
    programs: int,
    inputs: Sequence[Any],
    updated: Sequence[Any],
    results: Sequence[Any],
) -> list[jax.Array]:
    """Launches a `compiled` kernel on flat arguments. Returns `results`, and then `updated`."""
    about = kernel.metadata
    loaded = gpu_triton.TritonKernel(
        about.name, about.num_warps, 1, about.shared, kernel.asm["ptx"], "", about.target.arch
    )
    parameters = [
        gpu_triton.create_scalar_parameter(each, "i32")
        if isinstance(each, int)
        else gpu_triton.create_array_parameter(0, _ALIGNMENT)
        for each in (*inputs, *updated, *results)
    ]
    launch = gpu_triton.TritonKernelCall(loaded, programs, 1, 1, parameters)
    # The launcher hands out the operands and then the results, in order. So the results that only
    # stand for `updated` come last, where no parameter takes them.
    arrays = [each for each in inputs if not isinstance(each, int)]
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (*results, *updated)]
    aliases = {len(arrays) + index: len(results) + index for index in range(len(updated))}
    function = jax.ffi.ffi_call("triton_kernel_call_ffi", shapes, input_output_aliases=aliases)
    with jax.named_scope(about.name):
        opaque = zlib.compress(launch.to_proto(about.name, b""))
        return list(function(*arrays, *updated, opaque=opaque))
