"""The forward and backward halves of tokamax's GPU flash attention. Slow to import.

Its public function has no sinks, no first key for each query and no softmax statistics.
This module can go when it takes sinks and first keys.
"""

from typing import Any, Literal

from jaxtyping import Array
from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_triton

type Implementation = Literal["mosaic", "triton"]

# Under a soft cap it would otherwise not subtract the largest score, and overflow float16.
# The option can go when its default looks at the type of the values.
_OPS = {
    "mosaic": pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(use_stable_softmax=True),
    "triton": pallas_triton.PallasTritonFlashAttention(use_stable_softmax=True),
}


def options(
    scale: float, soft_cap: float | None, mask: Array | None, first_key: Array | None
) -> dict[str, Any]:
    """Returns the options of `forward` and `backward`. All heads share the mask and first keys."""
    causal = base.Mask(
        None if mask is None else mask[:, None],
        k_start=None if first_key is None else first_key[:, None],
        is_causal=True,
    )
    return {"logits_scale": scale, "logits_soft_cap": soft_cap, "mask": causal}


def forward(
    implementation: Implementation, q: Array, k: Array, v: Array, **options: Any
) -> tuple[Array, tuple[Array, Array]]:
    """Returns the result, and each query's largest score and its sum of exp(score - largest)."""
    return _call(_OPS[implementation], q, k, v, return_residuals=True, **options)


def backward(
    implementation: Implementation,
    statistics: tuple[Array, Array],
    out: Array,
    cotangent: Array,
    *qkv: Array,
    **options: Any,
) -> tuple[Array, Array, Array]:
    op = _OPS[implementation]
    with_defaults = op.bind(*qkv, **options).kwargs
    gradients = _call(op.vjp, statistics, out, cotangent, *qkv, **with_defaults)
    return gradients["q"], gradients["k"], gradients["v"]


def _call(op: Any, *arguments: Any, **options: Any) -> Any:
    """Calls an op with its default block sizes, so that it looks none up and logs no miss.

    This can go when a miss is silent.
    """
    config = op.bind(*arguments, **options).heuristics_config
    return op.replace(config=config)(*arguments, **options)
