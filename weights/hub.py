"""A model's files, in a folder or on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import consolidated
from maxtext_vllm.families.common.quantization import given_scheme


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    source: str | os.PathLike[str]
    revision: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)
    cache_dir: str | None = None
    consolidated: bool = False  # Read those files, though the model has transformers' too.

    def __str__(self) -> str:
        return os.fspath(self.source)

    @property
    def folder(self) -> Path | None:
        path = Path(self.source).expanduser()
        return path if path.is_dir() else None

    def find(self, name: str) -> Path | None:
        """Returns the file's local path, downloading it if need be, or None if there is none."""
        if self.folder:
            return path if (path := self.folder / name).is_file() else None
        where: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir}
        with self._asking_the_hub(name):
            try:
                found = huggingface_hub.hf_hub_download(str(self), name, token=self.token, **where)
            except hub_errors.RemoteEntryNotFoundError:
                return None
            except hub_errors.LocalEntryNotFoundError:
                known_absent = huggingface_hub.try_to_load_from_cache(str(self), name, **where)
                if known_absent or huggingface_hub.is_offline_mode():
                    return None
                raise
        return Path(found)

    def has_image_processor(self) -> bool:
        return any(map(self.find, ("preprocessor_config.json", "processor_config.json")))

    def find_all(self, pattern: str) -> list[Path]:
        if self.folder:
            return sorted(self.folder.glob(pattern))
        with self._asking_the_hub(pattern):
            folder = huggingface_hub.snapshot_download(
                str(self),
                revision=self.revision,
                token=self.token,
                cache_dir=self.cache_dir,
                allow_patterns=pattern,
            )
        return sorted(Path(folder).glob(pattern))

    @contextlib.contextmanager
    def _asking_the_hub(self, name: str) -> Iterator[None]:
        """Turns the hub's errors into `ConfigError`s. No answer does not mean an absent file."""
        try:
            yield
        except (
            hub_errors.HFValidationError,
            hub_errors.RepositoryNotFoundError,
            hub_errors.RevisionNotFoundError,
        ) as error:
            raise ConfigError(
                f"{str(self)!r} is not a folder, and the hub did not give it: {error}\n"
                "Check the spelling. A gated or private model needs HF_TOKEN."
            ) from None
        except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
            raise ConfigError(
                f"The Hugging Face hub could not be reached for {name} of {str(self)!r}: "
                f"{error.__cause__ or error}\nTry again. If the model is already downloaded, "
                "HF_HUB_OFFLINE=1 uses that copy."
            ) from None

    def config(self) -> dict[str, Any]:
        path = None if self.consolidated else self.find("config.json")
        if path is None and (params := self.find(consolidated.CONFIG)):
            return consolidated.config_json(read_json(params))
        if path is None and self.find("adapter_config.json"):
            raise ConfigError(
                f"{self} is a LoRA adapter. Name its base as the model, and give the adapter as "
                "hf_lora_adapter_path, or with --enable-lora --lora-modules."
            )
        if path is None:
            offline = "" if self.folder else " (is HF_HUB_OFFLINE unset?)"
            raise ConfigError(
                f"Found no config.json in {str(self)!r}{offline}. Name a Hugging Face model or "
                "folder. A MaxText checkpoint goes in load_parameters_path, and "
                "`maxtext-vllm inspect --write-config` makes a config.json for it."
            )
        values = read_json(path)
        # Older ModelOpt says only there that the weights are quantized.
        if not given_scheme(values) and (beside := self.find("hf_quant_config.json")):
            values["quantization_config"] = read_json(beside)
        return values

    def for_transformers(self) -> str:
        """Returns the name to give transformers and vLLM, since transformers expands no `~`."""
        return os.path.expanduser(self.source)

    def end_tokens(self, config_from: "ModelFiles | None" = None) -> tuple[int, ...]:
        """Returns the ids at which transformers' `generate` stops.

        Only a model with no generation_config.json goes by config.json, or by its `text_config`.
        `config_from` stands in for config.json's folder.
        """
        name = "generation_config.json"
        config_from = config_from or self
        if path := self.find(name) or config_from.find(name):
            ids = read_json(path).get("eos_token_id")
        else:
            values = read_json(path) if (path := config_from.find("config.json")) else {}
            ids = values.get("eos_token_id")
            if ids is None:
                ids = (values.get("text_config") or {}).get("eos_token_id")
        listed = ids if isinstance(ids, list) else [ids]
        return tuple(dict.fromkeys(id_ for id_ in listed if isinstance(id_, int)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # From bytes, it detects UTF-16 and a BOM.
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(values).__name__}.")
    return values
