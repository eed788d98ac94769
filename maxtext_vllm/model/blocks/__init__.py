"""Decoder layers. What only one kind of model needs is a subclass of `Block`."""

from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block
from maxtext_vllm.model.blocks.clipped import ClippedBlock
from maxtext_vllm.model.blocks.draft_heads import Eagle3Block, MtpBlock
from maxtext_vllm.model.blocks.gemma4 import Gemma4Block, has_gemma4_parts
from maxtext_vllm.model.blocks.narrow import NarrowBlock
from maxtext_vllm.model.blocks.scaled import ScaledBlock
from maxtext_vllm.model.blocks.streams import StreamsBlock


def make_block(*layers: LayerConfig) -> Block:
    """Returns the block that holds these layers, which are all of one kind."""
    if head := layers[0].draft_head:
        return {"eagle3": Eagle3Block, "mtp": MtpBlock}[head.kind](*layers)
    if layers[0].streams:
        return StreamsBlock(*layers)
    if layers[0].clipped:
        return ClippedBlock(*layers)
    if layers[0].narrow_width:
        return NarrowBlock(*layers)
    if layers[0].branch_scale != 1:
        return ScaledBlock(*layers)
    return Gemma4Block(*layers) if has_gemma4_parts(layers[0]) else Block(*layers)
