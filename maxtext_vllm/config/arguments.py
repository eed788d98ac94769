"""MaxText-style arguments: a program's name, an optional YAML file, then `key=value`."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from maxtext_vllm.config.maxtext_keys import ARCHITECTURE
from maxtext_vllm.config.schema import Config, flattened, known_keys, make_config
from maxtext_vllm.errors import ConfigError

_MAXTEXT_BASE = "base.yml"
_MAXTEXT_SOURCE = "src/maxtext/"
_TEXT = ("prompt", "system_prompt", "chat_template", "hf_access_token")


def initialize(argv: Sequence[str | os.PathLike[str]] = (), **overrides: Any) -> Config:
    """Returns the settings from `argv` and the keywords.

    Later ones win: the file, `M_KEY` variables, `key=value`, keywords.
    """
    return make_config(read_arguments(argv) | flattened(overrides))


def read_arguments(argv: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
    """Returns the keys that `argv` and the environment give, flattened and not yet checked."""
    arguments = [os.fspath(argument) for argument in argv[1:]]
    values: dict[str, Any] = {}
    if file := settings_file(argv):
        values = _read_yaml(file, ())
        del arguments[0]
    for key in known_keys():
        if (text := os.environ.get(f"M_{key.upper()}")) is not None:
            values[key] = _parse(key, text)
    for argument in arguments:
        if not _is_pair(argument):
            raise ConfigError(
                f"Expected key=value, or one YAML file before them, not {argument!r}."
            )
        key, _, text = argument.partition("=")
        values |= flattened({key: _parse(key, text)})
    return values


def typed_arguments(argv: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
    """Returns the same without those of the YAML file."""
    return read_arguments([argv[0], *argv[2:]] if settings_file(argv) else argv)


def settings_file(argv: Sequence[str | os.PathLike[str]]) -> Path | None:
    first = os.fspath(argv[1]) if len(argv) > 1 else ""
    return _located(first) if first.endswith((".yml", ".yaml")) and not _is_pair(first) else None


def _located(name: str) -> Path:
    """Returns the settings file's path.

    As in MaxText, a path in its source tree also names the file in an installed MaxText.
    """
    path = Path(name).expanduser()
    if path.exists() or not name.startswith(_MAXTEXT_SOURCE):
        return path
    package = importlib.util.find_spec("maxtext")
    folders = package.submodule_search_locations if package else None
    return Path(folders[0], name.removeprefix(_MAXTEXT_SOURCE)) if folders else path


def _is_pair(argument: str) -> bool:
    key, equals, _ = argument.partition("=")
    return bool(equals) and key.replace(".", "_").isidentifier()


def _parse(key: str, text: str) -> Any:
    """Parses a list or a mapping as YAML.

    Scalars stay text for the schema to convert, so that a prompt is never taken for YAML.
    """
    if key in _TEXT or not text.startswith(("[", "{")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ConfigError(f"{key}={text!r} is not a valid list or mapping: {error}") from None


def _read_yaml(path: Path, parents: tuple[Path, ...]) -> dict[str, Any]:
    if path.name == _MAXTEXT_BASE and not path.exists():
        return {}  # Stands for MaxText's defaults, on a machine with no MaxText.
    if path.resolve() in parents:
        raise ConfigError(f"{path} is its own base_config. Break the loop.")
    try:
        with path.open("rb") as file:  # Given text, an error would quote a line, token and all.
            values = yaml.safe_load(file) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the settings in {path}: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold `key: value` lines.")
    if (
        path.name == _MAXTEXT_BASE
        and "decoder_block" in values
        and "base_output_directory" in values
    ):
        # MaxText's own file. Its sizes are placeholders, which a model's name would replace.
        # Its SFT uses the chat template whatever `use_chat_template` is.
        left_out = {*ARCHITECTURE, "use_chat_template"}
        values = {key: value for key, value in values.items() if key not in left_out}
    values = flattened(values)
    if not (base := values.pop("base_config", None)):
        return values
    folders = [folder for folder in path.resolve().parents if (folder / str(base)).exists()]
    found = (folders[0] if folders else path.parent) / Path(str(base)).expanduser()
    return _read_yaml(found, (*parents, path.resolve())) | values
