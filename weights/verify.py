"""Runs one model in several ways on the same tokens, and measures how far they agree."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext_vllm.config import Config
from maxtext_vllm.integers import cdiv
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.source import Source
from maxtext_vllm.transformer import Transformer
from maxtext_vllm.weights.hub import ModelFiles

_CHUNK = 29
_DECODED = 8


class Trace(NamedTuple):
    """Each layer's output `[tokens, embed]`, and the logits."""

    layers: list[np.ndarray]
    logits: np.ndarray


@dataclasses.dataclass(frozen=True)
class Agreement:
    """`tolerance` is a share of the standard deviation: of the logits, and of a layer's output."""

    largest_gap: float
    allowed_gap: float
    kl: float
    top1: float
    first_departure: str | None

    @classmethod
    def of(cls, ours: Trace, reference: Trace, tolerance: float) -> "Agreement":
        used = ~np.isneginf(ours.logits).all(axis=0)
        a = ours.logits[:, used]
        b = reference.logits[:, used]
        gap = float(np.abs(a - b).max())
        allowed = tolerance * float(b.std())
        p, q = (np.asarray(jax.nn.log_softmax(x), np.float64) for x in (b, a))
        departures = (
            f"layer {index}"
            for index, (x, y) in enumerate(zip(ours.layers, reference.layers, strict=True))
            if not ((x - y).std(axis=-1) <= tolerance / 4 * y.std(axis=-1)).all()
        )
        return cls(
            largest_gap=gap,
            allowed_gap=allowed,
            kl=max(float((np.exp(p) * (p - q)).sum(-1).mean()), 0.0),
            top1=float((a.argmax(-1) == b.argmax(-1)).mean()),
            first_departure=None
            if gap <= allowed
            else next(departures, "the final norm or output head"),
        )


def dense_trace(model: Transformer, tokens: np.ndarray) -> Trace:
    outputs: list[jax.Array] = []
    x = model.decode(*model.embed(tokens[None]), hidden_states=outputs)
    layers = [np.asarray(output[0], np.float32) for output in outputs]
    return Trace(layers, np.asarray(model.logits(model.decoder.decoder_norm(x))[0]))


def paged_trace(source: Source, mesh: Mesh, settings: Config, tokens: np.ndarray) -> Trace:
    """As a server would, with its kernels: chunks that straddle pages, then a token at a time."""
    limits = Limits(max_length=len(tokens), max_sequences=1, max_tokens=_CHUNK)
    runner = ModelRunner.build(source, mesh, limits, settings)
    pages = list(reversed(range(cdiv(len(tokens), runner.page_size))))
    runner.kv_cache.allocate(len(pages))
    prefilled = max(len(tokens) - _DECODED, 1)
    starts = [*range(0, prefilled, _CHUNK), *range(prefilled, len(tokens)), len(tokens)]
    layers = []
    logits = []
    for start, end in itertools.pairwise(starts):
        hidden_states: list[jax.Array] = []
        chunk = SequenceChunk(tokens[start:end].tolist(), start, pages)
        outputs = runner.forward([chunk], hidden_states=hidden_states)
        layers.append(np.asarray(hidden_states, np.float32)[:, : end - start])
        for rows, block in runner.logits(outputs, range(end - start)):
            logits.append(np.asarray(block)[: rows.stop - rows.start])
    return Trace(list(np.concatenate(layers, axis=1)), np.concatenate(logits))


def transformers_trace(files: ModelFiles, config_path: str | None, tokens: np.ndarray) -> Trace:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        files.for_transformers(),
        config=config_path and ModelFiles(config_path).for_transformers(),
        token=files.token,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation="eager",  # The others leave out soft caps.
        experts_implementation="eager",
    )
    layers: list[np.ndarray] = []

    def record(module: Any, inputs: Any, output: Any) -> None:
        layers.append(
            (output[0] if isinstance(output, tuple) else output)[0].float().numpy().copy()
        )

    for layer in model.get_decoder().layers:
        layer.register_forward_hook(record)
    with torch.no_grad():
        logits = model(torch.from_numpy(tokens[None]).long(), use_cache=False).logits
    return Trace(layers, logits[0].float().numpy())
