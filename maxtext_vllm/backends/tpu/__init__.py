"""Kernels for TPUs."""

from maxtext_vllm.utils.integers import cdiv, next_power_of_2


def page_size(max_length: int, max_sequences: int) -> int:
    """Returns a page size at which all block tables fit the kernel's 512 KiB of scalar memory."""
    least = cdiv(max_length * max_sequences * 4, 512 << 10)
    return max(64, next_power_of_2(least))
