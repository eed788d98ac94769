"""Settles, before vLLM reads the model, whether an engine takes images."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm.exceptions import VLLMValidationError

from maxtext_vllm.adapters.vllm.config.engine_flags import check_image_arguments
from maxtext_vllm.adapters.vllm.environment import TPU_WORKER, uses_tpu_inference
from maxtext_vllm.adapters.vllm.media import overrides, videos
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families.towers import tower_family
from maxtext_vllm.weights.hub import ModelFiles

logger = logging.getLogger(__name__)

_PER_PROMPT = {"image": 32, "video": 4}
_HOST = re.compile(r"[a-z0-9._-]+")


def complete_arguments(arguments: Any, values: Mapping[str, Any], settings: Config) -> None:
    """Leaves on only the kinds of input that the checkpoint has the weights and the files for."""
    if arguments.enable_prompt_embeds and (arguments.runner == "pooling" or uses_tpu_inference()):
        raise ConfigError(
            "Prompt embeddings are only for generating, in maxtext-vllm's own worker. Drop "
            "--enable-prompt-embeds."
        )
    family = tower_family(values)
    lack = _lack(arguments, values, settings) if family else "it has no vision tower that is served"
    if callable(arguments.hf_overrides):
        lack = "hf_overrides is a function"
    asked = {kind for kind, limit in arguments.limit_mm_per_prompt.items() if _count(limit)}
    if lack and settings.use_multimodal:
        raise ConfigError(f"use_multimodal is set, but {lack}. Drop it.")
    if lack or family is None:
        if family and not (arguments.language_model_only or settings.use_multimodal is False):
            logger.warning("This model is served for text alone, since %s.", lack)
        arguments.language_model_only = True
        return
    check_image_arguments(arguments)
    if values.get("architectures") != [family.architecture]:  # vLLM finds the processor by it.
        arguments.hf_overrides = {**arguments.hf_overrides, "architectures": [family.architecture]}
    absent = {"audio"} if family.takes_video else {"audio", "video"}
    if unserved := asked & absent:
        raise ConfigError(
            f"maxtext-vllm does not implement {min(unserved)} input for this model. Drop it from "
            "--limit-mm-per-prompt."
        )
    limits = dict(arguments.limit_mm_per_prompt)
    for kind, count in _PER_PROMPT.items():
        given = limits.get(kind, count)
        limits[kind] = {"count": count, **given} if isinstance(given, Mapping) else given
    arguments.limit_mm_per_prompt = limits | dict.fromkeys(absent, 0)
    _check_reading(arguments)


def _check_reading(arguments: Any) -> None:
    """Raises at start-up for a setting that would fail every request, or be ignored."""
    try:
        overrides.check_engines_kwargs(
            arguments.mm_processor_kwargs or {}, arguments.media_io_kwargs or {}
        )
    except VLLMValidationError as error:
        raise ConfigError(str(error)) from None
    videos.max_frames()
    folder = arguments.allowed_local_media_path
    if folder and not Path(folder).is_dir():
        raise ConfigError(f"--allowed-local-media-path {folder} is not a folder. Correct it.")
    for domain in arguments.allowed_media_domains or ():
        if not _HOST.fullmatch(domain):
            raise ConfigError(
                f"--allowed-media-domains {domain} would match nothing. Name each host in lower "
                "case, with no scheme, port or wildcard."
            )


def _count(limit: Any) -> int:
    return int(limit.get("count", 1) if isinstance(limit, Mapping) else limit)


def _lack(arguments: Any, values: Mapping[str, Any], settings: Config) -> str | None:
    """Returns why a vision model can take no image here, if there is a reason."""
    if arguments.language_model_only or settings.use_multimodal is False:
        return "the engine was asked for no more"
    if arguments.runner == "pooling" or arguments.convert not in ("auto", "none"):
        return "pooling takes no images"
    if uses_tpu_inference():
        return f"{TPU_WORKER} is set"
    if arguments.skip_tokenizer_init:
        return "the image processor needs the tokenizer"
    where = arguments.revision, arguments.hf_token, arguments.download_dir
    files = ModelFiles(arguments.model, *where)
    described = ModelFiles(arguments.hf_config_path or arguments.model, *where)
    if not (files.has_image_processor() or described.has_image_processor()):
        return "it has no preprocessor_config.json"
    # Not at the top: it imports JAX, which takes a while.
    from maxtext_vllm.weights.tower import open_tower

    dummy = {"load_format": "dummy"} if arguments.load_format == "dummy" else {}
    try:
        tower = open_tower(values, files, settings.model_copy(update=dummy))
    except (ConfigError, WeightsError) as error:  # The decoder's own faults are raised later.
        return f"its vision tower cannot be read: {str(error).rstrip('.')}"
    return None if tower else "its checkpoint has no vision tower"
