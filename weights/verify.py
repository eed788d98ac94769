"""Runs one model in several ways on the same tokens, and measures how far they agree."""

import contextlib
import copy
import dataclasses
import itertools
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from safetensors.numpy import save_file

from maxtext_vllm.config import Config
from maxtext_vllm.families.common.quantization import SCHEME_KEYS, read_scheme
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.source import Source
from maxtext_vllm.utils.integers import cdiv
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.quantized import with_quantized
from maxtext_vllm.weights.huggingface.tensor_files import SINGLE, list_tensors
from maxtext_vllm.weights.lora import peft_config, peft_files

logger = logging.getLogger(__name__)

_CHUNK = 29
_DECODED = 8


class Trace(NamedTuple):
    """Each layer's output `[tokens, embed]`, and the logits."""

    layers: list[np.ndarray]
    logits: np.ndarray


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How closely two traces agree.

    The `tolerance` of `of` is a share of the standard deviation: of the logits, and of a layer's
    output.
    """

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
    return Trace(layers, np.asarray(model.logits(model.decoder.final_norm(x))[0]))


def paged_trace(source: Source, mesh: Mesh, settings: Config, tokens: np.ndarray) -> Trace:
    """Runs the tokens as a server would, with its kernels: in chunks, then one at a time.

    The chunks straddle pages.
    """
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
            logits.append(np.asarray(block)[: rows.stop - rows.start, : source.config.vocab.size])
    return Trace(list(np.concatenate(layers, axis=1)), np.concatenate(logits))


@contextlib.contextmanager
def _unquantized(files: ModelFiles, config: ModelFiles) -> Iterator[tuple[Any, Any]]:
    """Yields where transformers finds the weights and the config. Quantized weights are decoded.

    transformers decodes MXFP4 itself. For the rest it needs other packages, and may quantize
    activations.
    """
    values = copy.deepcopy(dict(config.config()))
    scheme = read_scheme(values)
    if scheme is None or scheme.method == "mxfp4":
        yield files.for_transformers(), None if config is files else config.for_transformers()
        return
    logger.warning("transformers gets the weights as they are decoded here, which is not checked.")
    for part in values, values.get("text_config") or {}:
        for key in SCHEME_KEYS:
            part.pop(key, None)
    stored = with_quantized(list_tensors(files), scheme)
    decoded = {name: np.ascontiguousarray(each.read()) for name, each in stored.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(decoded, Path(folder, SINGLE), {"format": "pt"})
        del decoded
        for path in filter(None, map(files.find, (peft_config.CONFIG, *peft_files.ANY_WEIGHTS))):
            shutil.copy(path, folder)
        Path(folder, "config.json").write_text(json.dumps(values))
        yield folder, None


def transformers_trace(files: ModelFiles, config_path: str | None, tokens: np.ndarray) -> Trace:
    import torch
    import transformers

    with _unquantized(files, ModelFiles(config_path) if config_path else files) as (folder, config):
        described = transformers.AutoConfig.from_pretrained(config or folder, token=files.token)
        alone = type(described) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if alone else transformers.AutoModelForMultimodalLM
        model = auto.from_pretrained(
            folder,
            config=config,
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

    model = getattr(model, "thinker", model)  # Qwen3-Omni's text.
    decoder = model.get_decoder()
    for layer in getattr(decoder, "model", decoder).layers:  # Llama 4's still has its head.
        layer.register_forward_hook(record)
    with torch.no_grad():
        logits = model(torch.from_numpy(tokens[None]).long(), use_cache=False).logits
    return Trace(layers, logits[0].float().numpy())
