"""The releases that the tests run against, of the packages whose internals are relied on."""

import functools
import logging
from importlib import metadata

logger = logging.getLogger(__name__)

TESTED = {
    "flax": "0.12.10",
    "google-tunix": "0.1.8",
    "jax": "0.11.2",
    "orbax-checkpoint": "0.12.8",
    "tpu-inference": "0.32.0",
    "vllm-tpu": "0.32.0",
}
# Other projects' packages that write over one of those.
_RIVALS = {"google-tunix": "tunix", "vllm-tpu": "vllm"}


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def is_older(name: str) -> bool:
    """Whether the installed release, if there is one, came before the tested one."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdecimal()]

    return numbers(installed(name) or TESTED[name]) < numbers(TESTED[name])


def mismatch(name: str) -> str | None:
    """What is wrong with the installed release, if there is one, and the remedy."""
    remedy = f"pip install --no-deps --force-reinstall {name}=={TESTED[name]}"
    if name == "google-tunix":  # What the release that pip resolves does not bring.
        remedy += " qwix==0.1.10 && pip install importlib-resources perfetto sqlalchemy tenacity"
    if (rival := _RIVALS.get(name)) and installed(rival):
        return (
            f"The package {rival} is installed, where maxtext-vllm needs {name}, which has the "
            f"same import name. Run `pip uninstall {rival}`, then `{remedy}`."
        )
    if (found := installed(name)) not in (None, TESTED[name]):
        return (
            f"{name} {found} is installed, and maxtext-vllm is tested only with {TESTED[name]}. "
            f"To use that, run `{remedy}`."
        )
    return None


@functools.cache
def warn_if_untested(*names: str) -> None:
    for message in filter(None, map(mismatch, names)):
        logger.warning(message)
