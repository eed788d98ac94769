"""TPUs, through tpu-inference. Only this file may be imported where there is none."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maxtext_vllm.runtime.step import KernelOffer


def kernel_offer(platform: str) -> "KernelOffer | None":
    if platform != "tpu":
        return None
    from maxtext_vllm.backends.tpu.attention import offer

    return offer


def page_size(max_length: int, max_sequences: int) -> int:
    """The kernel keeps every sequence's page numbers in 512 KiB of scalar memory."""
    least = -(-max_length * max_sequences * 4 // (512 << 10))
    return max(64, 1 << (least - 1).bit_length())
