"""Differentiable attention over whole sequences on a GPU, through tokamax's flash kernels."""

import functools
from typing import Literal

import jax
import jax.extend
import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.backends.flash import FlashKernel, Visibility, attend_with, needs_first_keys
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import DenseBatch

_LARGEST_MOSAIC_HEAD = 256
_LARGEST_TRITON_HEAD = 128  # A larger one does not fit the shared memory of every Ampere card.


def flash_attention(
    config: AttentionConfig,
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    batch: DenseBatch,
    pallas: bool = True,
) -> Float[Array, "batch length heads value_dim"]:
    """Computes `dense_attention` in memory that is linear in the length.

    tokamax's Triton kernels need Pallas's back end for Triton, so `pallas` says if JAX has it.
    """
    return attend_with(_choose_kernel(config, q, v, batch, pallas), config, q, k, v, sinks, batch)


def _choose_kernel(
    config: AttentionConfig, q: Array, v: Array, batch: DenseBatch, pallas: bool
) -> FlashKernel | None:
    device = jax.extend.backend.get_default_device()  # The one that tokamax asks.
    if "NVIDIA" not in device.device_kind or q.dtype not in (jnp.bfloat16, jnp.float16):
        return None
    generation = int(float(device.compute_capability))
    head_dim = max(q.shape[3], v.shape[3])
    # With a mask, Mosaic's backward pass has given wrong gradients for the keys on an H100.
    if generation == 9 and batch.mask is None and head_dim <= _LARGEST_MOSAIC_HEAD:
        return tokamax_kernel("mosaic")
    # Triton's backward pass has no soft cap, and turns first keys into a square mask.
    if config.soft_cap or needs_first_keys(config, batch):
        return None
    if pallas and generation >= 8 and head_dim <= _LARGEST_TRITON_HEAD:
        return tokamax_kernel("triton")
    return None


@functools.cache
def tokamax_kernel(implementation: Literal["mosaic", "triton"]) -> FlashKernel:
    return FlashKernel(
        functools.partial(_attend, implementation), length_multiple=128, head_dim_multiple=64
    )


def _attend(
    implementation: Literal["mosaic", "triton"],
    config: AttentionConfig,
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    visibility: Visibility,
) -> Array:
    """Runs tokamax's flash kernels, and adds attention sinks to them.

    A sink only adds to the softmax's denominator, from which the backward kernel starts.
    """
    from maxtext_vllm.compat.tokamax import flash as tokamax_flash

    options = functools.partial(tokamax_flash.options, config.query_scale, config.soft_cap or None)

    def forward(
        q: Array, k: Array, v: Array, sinks: Array | None, visibility: Visibility
    ) -> tuple[Array, tuple]:
        out, (peak, total) = tokamax_flash.forward(implementation, q, k, v, **options(*visibility))
        if sinks is not None:
            of_keys = peak + jnp.log(total)
            share = jax.nn.sigmoid(of_keys - sinks[:, None])
            out = (out * share.mT[..., None]).astype(out.dtype)
            peak = jnp.logaddexp(of_keys, sinks[:, None])
            total = jnp.ones_like(total)
        return out, (q, k, v, sinks, visibility, out, peak, total)

    def backward(residuals: tuple, cotangent: Array) -> tuple:
        q, k, v, sinks, visibility, out, peak, total = residuals
        gradients = tokamax_flash.backward(
            implementation, (peak, total), out, cotangent, q, k, v, **options(*visibility)
        )
        if sinks is None:
            return *gradients, None, None
        overlap = (out.astype(jnp.float32) * cotangent).sum(axis=3).mT
        return *gradients, -(jnp.exp(sinks[:, None] - peak) * overlap).sum(axis=(0, 2)), None

    attend = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    attend.defvjp(forward, backward)
    return attend(q, k, v, None if sinks is None else sinks.astype(jnp.float32), visibility)
