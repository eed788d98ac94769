"""The trainer's side of a weight update, for a `vllm serve` in another process."""

import functools
import json
import os
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.lora.slots import LoraLimits
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.weights.export import writers
from maxtext_vllm.weights.lora.factor_file import UPDATE_KEY, factor_tensors
from maxtext_vllm.weights.trainer.actor_lora import adapted_ranks
from maxtext_vllm.weights.trainer.live import LiveWeights


def update_server(
    url: str,
    actor: nnx.Module,
    *,
    version: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
) -> None:
    """Replaces the weights of a running `vllm serve` with the actor's. Its LoRA stays unmerged.

    Args:
        url: The server's, such as `http://127.0.0.1:8000`. It needs `VLLM_SERVER_DEV_MODE=1`.
        actor: A `TunixMaxTextAdapter` or a `Transformer`.
        version: What the server reports as its `weight_version` from then on.
        folder: One that both processes can read, where the weights lie while they pass. By
            default, this machine's temporary folder.
        api_key: The server's, if it has one. By default, the variable `VLLM_API_KEY`.
    """
    base = getattr(actor, "base", actor)
    if not isinstance(base, Transformer):
        raise ConfigError(
            f"A {type(base).__name__} is not from load_model. Save a checkpoint, and post its path."
        )
    # All of the LoRA goes apart. Only the server knows what it can merge without rounding.
    ranks = adapted_ranks(actor, base.config)
    lora = LoraLimits(1, ranks) if ranks else None
    source = LiveWeights(actor, base.config, actor, Config(), lora)
    call = functools.partial(_call, url, api_key or os.environ.get("VLLM_API_KEY"))
    call("start_weight_update", {})
    with tempfile.TemporaryDirectory(prefix="maxtext-vllm-", dir=folder) as name:
        call("update_weights", {"update_info": _write(source, Path(name).absolute())})
    call("finish_weight_update", {"weight_version": version})


def _write(source: LiveWeights, folder: Path) -> dict[str, Any]:
    """Writes the weights and their LoRA, and returns the `update_info` that names them."""
    checkpoint = folder / "checkpoint"
    checkpoint.mkdir()
    tensors = ((path, np.asarray(tensor)) for path, tensor in source.tensors())
    if source.config.convention == "huggingface":
        writers.write_huggingface(checkpoint, writers.their_tensors(source.config, tensors))
    else:
        writers.write_maxtext(checkpoint, source.config, tensors, scanned=False, notes={})
    info: dict[str, Any] = {"path": str(checkpoint)}
    if factors := source.config.rope_factors:  # The two sides choose theirs apart.
        info["rope_factors"] = factors
    if lora := source.unmerged_lora():
        file = folder / "lora.safetensors"
        writers.write_tensors(file, factor_tensors(lora.factors))
        info[UPDATE_KEY] = str(file)
    return info


def _call(url: str, api_key: str | None, route: str, body: dict[str, Any]) -> None:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{url.rstrip('/')}/{route}", json.dumps(body).encode(), headers
    )
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        urllib.request.urlopen(request).close()
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise ConfigError(f"{url} wants its API key. Give that as api_key.") from None
        if error.code == 404:
            raise ConfigError(
                f"{url} has no /{route}. Give the URL without /v1, and start the server with "
                "VLLM_SERVER_DEV_MODE=1."
            ) from None
        raise WeightsError(f"The server refused the update: {error.read().decode()}") from None
