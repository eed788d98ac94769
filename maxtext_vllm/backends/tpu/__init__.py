"""Kernels for TPUs."""


def page_size(max_length: int, max_sequences: int) -> int:
    """The kernel keeps every sequence's page numbers in 512 KiB of scalar memory."""
    least = -(-max_length * max_sequences * 4 // (512 << 10))
    return max(64, 1 << (least - 1).bit_length())
