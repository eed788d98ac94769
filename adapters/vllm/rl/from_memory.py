"""A vLLM engine for weights that are already in this process, with no model folder."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from maxtext_vllm.adapters.vllm.decode import start_engine
from maxtext_vllm.adapters.vllm.environment import (
    TPU_WORKER,
    prepare_environment,
    uses_tpu_inference,
)
from maxtext_vllm.config import make_config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import text_config
from maxtext_vllm.families.common.quantization import SCHEME_KEYS
from maxtext_vllm.lora.slots import LoraLimits
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.source import Source

if TYPE_CHECKING:
    from vllm import LLM

# These are about the files, or are limits on the length that vLLM reads and the model has not.
_LEFT_OUT = {*SCHEME_KEYS, "auto_map", "model_max_length", "n_positions"}
_LEFT_OUT |= {"max_seq_len", "max_seq_length", "max_sequence_length", "seq_len", "seq_length"}


def engine_for(
    source: Source,
    mesh: Mesh,
    arguments: dict[str, Any],
    *,
    trainer_logprobs: bool,
    lora: LoraLimits | None,
    images: ImageTable | None = None,
) -> "LLM":
    """Returns an engine that takes and gives token ids, and is told of the source's own model."""
    prepare_environment()
    if uses_tpu_inference():
        raise ConfigError(f"This needs maxtext-vllm's own worker. Unset {TPU_WORKER}.")
    from maxtext_vllm.adapters.vllm.worker.sync import GIVEN, Given

    arguments = _for_the_engine(arguments)
    fixed = {"skip_tokenizer_init": True, "generation_config": "vllm", "use_tqdm_on_load": False}
    # With no tokenizer, vLLM logs a traceback when it tries out the chat template.
    renderer = logging.getLogger("vllm.renderers.base")
    renderer.addFilter(_is_error)
    token = GIVEN.set(Given(source, mesh, images))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="maxtext-vllm-") as folder,
            starting_a_rollout(trainer_logprobs, lora),
        ):
            Path(folder, "config.json").write_text(json.dumps(_config_values(source.config)))
            Path(folder, "generation_config.json").write_text("{}")  # Requests bring end tokens.
            return start_engine({**arguments, **fixed, "model": folder})
    finally:
        GIVEN.reset(token)
        renderer.removeFilter(_is_error)


@contextlib.contextmanager
def starting_a_rollout(trainer_logprobs: bool, lora: LoraLimits | None) -> Iterator[None]:
    """Marks an engine that starts within this context as a rollout's."""
    from maxtext_vllm.adapters.vllm.worker.sync import ROLLOUT, ForRollout

    token = ROLLOUT.set(ForRollout(trainer_logprobs, lora))
    try:
        yield
    finally:
        ROLLOUT.reset(token)


def _config_values(config: ModelConfig) -> dict[str, Any]:
    """Returns the decoder's part of config.json. Only n-gram embeddings need its end token."""
    from maxtext_vllm.adapters.vllm.config.stubs import ARCHITECTURE

    values = text_config(json.loads(config.config_json))
    kept = {key: value for key, value in values.items() if key not in _LEFT_OUT}
    width = config.vocab.embed_dim
    for attention in config.attentions[:1]:
        if width % attention.heads:  # transformers refuses that, though it has a `head_dim`.
            kept["hidden_size"] = width + -width % attention.heads
            kept["head_dim"] = kept.get("head_dim") or attention.head_dim
    return kept | {
        "architectures": [ARCHITECTURE],
        "vocab_size": config.vocab.size,
        "max_position_embeddings": config.max_positions,
        **dict.fromkeys(("bos_token_id", "pad_token_id")),
        "eos_token_id": next((x.ngrams.end_token for x in config.layers if x.ngrams), None),
    }


def _for_the_engine(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns `arguments` without MaxText's name for the model, and its architecture keys.

    The caller has checked those.
    """
    additional = arguments.get("additional_config", {})
    given = make_config(additional.get("maxtext_config", {}))
    if given.load_parameters_path:
        raise ConfigError(
            "load_parameters_path in maxtext_config would have no effect: this engine takes its "
            "weights from the actor. Give it to load_model."
        )
    about_the_model = {"architecture", "model_name", "unused"}
    keys = given.model_dump(exclude=about_the_model, exclude_defaults=True)
    return arguments | {"additional_config": additional | {"maxtext_config": keys}}


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
