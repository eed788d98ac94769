"""The paged step, driven directly."""

import numpy as np

from maxtext_vllm.config import make_config
from maxtext_vllm.runtime.batching import Run
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import layout_for, open_weights, served_weights
from tests.models import TOKENS


def runtime_for(folder, dtype="float32", max_length=64, mesh=None, **keys):
    files = ModelFiles(folder)
    source = open_weights(files.config(), files, make_config(keys))
    layout = layout_for(source.config, mesh or serving_mesh(), make_config(keys | {"dtype": dtype}))
    runtime = Runtime(
        layout, Limits(page_size=16, max_length=max_length, max_sequences=4, max_tokens=16)
    )
    runtime.set_weights(served_weights(source, layout, progress=False))
    runtime.allocate(9)
    return runtime


def all_logits(runtime, runs):
    blocks = runtime.logits(runtime.forward(runs), range(sum(len(run.tokens) for run in runs)))
    return np.concatenate([np.asarray(logits)[: rows.stop - rows.start] for rows, logits in blocks])


def in_two_chunks(runtime):
    parts = [
        all_logits(runtime, [Run(TOKENS[0, a:b], a, [5, 1, 3]), Run(TOKENS[1, a:b], a, [2, 8, 4])])
        for a, b in ((0, 24), (24, 48))
    ]
    return np.hstack([part.reshape(2, 24, -1) for part in parts])
