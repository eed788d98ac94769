"""Runs one model in several ways on the same tokens, and measures how far they agree."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from maxtext_vllm.runtime.batching import Run
from maxtext_vllm.runtime.layout import Layout
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.transformer import Transformer, run_block
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import served_weights
from maxtext_vllm.weights.source import Source

_PAGE, _CHUNK, _DECODED = 16, 29, 8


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
        a, b = ours.logits[:, used], reference.logits[:, used]
        gap, allowed = float(np.abs(a - b).max()), tolerance * float(b.std())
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
    x, sequences = model.embed(tokens[None])
    layers = []
    for block, layer in model.layers():
        x = run_block(block, layer, x, sequences)
        layers.append(np.asarray(x[0], np.float32))
    return Trace(layers, np.asarray(model.logits(model.decoder.decoder_norm(x))[0]))


def paged_trace(source: Source, layout: Layout, tokens: np.ndarray) -> Trace:
    """As a server would: chunks that straddle pages, then a token at a time."""
    runtime = Runtime(layout, Limits(_PAGE, len(tokens), max_sequences=1, max_tokens=_CHUNK))
    runtime.set_weights(served_weights(source, layout))
    pages = list(reversed(range(-(-len(tokens) // _PAGE))))
    runtime.allocate(len(pages))
    prefilled = max(len(tokens) - _DECODED, 1)
    starts = [*range(0, prefilled, _CHUNK), *range(prefilled, len(tokens))]
    layers, logits = [], []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        outputs: list[jax.Array] = []
        hidden = runtime.forward([Run(tokens[start:end].tolist(), start, pages)], outputs.append)
        layers.append(np.asarray(outputs, np.float32)[:, : end - start])
        for rows, block in runtime.logits(hidden, range(end - start)):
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
