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
from maxtext_vllm.families import PLACEHOLDER_MODEL_TYPE
from maxtext_vllm.source import Source

if TYPE_CHECKING:
    from vllm import LLM


def engine_for(
    source: Source, mesh: Mesh, arguments: dict[str, Any], *, trainer_logprobs: bool
) -> "LLM":
    """It takes and gives token ids. vLLM needs a config.json, for the vocabulary and the length.

    The rest of that file is a placeholder, so the caller checks MaxText's name for the model and
    its architecture keys against `source`, and the engine is not shown them.
    """
    prepare_environment()
    if uses_tpu_inference():
        raise ConfigError(f"This needs maxtext-vllm's own worker. Unset {TPU_WORKER}.")
    from maxtext_vllm.adapters.vllm.config.model import ARCHITECTURE
    from maxtext_vllm.adapters.vllm.worker.sync import GIVEN, Given

    arguments = _for_the_engine(arguments)
    values = {
        "model_type": PLACEHOLDER_MODEL_TYPE,
        "architectures": [ARCHITECTURE],
        "vocab_size": source.config.vocab.size,
        "max_position_embeddings": source.config.max_positions,
        **dict.fromkeys(("hidden_size", "intermediate_size"), 64),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
        **dict.fromkeys(("bos_token_id", "eos_token_id")),
    }
    fixed = {"skip_tokenizer_init": True, "generation_config": "vllm", "use_tqdm_on_load": False}
    # With no tokenizer, vLLM logs a traceback when it tries out the chat template.
    renderer = logging.getLogger("vllm.renderers.base")
    renderer.addFilter(_is_error)
    token = GIVEN.set(Given(source, mesh))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="maxtext-vllm-") as folder,
            starting_a_rollout(trainer_logprobs),
        ):
            Path(folder, "config.json").write_text(json.dumps(values))
            return start_engine({**arguments, **fixed, "model": folder})
    finally:
        GIVEN.reset(token)
        renderer.removeFilter(_is_error)


@contextlib.contextmanager
def starting_a_rollout(trainer_logprobs: bool) -> Iterator[None]:
    """With `trainer_logprobs`, only the temperature changes the scores of the model's logits."""
    from maxtext_vllm.adapters.vllm.worker.sync import TRAINER_LOGPROBS

    token = TRAINER_LOGPROBS.set(trainer_logprobs)
    try:
        yield
    finally:
        TRAINER_LOGPROBS.reset(token)


def _for_the_engine(arguments: dict[str, Any]) -> dict[str, Any]:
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
