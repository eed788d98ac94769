"""Opens a model's weights from its name or folder, and builds a trainable model from them."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from maxtext_vllm.backends.select import training_backend
from maxtext_vllm.compat.jax import unsafe_cublas
from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import LORA_SETTINGS
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import hub_name
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.layers.parameters import fill, stays_float32, weights
from maxtext_vllm.model.transformer import HF_CONVENTION, Transformer, default_dtype
from maxtext_vllm.sharding import sharding_for
from maxtext_vllm.source import Source, require_room, with_progress
from maxtext_vllm.utils import nvidia
from maxtext_vllm.utils.placement import moved
from maxtext_vllm.weights.hf_overrides import overridden
from maxtext_vllm.weights.hub import ModelFiles, read_json
from maxtext_vllm.weights.huggingface.checkpoint import HuggingFaceWeights
from maxtext_vllm.weights.lora import orbax_adapter, peft_adapter
from maxtext_vllm.weights.lora.adapter import Adapter, Merged
from maxtext_vllm.weights.lora.adapter_reader import AdapterReader, is_peft
from maxtext_vllm.weights.lora.peft_config import CONFIG as PEFT_CONFIG
from maxtext_vllm.weights.maxtext.checkpoint import MaxTextWeights
from maxtext_vllm.weights.maxtext.mirrored import is_mirrored, mirrored_weights
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint, open_checkpoint
from maxtext_vllm.weights.maxtext.orbax_folders import (
    find_item,
    folder_with_config,
    is_checkpoint_folder,
    recorded_model,
)
from maxtext_vllm.weights.maxtext.overrides import checked_config
from maxtext_vllm.weights.maxtext.run_record import RunRecord, conversion_notes
from maxtext_vllm.weights.random_weights import RandomWeights


def load_model(
    source: str | os.PathLike[str],
    *,
    load_parameters_path: str | os.PathLike[str] | None = None,
    model_name: str | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    maxtext_config: Mapping[str, Any] | None = None,
) -> Transformer:
    """Returns a trainable model with its weights.

    Args:
        source: A Hugging Face model's name, or a folder with a config.json and either kind of
            checkpoint.
        load_parameters_path: A MaxText checkpoint, read instead of the weights in `source`.
        model_name: MaxText's name for the model, which settles how its checkpoint is read.
        dtype: Of weights and activations. By default, as in MaxText, weights are float32, so that
            small updates are not rounded away; activations are bfloat16, except on a CPU.
        mesh: Shards the weights by their logical axes.
        maxtext_config: Further MaxText settings that the checkpoint was trained with.
    """
    given = {"load_parameters_path": load_parameters_path, "model_name": model_name, "dtype": dtype}
    settings = make_config(
        {**(maxtext_config or {}), **{k: v for k, v in given.items() if v is not None}}
    )
    settings.require_unquantized("A trainable model")
    settings.require_text_only("load_model")
    return configured_model(ModelFiles(source, token=settings.token), settings, mesh)


def configured_model(files: ModelFiles, settings: Config, mesh: Mesh | None) -> Transformer:
    model = build_model(configured_weights(files, settings), settings, mesh)
    model.end_tokens = configured_end_tokens(files, settings)
    return model


def configured_end_tokens(files: ModelFiles, settings: Config) -> tuple[int, ...]:
    path = settings.hf_config_path
    elsewhere = ModelFiles(path, token=files.token) if path else None
    return companion_files(files, settings).end_tokens(elsewhere)


def configured_weights(files: ModelFiles, settings: Config) -> Source:
    return open_weights(config_values(files, settings), files, settings)


def config_values(files: ModelFiles, settings: Config) -> dict[str, Any]:
    elsewhere = settings.hf_config_path and ModelFiles(settings.hf_config_path, token=files.token)
    values = (elsewhere or companion_files(files, settings)).config()
    return overridden(values, settings.vllm_hf_overrides)


def companion_files(files: ModelFiles, settings: Config) -> ModelFiles:
    """Returns where the model's config and tokenizer are. A MaxText run's folder has neither."""
    if not files.folder or not is_checkpoint_folder(files.folder):
        return files
    named = settings.hf_config_path or settings.tokenizer_path or hub_name(settings.model_name)
    found = folder_with_config(files.folder) or named or recorded_model(files.folder)
    return ModelFiles(found or files.source, token=files.token)


def checkpoint_path(files: ModelFiles, settings: Config) -> str | None:
    """Returns the MaxText checkpoint to read, if any: the one named, or the model's folder."""
    if settings.load_parameters_path or settings.load_format == "dummy":
        return settings.load_parameters_path
    return str(files) if is_checkpoint_folder(files.folder) else None


def base_notes(files: ModelFiles, settings: Config) -> dict[str, Any]:
    """Returns what a run must record for its checkpoints to be read as these weights are."""
    path = checkpoint_path(files, settings)
    return conversion_notes(open_checkpoint(path)) if path else {}


def open_weights(values: Mapping[str, Any], files: ModelFiles, settings: Config) -> Source:
    """Checks everything that can be checked without reading one of the model's tensors."""
    base = open_base(values, files, settings)
    adapter = configured_adapter(base, values, settings)
    return Merged(base, adapter) if adapter else base


def open_base(values: Mapping[str, Any], files: ModelFiles, settings: Config) -> Source:
    names = {"architecture", "load_parameters_path", "model_name", *LORA_SETTINGS}
    settings.require_same_for_vllm(names)
    config = checked_config(values, settings)
    if path := checkpoint_path(files, settings):
        checkpoint = open_checkpoint(path)
        restored = settings.lora_restore_path and find_item(settings.lora_restore_path)
        if own := base_of_adapter(checkpoint, settings):
            base, base_values = _recorded_base(checkpoint, own)
            if restored == checkpoint.path:
                return base
            return Merged(base, AdapterReader(base, base_values, own).read(str(checkpoint.path)))
        if restored == checkpoint.path:
            checkpoint = orbax_adapter.without_adapter(checkpoint)
        if is_mirrored(config, checkpoint):
            return mirrored_weights(config, checkpoint)
        return MaxTextWeights(config, checkpoint, settings.model_name, settings.architecture)
    if settings.load_format == "dummy":
        narrow = "bfloat16" in (values.get("dtype"), values.get("torch_dtype"))
        return RandomWeights(config, jnp.bfloat16 if narrow else jnp.float32)
    named = settings.lora_restore_path or settings.hf_lora_adapter_path
    if (beside := files.find(PEFT_CONFIG)) is None:
        return HuggingFaceWeights(config, files, read_scheme(values))
    base = _under_adapter(config, values, files, beside)
    if named and is_peft(ModelFiles(named)):  # As in PEFT, it takes the other's place.
        return base
    return Merged(base, peft_adapter.read_adapter(files, base.config), is_beside_base=True)


def base_of_adapter(checkpoint: Checkpoint, settings: Config) -> Config | None:
    """Returns the settings of the base, if the checkpoint is the LoRA of a run that records one."""
    record = None if orbax_adapter.has_base(checkpoint) else RunRecord.of(checkpoint)
    shared = {"hf_access_token": settings.hf_access_token}
    return record.base_settings.model_copy(update=shared) if record else None


def _recorded_base(checkpoint: Checkpoint, settings: Config) -> tuple[Source, dict[str, Any]]:
    try:
        files = ModelFiles(settings.source, token=settings.token)
        values = config_values(files, settings)
        return open_weights(values, files, settings), values
    except (ConfigError, WeightsError) as error:
        raise ConfigError(
            f"{checkpoint.path} is a LoRA adapter, and its base cannot be opened: {error}\nIf the "
            "base has moved, name it as the model, and give the run as lora.lora_restore_path."
        ) from None


def _under_adapter(
    config: ModelConfig, values: Mapping[str, Any], files: ModelFiles, adapter_config: Path
) -> Source:
    """Returns the weights to which transformers applies an adapter that lies among a model's files.

    In a folder they are its own. On the hub, whose own often have the adapter merged, they are the
    base that the adapter names. Offline, vLLM turns a name on the hub into its snapshot's folder.
    """
    on_hub = not files.folder or files.folder.match("models--*/snapshots/*")
    name = read_json(adapter_config).get("base_model_name_or_path")
    if not on_hub or not name or name == str(files):
        return HuggingFaceWeights(config, files, read_scheme(values))
    base = dataclasses.replace(files, source=name, revision=None)
    try:
        return HuggingFaceWeights(config, base, read_scheme(base.config()))
    except ConfigError as error:
        raise ConfigError(
            f"{files} holds a LoRA adapter, which transformers applies to {name}. {error}\nFor the "
            "model's own weights, download it to a folder without the adapter's files."
        ) from None


def configured_adapter(base: Source, values: Mapping[str, Any], settings: Config) -> Adapter | None:
    location = settings.lora_restore_path or settings.hf_lora_adapter_path
    return AdapterReader(base, values, settings).read(location) if location else None


def _require_storable(source: Source) -> None:
    """MaxText scales and caps only a tied head's logits, so a checkpoint would lose both."""
    vocab = source.config.vocab
    was_untied = isinstance(source, Merged) and source.adapter.unties
    is_lost = vocab.logits_scale != 1 or vocab.soft_cap
    if was_untied and is_lost and source.config.convention == "maxtext":
        raise ConfigError(
            "This adapter unties the head, which MaxText's form of this model cannot hold. Merge "
            "it with `convert --to huggingface`, and load the result."
        )


def build_model(source: Source, settings: Config, mesh: Mesh | None) -> Transformer:
    _require_storable(source)
    devices = list(mesh.devices.flat) if mesh else jax.devices()[:1]
    model = Transformer(source.config, settings.dtype or default_dtype(devices[0]))
    nvidia.require_plugin_started(jax.default_backend())
    unsafe_cublas.refuse()
    device = mesh.local_devices[0] if mesh else jax.extend.backend.get_default_device()
    model.backend = training_backend(device)
    for layer in dict.fromkeys(source.config.layers):
        model.backend.check_training(layer, model.dtype, device)
    stored = jnp.dtype(settings.weight_dtype or settings.dtype or jnp.float32)
    require_room(source.config, stored.itemsize, devices)
    declared = weights(model)
    values = {}
    lazy = bool(mesh and mesh.is_multi_process)
    for path, tensor in with_progress(source, "Loading weights", lazy=lazy):
        variable = declared[path]
        where = sharding_for(mesh, variable.logical_axes, variable.shape) if mesh else None
        dtype = jnp.float32 if stays_float32(variable) else stored
        placed = moved(tensor, where) if where and lazy else jax.device_put(tensor, where)
        values[path] = jax.block_until_ready(placed.astype(dtype))
        del tensor, placed
        if where:  # Tunix shards the optimizer's state, and Qwix its adapters, by this.
            variable.set_metadata(out_sharding=tuple(where.spec), eager_sharding=False)
    if (marker := getattr(model, HF_CONVENTION, None)) is not None:
        everywhere = sharding_for(mesh, (), ()) if mesh else None
        marker.set_value(jax.device_put(marker.get_value(), everywhere))
    return fill(model, values)
