"""The releases that the tests run against, of the packages whose internals are relied on."""

import functools
import logging
from importlib import metadata

from maxtext_vllm.errors import ConfigError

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


def mismatch(name: str) -> str | None:
    """Returns what is wrong with the installed release, and the remedy, or None if nothing is."""
    remedy = f"pip install --no-deps --force-reinstall {name}=={TESTED[name]}"
    if name == "google-tunix":  # pip resolves older ones, since these declare bounds that clash.
        remedy += " qwix==0.1.10"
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


def require_tested(name: str) -> None:
    if message := mismatch(name):
        raise ConfigError(message)


@functools.cache
def warn_if_untested(*names: str) -> None:
    for message in filter(None, map(mismatch, names)):
        logger.warning(message)
