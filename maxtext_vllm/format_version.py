"""The version of what this package writes, so that a later format is refused and never misread."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maxtext_vllm.errors import WeightsError

FORMAT_VERSION = 1
VERSION_KEY = "maxtext_vllm_format_version"


def check_version(
    metadata: Mapping[str, Any], what: str, error: type[ValueError] = WeightsError
) -> None:
    """Raises unless this release reads the recorded version, which by default is 1."""
    version = metadata.get(VERSION_KEY, 1)
    if isinstance(version, str) and version.isdecimal():  # Safetensors' metadata is all text.
        version = int(version)
    if type(version) is not int or version < 1:
        raise error(
            f"{what} has {VERSION_KEY} {version!r}, which is no version. Copy or convert it again."
        )
    if version > FORMAT_VERSION:
        raise error(_too_new(version, what))


def check_marker(marker: Any, what: str) -> None:
    """Raises if a state's version, which its `huggingface_convention` array holds, is too new."""
    # Only the whole part counts: arithmetic over a whole state moves the marker a little too.
    version = np.asarray(marker, np.float32).max(initial=1) // 1
    if version > FORMAT_VERSION:
        raise WeightsError(_too_new(int(version), what))


def _too_new(version: int, what: str) -> str:
    return (
        f"{what} has format version {version}, and this maxtext-vllm reads up to version "
        f"{FORMAT_VERSION}. Upgrade maxtext-vllm to the release that wrote it, or a later one."
    )
