"""Weights from a Hugging Face checkpoint, with transformers' values and conventions."""

import re
from collections.abc import Iterator

import numpy as np

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.families.tensors import Form
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.tables import Link, links
from maxtext_vllm.weights.tensor_files import Stored, list_tensors

_HEAD = "lm_head.weight"
_TABLE = "model.embed_tokens.weight"


class HuggingFaceWeights:
    def __init__(self, config: ModelConfig, files: ModelFiles) -> None:
        self.config = config
        self._links = links(config, model_shapes(config))
        self._stored = _decoder_tensors(config, list_tensors(files))
        head = self._stored.pop(_HEAD, None) if config.vocab.tied else None
        expected = {name: link.their_shape for link in self._links.values() for name in link.names}
        require_match({name: s.shape for name, s in self._stored.items()}, expected, str(files))
        for name, stored in self._stored.items():
            if "float" not in stored.dtype:
                raise WeightsError(
                    f"{name} in {files} is {stored.dtype}: quantized weights are not read. "
                    "Use the model's bfloat16 or float32 checkpoint."
                )
        if head and not np.array_equal(head.read(), self._stored[_TABLE].read()):
            raise WeightsError(
                f"{files}: {_HEAD} differs from {_TABLE}, but config.json ties them. "
                "Set tie_word_embeddings to false if the head is meant."
            )

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, link in self._links.items():
            yield path, self._read(link)

    def _read(self, link: Link) -> np.ndarray:
        if link.form is not Form.EXPERTS:
            return link.view(self._stored[link.name].read())
        stack = np.empty((len(link.names), *link.their_shape), self._stored[link.names[0]].dtype)
        for expert, name in zip(stack, link.names, strict=True):
            expert[...] = self._stored[name].read()
        return stack.swapaxes(1, 2)


def _decoder_tensors(config: ModelConfig, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Leaves out what transformers' text model does not read either."""
    unread = [r".*\.rotary_emb\.inv_freq", *family_of(config).unread_tensors(config, tensors)]
    return {
        name.replace("language_model.", "", 1): stored
        for name, stored in tensors.items()
        if not re.fullmatch("|".join(unread), name)
    }
