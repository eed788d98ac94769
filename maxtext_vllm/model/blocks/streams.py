"""A layer with hyper-connections, in which each branch reads and writes several streams."""

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block, Carry
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.hyper_connections import connection
from maxtext_vllm.model.layers.ngrams import NgramEmbedding


class StreamsBlock(Block):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        assert layer.streams
        for name in layer.names.connections:
            setattr(self, name, connection(layer.embed_dim, layer.streams, layer.norm))
        if layer.ngrams:
            self.ngrams = NgramEmbedding(layer, layer.ngrams, layer.streams)

    def _run(
        self, layer: LayerConfig, carry: Carry, cache: KVPages | None, context: ForwardContext
    ) -> tuple[Carry, KVPages | None]:
        names, hidden = layer.names, carry.hidden
        to_mixer, to_mlp = (getattr(self, name) for name in names.connections)
        write_streams = context.streams_backend.write_streams
        if layer.ngrams:
            hidden, cache = self.ngrams(hidden, cache, context)
        x, write = to_mixer(hidden, context)
        x = self._norm(names.attention_norm, x)
        mixed, cache, selection = self._mix(layer, x, cache, carry.selection, context)
        hidden = write_streams(hidden, mixed, write)
        x, write = to_mlp(hidden, context)
        update = self._feed_forward(layer, hidden, self._norm(names.mlp_norm, x), context)
        return Carry(write_streams(hidden, update, write), selection=selection), cache
