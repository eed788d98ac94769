"""Weights from a Hugging Face checkpoint, with transformers' values and conventions."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import consolidated, family_of
from maxtext_vllm.families.common.quantization import NVFP4_BLOCK, Scheme
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.quant.coded import CodedMatrix, Layout
from maxtext_vllm.source import Shapes, model_shapes
from maxtext_vllm.utils.lazy_tensor import Box, LazyExperts, LazyTensor, box_shape
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.quantized import QuantizedTensor, with_quantized
from maxtext_vllm.weights.huggingface.sharded_tables import (
    ShardedTable,
    with_scales_by_shard,
    with_shards_joined,
)
from maxtext_vllm.weights.huggingface.tables import ExpertStack, Link, links
from maxtext_vllm.weights.huggingface.tensor_files import Stored, list_tensors
from maxtext_vllm.weights.matching import require_match, with_own_head

_HEAD = "lm_head.weight"
TABLE = "model.embed_tokens.weight"
_INPUTS_FIRST = Form.SAME, Form.EVEN, Form.ODD


class LinkedTensors:
    """The weights of these `shapes`, from tensors that have the names in the family's table."""

    def __init__(
        self, config: ModelConfig, tensors: dict[str, Stored], shapes: Shapes, files: str
    ) -> None:
        self.config = config
        self._stored = tensors
        self._links = links(config, shapes)
        expected: dict[str, tuple[int, ...]] = {}
        for path, link in self._links.items():
            if stack := self._stack_of(path, link):
                expected[stack.name] = stack.their_shape
            else:
                expected |= link.their_shapes
        for name in self._stored.keys() - expected.keys():
            if self._is_idle_bias(name):
                del self._stored[name]
        require_match({name: s.shape for name, s in self._stored.items()}, expected, files)
        integers = {link.name for link in self._links.values() if link.form is Form.INTEGERS}
        for name, stored in self._stored.items():
            if (
                "float" not in stored.dtype
                and name not in integers
                and not isinstance(stored, QuantizedTensor)
            ):
                raise WeightsError(
                    f"{name} in {files} is {stored.dtype}, in no quantized format that is read. "
                    "Use the model's bfloat16 or float32 checkpoint."
                )
        layouts = {path: self._layout(path, link) for path, link in self._links.items()}
        self.layouts = {path: layout for path, layout in layouts.items() if layout}

    def _is_idle_bias(self, name: str) -> bool:
        """Returns whether `name` is a quantized layer's zero bias, as AutoGPTQ gave each one."""
        weight = self._stored.get(name.removesuffix("bias") + "weight")
        return isinstance(weight, QuantizedTensor) and not self._stored[name].read().any()

    def _stack_of(self, path: str, link: Link) -> ExpertStack | None:
        stack = ExpertStack.of(self.config, path, link)
        if link.form is not Form.EXPERTS or stack.name not in self._stored:
            return None
        # Qwen3-VL's files have the other order of axes than its model. transformers goes by shape.
        turned = dataclasses.replace(stack, inputs_first=not stack.inputs_first)
        fits = self._stored[stack.name].shape == turned.their_shape != stack.their_shape
        return turned if fits else stack

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, link in self._links.items():
            yield path, self._read(path, link)

    def coded_tensors(self, paths: Set[str]) -> Iterator[tuple[str, np.ndarray | CodedMatrix]]:
        for path, link in self._links.items():
            yield path, self._read_coded(path, link) if path in paths else self._read(path, link)

    def lazy_tensors(self, coded: Set[str]) -> Iterator[tuple[str, Any]]:
        for path, link in self._links.items():
            by_expert = link.form is Form.EXPERTS and not self._stack_of(path, link)
            if path not in coded:
                read = self._expert_boxes if by_expert else functools.partial(self._boxes, path)
                yield path, LazyTensor(link.shape, functools.partial(read, link))
            elif by_expert:
                yield path, _lazy_experts(self._quantized(path, link), link)
            else:
                yield path, self._read_coded(path, link)

    def _boxes(self, path: str, link: Link, boxes: Sequence[Box]) -> list[np.ndarray]:
        if stack := self._stack_of(path, link):
            tensor = stack.view(self._stored[stack.name].lazily())
        elif link.columns or link.form in (Form.GAINS, Form.INTEGERS):
            tensor = self._read(path, link)
        elif isinstance(table := self._stored[link.name], ShardedTable) and link.form is Form.SAME:
            return [table.rows(rows)[:, *rest] for rows, *rest in boxes]
        else:
            tensor = link.view(table.lazily())
        return [np.array(tensor[box]) for box in boxes]

    def _expert_boxes(self, link: Link, boxes: Sequence[Box]) -> list[np.ndarray]:
        shards = [np.empty(box_shape(box), self._experts_dtype(link)) for box in boxes]
        for expert, name in enumerate(link.names):
            holders = [i for i, box in enumerate(boxes) if box[0].start <= expert < box[0].stop]
            if not holders:
                continue
            matrix = link.view(self._stored[name].lazily())
            for index in holders:
                experts, *within = boxes[index]
                shards[index][expert - experts.start] = matrix[tuple(within)]
        return shards

    def _experts_dtype(self, link: Link) -> str:
        dtypes = {self._stored[name].dtype for name in link.names}
        return min(dtypes) if len(dtypes) == 1 and "float" in min(dtypes) else "float32"

    def _quantized(self, path: str, link: Link) -> list[QuantizedTensor]:
        """Returns the tensors of a weight if they are all quantized, or else an empty list."""
        stack = self._stack_of(path, link)
        stored = [self._stored[name] for name in ([stack.name] if stack else link.names)]
        quantized = [each for each in stored if isinstance(each, QuantizedTensor)]
        return quantized if len(quantized) == len(stored) else []

    def _layout(self, path: str, link: Link) -> Layout | None:
        """Returns the layout in which a weight can stay quantized, or None.

        Its scales must run along the weight's own inputs, alike in all of its tensors.
        """
        kinds = {(each.layout, each.inputs_first) for each in self._quantized(path, link)}
        if len(kinds) != 1:
            return None
        ((layout, coded_inputs_first),) = kinds
        stack = self._stack_of(path, link)
        inputs_first = stack.inputs_first if stack else link.form in _INPUTS_FIRST
        if inputs_first != coded_inputs_first or (link.columns and layout.act_order):
            return None
        return layout

    def _read_coded(self, path: str, link: Link) -> CodedMatrix:
        first, *others = (each.coded() for each in self._quantized(path, link))
        if stack := self._stack_of(path, link):
            return first.with_columns(lambda array: array[..., stack.outputs])
        if link.columns:
            order = np.argsort(np.concatenate(link.columns))
            return first.with_columns(lambda *parts: np.hstack(parts)[:, order], *others)
        if link.form is Form.ROWS:
            return first.with_columns(lambda array: array[..., link.rows])
        if link.form is Form.EXPERTS:
            experts: CodedMatrix = jax.tree.map(lambda *parts: np.stack(parts), first, *others)
            return experts
        return first.with_columns(link.view) if link.form in (Form.EVEN, Form.ODD) else first

    def _read(self, path: str, link: Link) -> np.ndarray:
        if stack := self._stack_of(path, link):
            return stack.view(self._stored[stack.name].read())
        if link.columns:
            rows = np.concatenate([self._stored[name].read() for name in link.names])
            return link.view(rows[np.argsort(np.concatenate(link.columns))])
        if link.form is Form.GAINS:
            return np.ones(link.shape, np.float32)
        if link.form is Form.INTEGERS:
            return self._stored[link.name].read().astype(np.float32)
        if link.form is not Form.EXPERTS:
            return link.view(self._stored[link.name].read())
        experts = np.empty((len(link.names), *link.their_shape), self._experts_dtype(link))
        for expert, name in zip(experts, link.names, strict=True):
            expert[...] = self._stored[name].read()
        return experts.swapaxes(1, 2)


class HuggingFaceWeights(LinkedTensors):
    def __init__(
        self, config: ModelConfig, files: ModelFiles, scheme: Scheme | None, *, unread: str = ""
    ) -> None:
        """Skips the tensors that match the pattern `unread`, which another reader takes."""
        listed = with_scales_by_shard(list_tensors(files))
        found = _decoder_tensors(config, with_quantized(listed, scheme))
        stored = {name: each for name, each in found.items() if not re.fullmatch(unread, name)}
        if config.vocab.tied and _has_own_head(stored):
            config = with_own_head(config, files)
        elif config.vocab.tied and (head := stored.pop(_HEAD, None)):
            stored.setdefault(TABLE, head)
        super().__init__(config, stored, model_shapes(config), str(files))


def _lazy_experts(tensors: list[QuantizedTensor], link: Link) -> LazyExperts:
    return LazyExperts(len(tensors), math.prod(link.shape), lambda expert: tensors[expert].coded())


def _has_own_head(stored: dict[str, Stored]) -> bool:
    head = stored.get(_HEAD)
    table = stored.get(TABLE)
    return bool(head and table and not np.array_equal(head.read(), table.read()))


def expected_layouts(config: ModelConfig, scheme: Scheme) -> dict[str, Layout]:
    """Returns what `layouts` would be as far as config.json tells. It reads no file.

    Of mixed schemes it takes the first, unless a rule names the module.
    """
    layouts = {}
    for path, link in links(config, model_shapes(config)).items():
        module = link.names[0].removesuffix(".weight")
        skipped = any(re.match(pattern, module) for pattern in scheme.skipped)
        if ".layers." in module and len(link.shape) > 1 and not skipped:
            inputs = link.shape[-2] if link.form in _INPUTS_FIRST else link.their_shape[-1]
            own = scheme.for_module(module)
            group = min(own.block[1] or inputs, inputs)
            wide = own.block == NVFP4_BLOCK if own.code == "fp4" else own.code == "fp8"
            layouts[path] = Layout(
                own.code,
                group,
                np.dtype(np.float32 if wide else jnp.bfloat16),
                not own.symmetric,
                own.act_order,
                group * (own.code in scheme.rounds_input),
            )
    return layouts


def _decoder_tensors(config: ModelConfig, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Returns the tensors that transformers' text model reads, by the family table's names."""
    if consolidated.EMBEDDING in tensors:
        tensors = dict(_from_consolidated(config, *pair) for pair in tensors.items())
    named = {usual_name(config, name): stored for name, stored in tensors.items()}
    if len(named) < len(tensors):
        raise WeightsError("The files hold one tensor under two names. Save the model again.")
    named = _unfused(config, with_shards_joined(named))
    for name, expected in family_of(config).constant_tensors(config).items():
        if name in named and named.pop(name).read().tolist() != expected:
            raise WeightsError(
                f"{name} is not what config.json gives. Use the config.json that was saved with "
                "these weights."
            )
    unread = [r".*\.rotary_emb\.inv_freq", *family_of(config).unread_tensors(config, named)]
    return {name: each for name, each in named.items() if not re.fullmatch("|".join(unread), name)}


def _unfused(config: ModelConfig, tensors: dict[str, Stored]) -> dict[str, Stored]:
    def part_of(stored: Stored, index: int, count: int) -> Stored:
        shape = stored.shape[0] // count, *stored.shape[1:]
        return Stored(shape, stored.dtype, lambda: np.split(stored.read(), count)[index])

    apart = dict(tensors)
    for fused, parts in family_of(config).fused_in_memory.items():
        for name in tensors:
            own = [name.removesuffix(fused) + part for part in parts]
            if name.endswith(fused) and not tensors.keys() & own:
                stored = apart.pop(name)
                apart |= {part: part_of(stored, i, len(own)) for i, part in enumerate(own)}
    return apart


def usual_name(config: ModelConfig, name: str) -> str:
    name = re.sub(r"(language|text)_model\.", "", name.removeprefix("thinker."), count=1)
    for in_memory, in_files in family_of(config).renamed_tensors.items():
        name = name.replace(in_memory, in_files)
    for published, usual in family_of(config).published_names.items():
        name = re.sub(published, usual, name)
    bare = name.startswith(("embed_tokens", "layers.", "norm.", "per_layer_"))
    return f"model.{name}" if bare else name


def _from_consolidated(config: ModelConfig, name: str, stored: Stored) -> tuple[str, Stored]:
    """Returns a consolidated file's tensor under transformers' name, and in its order.

    These files pair adjacent columns in RoPE, where transformers' pair the two halves.
    """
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

    return name, Stored(
        stored.shape, "float32" if isinstance(stored, QuantizedTensor) else stored.dtype, read
    )
