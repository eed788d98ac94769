"""Converts Hugging Face checkpoints to MaxText's and back, and LoRA adapters to PEFT's format."""

import functools
import itertools
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import family_of, family_of_config_json, read_config, text_config
from maxtext_vllm.families.common import maxtext_rope
from maxtext_vllm.families.common.quantization import SCHEME_KEYS
from maxtext_vllm.families.towers import TOWERS
from maxtext_vllm.model.architecture import MlpConfig, ModelConfig
from maxtext_vllm.model.layers.parameters import MoEBiasVar, stays_float32, weights
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.source import Source, with_progress
from maxtext_vllm.weights.export import peft_export, staging, writers
from maxtext_vllm.weights.export.towers import open_export
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface import tensor_files
from maxtext_vllm.weights.load import (
    checkpoint_path,
    companion_files,
    config_values,
    configured_adapter,
    open_base,
    open_weights,
)
from maxtext_vllm.weights.lora import peft_files
from maxtext_vllm.weights.lora.adapter import MERGED_ADAPTERS
from maxtext_vllm.weights.lora.adapter_reader import AdapterReader, merged_adapters
from maxtext_vllm.weights.lora.peft_config import CONFIG as PEFT_CONFIG
from maxtext_vllm.weights.maxtext import conventions
from maxtext_vllm.weights.maxtext.checkpoint import AS_PUBLISHED
from maxtext_vllm.weights.maxtext.orbax_folders import find_item, is_checkpoint_folder
from maxtext_vllm.weights.maxtext.overrides import maxtext_settings
from maxtext_vllm.weights.maxtext.refold import Refolded
from maxtext_vllm.weights.tower import KEPT

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = """
    added_tokens.json chat_template.jinja chat_template.json merges.txt special_tokens_map.json
    tekken.json tokenizer.json tokenizer.model tokenizer_config.json vocab.json
""".split()
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_NESTED = "text_config", "vision_config"
_TEMPLATES = "additional_chat_templates"


def to_maxtext(
    files: ModelFiles,
    settings: Config,
    out: Path,
    *,
    scanned: bool = True,
    force: bool = False,
    allow_other_logits: bool = False,
) -> dict[str, Any]:
    """Writes a MaxText checkpoint, and returns the settings with which MaxText loads it.

    There are none for a family that MaxText's decoder lacks.
    """
    values, source = _open(files, settings, out, force)
    theirs = read_config(values)
    tower = open_export(values, files, settings, source)
    its_tower = tower if tower and tower.in_maxtext else None
    with_tower = its_tower.family.maxtext_name if its_tower else None
    name = settings.model_name or with_tower or conventions.usual_name(theirs)
    implemented = family_of(theirs).maxtext.implemented
    if implemented:
        _require_expressible(theirs, name)
    scanned = scanned and family_of(theirs).maxtext.scans(theirs)
    scanned = scanned and not (its_tower and its_tower.published.deepstack_layers)
    choices: dict[str, Any] = {}
    if theirs.vocab.tied and implemented:
        choices["normalize_embedding_logits"] = theirs.vocab.embedding_scale != 1
    if maxtext_rope.has_fixed_scaling(family_of(theirs).maxtext.rope_type(name)):
        choices["rope_use_scale"] = theirs.attentions[0].rope.scaling is not None
    choices = {key: settings.architecture.get(key, value) for key, value in choices.items()}
    published = conventions.maxtext_form(theirs, name, choices, as_published=True)
    _require_same_maths(conventions.departures(theirs, published), f"MaxText's {name}")
    target = conventions.maxtext_form(theirs, name, choices)
    notes = {"model_name": name, **choices}
    own_notes = {}
    departures = conventions.departures(published, target)
    if departures and conventions.departures(target, source.config):
        own_notes[AS_PUBLISHED] = True
        if not allow_other_logits:
            raise ConfigError(
                "MaxText would give other logits from these weights than transformers does: "
                f"{'; '.join(departures)}. maxtext-vllm serves and trains the Hugging Face model "
                "as it is. To write it for MaxText all the same, add --allow-other-logits."
            )
    with staging.staged(out, force=force) as folder:
        tensors = _Converted(source, target, settings)
        item = writers.write_maxtext(
            folder,
            target,
            tensors,
            scanned=scanned,
            notes=notes | own_notes,
            tower=its_tower.for_maxtext() if its_tower else None,
        )
        if tower and not its_tower:
            logger.info("MaxText has no such vision tower. It is kept in %s, for serving.", KEPT)
            tower.keep_in(folder)
        write_companions(files, settings, values, tensors.dtype, folder, tower=bool(tower))
    if not implemented:
        return {}
    keys = maxtext_settings(target)
    if its_tower:
        keys |= its_tower.maxtext_settings()
    elif re.match(family_of(theirs).maxtext.multimodal_presets, name):
        keys |= {"use_mrope": False, "use_multimodal": False}
    elif target.delta_net:
        keys["use_mrope"] = False  # On text it changes nothing, and it would need its sections.
    # MaxText wants the two widths equal in a model with no dense layer.
    keys.setdefault("base_mlp_dim", keys.get("base_moe_mlp_dim"))
    return {
        "load_parameters_path": str(out.resolve() / item),
        "scan_layers": scanned,
        "override_model_config": True,
        **notes,
        **keys,
    }


def to_huggingface(files: ModelFiles, settings: Config, out: Path, *, force: bool = False) -> None:
    values, source = _open(files, settings, out, force)
    theirs = read_config(values)
    departures = conventions.departures(theirs, source.config)
    if departures and (fields := family_of(theirs).maxtext.own_maths_fields(source.config)):
        logger.info(
            "config.json is written with MaxText's %s, so transformers gives MaxText's logits.",
            " and ".join(name for name, value in fields.items() if value is not None),
        )
        text = values.get("text_config") or values
        text.update(fields)
        for name in [name for name in fields if fields[name] is None]:
            del text[name]
        theirs = read_config(values)
    _require_same_maths(conventions.departures(theirs, source.config), "this checkpoint")
    tower = open_export(values, files, settings, source)
    with staging.staged(out, force=force) as folder:
        tensors = _Converted(source, theirs, settings)
        named = writers.their_tensors(theirs, tensors, tower.family if tower else None)
        writers.write_huggingface(
            folder, itertools.chain(named, tower.for_huggingface() if tower else ())
        )
        write_companions(files, settings, values, tensors.dtype, folder, tower=bool(tower))


def to_peft(files: ModelFiles, settings: Config, out: Path, *, force: bool = False) -> None:
    if settings.dtype not in (None, "float32"):
        raise ConfigError("An adapter is written in float32. Drop --dtype.")
    values, base = _open(files, settings, out, force, open_base)
    if (adapter := configured_adapter(base, values, settings)) is None:
        raise ConfigError("--to peft writes an adapter. Name one with lora.lora_restore_path=RUN.")
    AdapterReader(base, values, settings).require_no_adapter_beside()
    theirs = read_config(values)
    _require_same_maths(conventions.departures(theirs, base.config), "this checkpoint")
    with staging.staged(out, force=force) as folder:
        peft_export.write_adapter(folder, adapter.refolded(theirs), str(files), values)


def _open(
    files: ModelFiles,
    settings: Config,
    out: Path,
    force: bool,
    opener: Callable[[Mapping[str, Any], ModelFiles, Config], Source] = open_weights,
) -> tuple[dict[str, Any], Source]:
    settings.require_unquantized("A checkpoint")
    named = files.folder, settings.load_parameters_path, settings.hf_config_path
    more = settings.tokenizer_path, settings.lora_restore_path, settings.hf_lora_adapter_path
    folders = [Path(path).expanduser() for path in (*named, *more) if path]
    staging.check_destination(out, force=force, inputs=folders)
    values = config_values(files, settings)
    source = opener(values, files, settings)
    staging.check_destination(out, force=force, inputs=_files_read(files, settings))
    if source.config.vocab.tied != read_config(values).vocab.tied:
        values["tie_word_embeddings"] = False
    if merged := merged_adapters(source, values):
        values[MERGED_ADAPTERS] = merged
    return values, source


def _files_read(files: ModelFiles, settings: Config) -> Iterator[Path]:
    source = settings.hf_config_path or companion_files(files, settings).source
    config_files = ModelFiles(source, token=files.token)
    yield from filter(None, [config_files.find("config.json")])
    yield from _companions(files, settings, tower=True).values()
    if path := checkpoint_path(files, settings):
        yield from _checkpoint_files(path)
    elif settings.load_format != "dummy":
        names = tensor_files.INDEX, PEFT_CONFIG, *peft_files.ANY_WEIGHTS
        yield from filter(None, map(files.find, names))
        yield from tensor_files.shards(files)
    if adapter := settings.lora_restore_path or settings.hf_lora_adapter_path:
        adapter_files = ModelFiles(adapter, token=files.token)
        if is_checkpoint_folder(adapter_files.folder) or "://" in adapter:
            yield from _checkpoint_files(adapter)
        else:
            yield from filter(None, map(adapter_files.find, (PEFT_CONFIG, *peft_files.ANY_WEIGHTS)))


def _checkpoint_files(location: str) -> Iterator[Path]:
    item = Path(str(find_item(location)))
    yield from item.parent.glob("_CHECKPOINT_METADATA")
    for folder, _, names in item.walk(follow_symlinks=True):
        yield from (folder / name for name in names)


def _companions(files: ModelFiles, settings: Config, tower: bool) -> dict[str, Path]:
    """Returns the files that are copied as they are, by their names in the output."""
    files = companion_files(files, settings)
    tokenizer = ModelFiles(settings.tokenizer_path or files.source, token=files.token)
    found = {name: tokenizer.find(name) for name in _TOKENIZER_FILES}
    found["generation_config.json"] = files.find("generation_config.json")
    if tower:
        found |= {name: files.find(name) or tokenizer.find(name) for name in _PROCESSOR_FILES}
    if found["tokenizer_config.json"]:
        found |= {f"{_TEMPLATES}/{p.name}": p for p in tokenizer.find_all(f"{_TEMPLATES}/*.jinja")}
    return {name: path for name, path in found.items() if path}


class _Converted:
    """The tensors to write. Afterwards, `dtype` is one in which a reader rounds none of them."""

    def __init__(self, source: Source, target: ModelConfig, settings: Config) -> None:
        self._source = Refolded(source, target)
        self._asked = settings.dtype
        self._written: set[np.dtype] = set()

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        declared = weights(Transformer(self._source.config))
        for path, tensor in with_progress(self._source, "Converting"):
            # A router's bias settles near-ties between experts, and both sides keep it in float32.
            keep = path.endswith("gate/bias") or stays_float32(declared[path])
            array = np.asarray(tensor, None if keep else self._asked)
            if not isinstance(declared[path], MoEBiasVar):
                self._written.add(array.dtype)
            yield path, array

    @property
    def dtype(self) -> str:
        return self._asked or functools.reduce(jnp.promote_types, self._written).name


def write_companions(
    files: ModelFiles,
    settings: Config,
    values: Mapping[str, Any],
    dtype: str,
    folder: Path,
    *,
    tower: bool = False,
) -> None:
    """Writes the tokenizer, and a config.json for weights that are not quantized.

    It describes the decoder alone, unless there is a `tower`. Then the image processor comes too.
    """
    for name, path in _companions(files, settings, tower).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)

    def plain(fields: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in fields.items() if key not in SCHEME_KEYS}
        return kept | {"dtype": dtype, "torch_dtype": dtype}

    if tower:
        described = plain(values) | {key: plain(values[key]) for key in _NESTED if key in values}
        described.pop("audio_config", None)  # Its weights are not read.
        architecture = TOWERS[values["model_type"]].architecture
    else:
        described = plain(_decoder_alone(values))
        architecture = family_of_config_json(values).architecture
    writers.write_config(folder / "config.json", described | {"architectures": [architecture]})


def _decoder_alone(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the decoder's fields, with those that a multimodal model has only around them."""
    text = text_config(values)
    shared = {k: values[k] for k in ("eos_token_id", MERGED_ADAPTERS) if values.get(k) is not None}
    if "eos_token_id" in shared and any(layer.ngrams for layer in read_config(values).layers):
        # N-grams end at the decoder's own first one, so that must stay first.
        ends = np.hstack([text["eos_token_id"], shared["eos_token_id"]]).tolist()
        shared["eos_token_id"] = list(dict.fromkeys(ends))
    return {**text, **shared}


def _require_same_maths(departures: list[str], other: str) -> None:
    if departures:
        raise ConfigError(
            f"config.json and {other} compute different models: {'; '.join(departures)}. That "
            "would give other logits. Choose another model_name, or change config.json to match."
        )


def _require_expressible(config: ModelConfig, model_name: str) -> None:
    """Raises unless MaxText can build this model: it fixes some things that config.json varies."""
    maxtext = family_of(config).maxtext
    period = maxtext.window_period(model_name)
    first = config.layers[0]
    has_dense_layer = any(isinstance(layer.mlp, MlpConfig) for layer in config.layers)
    has_out_bias = any(attention.out_bias for attention in config.attentions)
    usual_order = conventions.follows_layer_pattern(config, model_name)
    faults = {
        **maxtext.inexpressible(config),
        "this order of sliding and full layers": not usual_order,
        "an odd number of layers": period == 2 and len(config.layers) % 2,
        "dense layers among the experts": (
            has_dense_layer and maxtext.requires_experts_in_every_layer
        ),
        "attention biases": has_out_bias and not maxtext.allows_attention_out_bias,
        "MLP biases": isinstance(first.mlp, MlpConfig) and first.mlp.bias,
        "the exact GELU": isinstance(first.mlp, MlpConfig) and first.mlp.activation == "gelu",
    }
    if found := [what for what, present in faults.items() if present]:
        raise ConfigError(
            f"MaxText has no {config.family} model with {' or '.join(found)}. Serve it from its "
            "Hugging Face checkpoint."
        )
