"""A folder that appears only once it is whole, however its writer ends."""

import contextlib
import fcntl
import glob
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)


def check_destination(folder: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Name a folder.")
    for path in (*inputs, Path.cwd()):
        if path.resolve().is_relative_to(folder.resolve()):
            raise ConfigError(f"Writing {folder} would replace {path}. Name another folder.")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise ConfigError(
            f"{folder} is not empty. Name another folder, or replace it with --force."
        )


@contextlib.contextmanager
def staged(folder: Path, *, force: bool) -> Iterator[Path]:
    """A folder to fill, which then takes `folder`'s place."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{folder.name}.partial-"
    for left in folder.parent.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError), _locked(left) as ours:
            if ours:  # Its writer was killed.
                _discard(left, folder)
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=folder.parent))
    with _locked(scratch):
        try:
            (scratch / "new").mkdir()
            yield scratch / "new"
            if force and folder.exists():
                folder.rename(scratch / "old")
            # Fails, rather than replaces, if something has been put there since.
            (scratch / "new").rename(folder)
        finally:
            _discard(scratch, folder)


def _discard(scratch: Path, folder: Path) -> None:
    if (scratch / "old").exists() and not folder.exists():
        logger.warning("Putting back %s, whose replacement was cut short.", folder)
        (scratch / "old").rename(folder)
    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """False if another process holds it, or the file system has no locks."""
    handle = os.open(folder, os.O_RDONLY)
    held = False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(handle)
