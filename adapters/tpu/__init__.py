"""TPUs, through tpu-inference. Only this file may be imported where there is none."""

from typing import TYPE_CHECKING

from maxtext_vllm.backends.tpu import page_size as page_size

if TYPE_CHECKING:
    from maxtext_vllm.runtime.step import KernelOffer


def kernel_offer(platform: str) -> "KernelOffer | None":
    if platform != "tpu":
        return None
    from maxtext_vllm.backends.tpu.attention import offer

    return offer
