"""The paged step against float32 transformers, on 2,048 positions of English: the licence."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import log_softmax

from benchmarks.common import MODEL, report
from maxtext_vllm import initialize
from maxtext_vllm.backends.base import Backend
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import configured_weights
from tests.helpers.runners import serving_on

LENGTH, TEXTS = 512, 4
INT8, FP8 = ["quantization=int8"], ["quantization=fp8"]
ROUNDED = ["quantize_activations=true"]
BY_TOKEN = 0
# The settings, and the block of an accelerator's activations, whose plain twin then runs here.
CASES: dict[str, tuple[list[str], int | None]] = {
    "default": ([], None),
    "int8 weights": (INT8, None),
    "int8 weights and activations, by blocks of 32 (CPU)": (INT8 + ROUNDED, None),
    "int8 weights and activations, by token (GPU, TPU)": (INT8 + ROUNDED, BY_TOKEN),
    "FP8 weights": (FP8, None),
    "FP8 weights and activations, by token (GPU, TPU)": (FP8 + ROUNDED, BY_TOKEN),
    "FP8 weights and activations, by blocks of 64": (FP8 + ROUNDED, 64),
    "int8 cache": (["quantize_kvcache=1"], None),
    "FP8 cache": (["quantize_kvcache=1", "kv_quant_dtype=fp8"], None),
}


@dataclasses.dataclass(frozen=True)
class Twin(Backend):
    block: int = BY_TOKEN

    def input_block(self, layout: Layout, depth: int, dtype: Any) -> int:
        return self.block or depth


def served_logits(
    model: str, keys: list[str], windows: np.ndarray, block: int | None = None
) -> Iterator[np.ndarray]:
    settings = initialize(["", *keys])
    source = configured_weights(ModelFiles(model), settings)
    limits = Limits(max_length=LENGTH, max_sequences=1, max_tokens=LENGTH)
    with contextlib.nullcontext() if block is None else serving_on(Twin(block=block)):
        runner = ModelRunner.build(source, serving_mesh(), limits, settings, progress=False)
    pages = list(range(LENGTH // runner.page_size))
    runner.kv_cache.allocate(len(pages))
    for window in windows:
        passes = runner.forward([SequenceChunk(window, 0, pages)])
        yield np.vstack([block for _, block in runner.logits(passes, range(LENGTH))])


def token_logprobs(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.take_along_axis(log_softmax(logits, axis=-1), ids[..., None], axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    name = parser.parse_args().model
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    starts = np.linspace(0, len(ids) - LENGTH - 1, TEXTS).astype(int)
    windows = np.array([ids[start : start + LENGTH + 1] for start in starts])

    def scores(logits: np.ndarray) -> tuple[np.ndarray, float]:
        logps = token_logprobs(logits, windows[:, 1:])
        return logits.argmax(-1), float(np.exp(-logps.mean()))

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        best, perplexity = scores(reference(torch.tensor(windows[:, :-1])).logits.numpy())
    rows = [["transformers", "", f"{perplexity:.3f}", ""]]
    for title, (keys, block) in CASES.items():
        top, ours = scores(np.array([*served_logits(name, keys, windows[:, :-1], block)]))
        rows.append(
            [title, f"{(top == best).mean():.2%}", f"{ours:.3f}", f"{ours / perplexity - 1:+.2%}"]
        )
    report(["", "Top-1 agreement", "Perplexity", "Change"], rows, Path(name).name)


if __name__ == "__main__":
    main()
