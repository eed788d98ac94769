"""Makes torch tensors that vLLM can send from the engine's process, even with no elements.

An empty NumPy array has strides of 0, which vLLM's encoder cannot view as bytes. This can go when
it can.
"""

import numpy as np
import torch


def sendable_tensor(array: np.ndarray) -> torch.Tensor:
    """Returns the array as a torch tensor. Use it for every tensor that is handed to vLLM."""
    tensor = torch.from_numpy(array)
    return tensor if array.size else tensor.new_empty(array.shape)
