"""`maxtext-vllm verify`."""

import argparse

import numpy as np

from maxtext_vllm.adapters.cli.shared import log_to_stderr, settings_of
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, optional_import
from maxtext_vllm.families import family_of
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache
from maxtext_vllm.sharding import configured_mesh
from maxtext_vllm.source import Source
from maxtext_vllm.weights import verify
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface import tensor_files
from maxtext_vllm.weights.load import build_model, configured_weights
from maxtext_vllm.weights.lora.adapter import Merged
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint

_EXACT = 1e-3
_ROUNDED = 0.1
_ROUNDED_LOGPROB = 0.5


def run(args: argparse.Namespace) -> int:
    if args.length < 2:
        raise ConfigError("--length must be 2 or more.")
    settings = settings_of(args)
    # Unless they are asked for, 8-bit activations would only hide a fault.
    exact = {
        "dtype": settings.dtype or "float32",
        "quantize_activations": bool(settings.quantize_activations),
    }
    settings = settings.model_copy(update=exact)
    files = ModelFiles(args.model, token=settings.token)
    source = configured_weights(files, settings)
    enable_compile_cache()
    vocab = source.config.vocab
    tokens = np.random.default_rng(0).integers(0, vocab.stored or vocab.size, args.length)

    if args.rollout:
        return _rollout(build_model(source, settings, None), settings, tokens, args.tolerance)

    dense = verify.dense_trace(build_model(source, settings, None), tokens)
    mesh = configured_mesh(settings)
    paged = verify.paged_trace(source, mesh, settings, tokens)
    narrow = settings.dtype != "float32"
    coarse = (
        narrow
        or bool(settings.quantization or settings.quantize_activations)
        or settings.quantize_kvcache
    )
    pairs = {"paged against dense": (paged, dense, coarse)}
    if isinstance(source, Merged) and not source.is_beside_base:
        print("transformers is left out: MODEL's own weights do not have the adapter.")
    elif not family_of(source.config).in_transformers:
        print("transformers is left out: it does not have this model.")
    elif not args.no_transformers and any(
        map(files.find, (tensor_files.SINGLE, tensor_files.INDEX))
    ):
        reference = verify.transformers_trace(files, settings.hf_config_path, tokens)
        pairs["dense against transformers"] = dense, reference, narrow or _rounds(source, settings)

    mismatch = False
    for title, (ours, theirs, rounded) in pairs.items():
        tolerance = (_ROUNDED if rounded else _EXACT) if args.tolerance is None else args.tolerance
        result = verify.Agreement.of(ours, theirs, tolerance)
        verdict = (
            f"MISMATCH, first at {result.first_departure}" if result.first_departure else "agree"
        )
        print(
            f"{title}: {verdict}\n  largest logit gap {result.largest_gap:.2e} (allowed "
            f"{result.allowed_gap:.2e}), KL {result.kl:.2e}, top-1 agreement {result.top1:.1%}"
        )
        mismatch |= bool(result.first_departure)
    return int(mismatch)


def _rollout(
    model: Transformer, settings: Config, tokens: np.ndarray, tolerance: float | None
) -> int:
    log_to_stderr()
    ratios = optional_import("adapters.tunix.verify").sample_and_score(model, settings, tokens)
    if tolerance is None:
        tolerance = _EXACT if model.dtype == "float32" else _ROUNDED_LOGPROB
    gaps = np.abs(ratios)
    weights = np.exp(ratios)
    agree = gaps.max() <= tolerance
    print(
        f"sampler against trainer: {'agree' if agree else 'MISMATCH'}\n"
        f"  log-probability gap over {len(gaps)} tokens: largest {gaps.max():.2e} (allowed "
        f"{tolerance:.2e}), mean {gaps.mean():.2e}\n"
        f"  importance ratio: mean {weights.mean():.5f}, from {weights.min():.5f} to "
        f"{weights.max():.5f}"
    )
    return int(not agree)


def _rounds(source: Source, settings: Config) -> bool:
    """Returns whether our weights are a rounding of transformers', and not the same numbers."""
    if source.config.vocab.head_in_bfloat16 or settings.weight_dtype not in (None, "float32"):
        return True
    path = settings.load_parameters_path
    return bool(
        path and any(a.dtype.name != "float32" for a in open_checkpoint(path).arrays.values())
    )
