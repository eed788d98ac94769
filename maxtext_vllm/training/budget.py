"""How many tokens a pack may have, and how many activations it may keep, in the free memory."""

import dataclasses
import functools
import math

from maxtext_vllm.mesh_axes import TENSOR_AXES, expert_axes
from maxtext_vllm.runtime.memory import activation_count
from maxtext_vllm.training.flops import active_weights
from maxtext_vllm.training.packing import rounded_down
from maxtext_vllm.training.parts import ENDS, Parts
from maxtext_vllm.training.programs import bytes_on_device

# Tokens on each device. A CPU gains nothing from more, and an accelerator needs many to be busy.
_PREFERRED = {"cpu": (1024, 1024), "accelerator": (2048, 8192)}
_HEAD_TOKENS = {"cpu": 256, "accelerator": 1024}
_LONGEST = 2**20  # For devices that do not report their memory.
# Bytes in a backward pass, rounded up from what the compiler reports.
_ACTIVATION_BYTES = 6
_WEIGHT_BYTES = 6  # A weight is gathered in 16 bits, and has a whole gradient in 32.


@dataclasses.dataclass(frozen=True)
class Budget:
    """Estimates for one device, which has `free` bytes beside the weights and their gradients."""

    parts: Parts
    free: float
    image_width: int = 0  # Of the row that a tower gives for a token.

    @property
    def _kind(self) -> str:
        return "cpu" if self.parts.mesh.devices.flat[0].platform == "cpu" else "accelerator"

    @property
    def head_tokens(self) -> int:
        """Returns how many tokens reach the head at a time."""
        return _HEAD_TOKENS[self._kind]

    @property
    def most_tokens(self) -> int:
        """Returns how many tokens fit if every layer is recomputed."""
        return self._fitting(0)

    @property
    def preferred_tokens(self) -> int:
        """Returns a count that keeps the device busy, and if it can, needs nothing recomputed."""
        least, most = _PREFERRED[self._kind]
        kept = sum(map(activation_count, self.parts.config.layers)) // self._shards
        fitting = self._fitting(kept * self.parts.dtype.itemsize)
        return min(max(fitting, least), most, self.most_tokens)

    def room(self, tokens: int) -> float:
        """Returns the bytes that are left for residuals, in a pack of so many tokens."""
        working = max(self._head_bytes, self._layer_bytes + tokens * self._working_bytes)
        return self.free - working - tokens * self._input_bytes

    def _fitting(self, kept_bytes: int) -> int:
        """Returns how many tokens fit, if each keeps so many bytes of residuals."""
        held = self._input_bytes + kept_bytes
        beside_head = (self.free - self._head_bytes) / held
        in_a_layer = (self.free - self._layer_bytes) / (held + self._working_bytes)
        return rounded_down(int(max(min(beside_head, in_a_layer, _LONGEST), 0)))

    @functools.cached_property
    def _shards(self) -> int:
        return math.prod(self.parts.mesh.shape.get(name, 1) for name in TENSOR_AXES)

    @functools.cached_property
    def _input_bytes(self) -> int:
        """Returns a token's bytes in the inputs of all layers."""
        inputs = sum(
            layer.hidden_width + 2 * layer.input_width for layer in self.parts.config.layers
        )
        return (inputs + 3 * self.image_width) * self.parts.dtype.itemsize

    @functools.cached_property
    def _working_bytes(self) -> int:
        """Returns a token's bytes in one layer's backward pass.

        At worst, a device's experts get the tokens of all the devices that share the experts.
        """
        config = self.parts.config
        own = _ACTIVATION_BYTES * max(map(activation_count, set(config.layers)))
        if moe := config.moe:
            sizes = self.parts.mesh.shape
            others = math.prod(sizes[name] for name in expert_axes(sizes, moe.experts)) - 1
            routed = moe.top_k * (3 * moe.expert.width + 2 * config.vocab.embed_dim)
            own += 2 * self.parts.dtype.itemsize * others * routed
        return own // self._shards

    @functools.cached_property
    def _layer_bytes(self) -> int:
        """Returns the bytes of a layer's gathered weights, and of its own experts' gradient."""
        gathered = max(active_weights(layer)[0] for layer in set(self.parts.config.layers))
        blocks = (part.arrays for name, part in self.parts.by_name.items() if name != ENDS)
        return int(_WEIGHT_BYTES * gathered) // self._shards + max(map(bytes_on_device, blocks))

    @functools.cached_property
    def _head_bytes(self) -> int:
        vocab = self.parts.config.vocab
        rows = 2 * 4 * self.head_tokens + _WEIGHT_BYTES * vocab.embed_dim
        return rows * vocab.size // self._shards
