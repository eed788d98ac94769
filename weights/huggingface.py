"""Weights from a Hugging Face checkpoint, with transformers' values and conventions."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import consolidated, family_of
from maxtext_vllm.families.tensors import Form
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.matching import require_match, with_own_head
from maxtext_vllm.weights.tables import ExpertStack, Link, links
from maxtext_vllm.weights.tensor_files import Stored, list_tensors

_HEAD = "lm_head.weight"
_TABLE = "model.embed_tokens.weight"


class HuggingFaceWeights:
    def __init__(self, config: ModelConfig, files: ModelFiles) -> None:
        self._stored = _decoder_tensors(config, list_tensors(files))
        if config.vocab.tied and self._has_own_head():
            config = with_own_head(config, files)
        elif config.vocab.tied and (head := self._stored.pop(_HEAD, None)):
            self._stored.setdefault(_TABLE, head)
        self.config = config
        self._links = links(config, model_shapes(config))
        expected: dict[str, tuple[int, ...]] = {}
        for path, link in self._links.items():
            if stack := self._stack_of(path, link):
                expected[stack.name] = stack.their_shape
            else:
                expected |= link.their_shapes
        require_match({name: s.shape for name, s in self._stored.items()}, expected, str(files))
        for name, stored in self._stored.items():
            if "float" not in stored.dtype:
                raise WeightsError(
                    f"{name} in {files} is {stored.dtype}: quantized weights are not read. "
                    "Use the model's bfloat16 or float32 checkpoint."
                )

    def _has_own_head(self) -> bool:
        head = self._stored.get(_HEAD)
        table = self._stored.get(_TABLE)
        return bool(head and table and not np.array_equal(head.read(), table.read()))

    def _stack_of(self, path: str, link: Link) -> ExpertStack | None:
        stack = ExpertStack.of(self.config, path, link)
        return stack if link.form is Form.EXPERTS and stack.name in self._stored else None

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, link in self._links.items():
            yield path, self._read(path, link)

    def _read(self, path: str, link: Link) -> np.ndarray:
        if stack := self._stack_of(path, link):
            return stack.view(self._stored[stack.name].read())
        if link.columns:
            rows = np.concatenate([self._stored[name].read() for name in link.names])
            return link.view(rows[np.argsort(np.concatenate(link.columns))])
        if link.form is not Form.EXPERTS:
            return link.view(self._stored[link.name].read())
        experts = np.empty((len(link.names), *link.their_shape), self._stored[link.names[0]].dtype)
        for expert, name in zip(experts, link.names, strict=True):
            expert[...] = self._stored[name].read()
        return experts.swapaxes(1, 2)


def _decoder_tensors(config: ModelConfig, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """By the names in the family's table, without what transformers' text model does not read."""
    if consolidated.EMBEDDING in tensors:
        tensors = dict(_from_consolidated(config, *pair) for pair in tensors.items())
    named = {_usual_name(config, name): stored for name, stored in tensors.items()}
    if len(named) < len(tensors):
        raise WeightsError("The files hold one tensor under two names. Save the model again.")
    unread = [r".*\.rotary_emb\.inv_freq", *family_of(config).unread_tensors(config, named)]
    return {name: each for name, each in named.items() if not re.fullmatch("|".join(unread), name)}


def _usual_name(config: ModelConfig, name: str) -> str:
    name = name.replace("language_model.", "", 1)
    for in_memory, in_files in family_of(config).renamed_tensors.items():
        name = name.replace(in_memory, in_files)
    bare = name.startswith(("embed_tokens", "layers.", "norm.", "per_layer_"))
    return f"model.{name}" if bare else name


def _from_consolidated(config: ModelConfig, name: str, stored: Stored) -> tuple[str, Stored]:
    """These files pair adjacent columns in RoPE, where transformers' pair the two halves."""
    name = consolidated.tensor_name(name)
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return name, stored
    pairs = config.attentions[0].head_dim // 2

    def read() -> np.ndarray:
        return (
            stored.read()
            .reshape(-1, pairs, 2, stored.shape[-1])
            .swapaxes(1, 2)
            .reshape(stored.shape)
        )

    return name, replace(stored, read=read)
