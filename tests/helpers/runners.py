"""The paged step, driven directly."""

import contextlib
from unittest import mock

import jax
import numpy as np

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.config import make_config
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sampling.sampler import LogprobOptions, Sampler
from maxtext_vllm.runtime.weights import weight_preparer
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from tests.helpers.models import TOKENS

ON_GPU = jax.default_backend() == "gpu"


def runner_for(folder, dtype="float32", max_length=64, mesh=None, **keys):
    files = ModelFiles(folder)
    source = open_weights(files.config(), files, make_config(keys))
    limits = Limits(page_size=16, max_length=max_length, max_sequences=4, max_tokens=16)
    settings = make_config(keys | {"dtype": dtype})
    runner = ModelRunner.build(source, mesh or serving_mesh(), limits, settings, progress=False)
    runner.kv_cache.allocate(9)
    return runner


def gpu():
    """The one that is here, or else an H100 whose kernels are interpreted."""
    from tests.helpers.triton_interpreter import Gpu, InterpretedGpu

    return Gpu.of(jax.devices()[0]) if ON_GPU else InterpretedGpu()


@contextlib.contextmanager
def serving_on(backend):
    with mock.patch.object(weight_preparer, "serving_backend", lambda *_: backend):
        yield


def all_logits(runner, chunks):
    count = sum(len(chunk.token_ids) for chunk in chunks)
    blocks = runner.logits(runner.forward(chunks), range(count))
    logits = np.concatenate([np.asarray(block)[: rows.stop - rows.start] for rows, block in blocks])
    return logits[:, : runner.config.vocab.size]


def in_two_chunks(runner):
    parts = []
    for start, end in (0, 24), (24, 48):
        first = SequenceChunk(TOKENS[0, start:end], start, [5, 1, 3])
        second = SequenceChunk(TOKENS[1, start:end], start, [2, 8, 4])
        parts.append(all_logits(runner, [first, second]))
    return np.hstack([part.reshape(2, 24, -1) for part in parts])


def sampler_for(platform, options):
    """With a CPU's separate stages, or an accelerator's one program. Either runs anywhere."""
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    return Sampler(Backend(platform), sharding, 32, options)


def sample(platform, logits, parameters):
    """The tokens, and the logits that they were drawn from."""
    sampler = sampler_for(platform, LogprobOptions(normalize=False, processed=True))
    output = sampler.sample(logits, parameters, num_logprobs=0, keep_values=True)
    return np.asarray(output.tokens), np.asarray(output.values)
