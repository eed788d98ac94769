"""Carries an entry of CUDA_VISIBLE_DEVICES through vLLM, which wants an integer for each GPU.

A card's index would not do, since its MIG instances share it. So a name travels as the integer of
its bytes. This can go when vLLM assigns GPUs to replicas by name.
"""

_SMALLEST_NAME = int.from_bytes(b"GPU-")


def to_id(name: str) -> int:
    name = name.strip()
    return int.from_bytes(name.encode()) if name.startswith(("GPU-", "MIG-")) else int(name)


def to_name(gpu_id: int) -> str:
    if gpu_id < _SMALLEST_NAME:
        return str(gpu_id)
    return gpu_id.to_bytes(gpu_id.bit_length() // 8 + 1).decode()
