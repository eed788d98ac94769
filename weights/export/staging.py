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

import psutil

from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

_PARTIAL = ".partial-"
_KEPT = "lost+found"  # A fresh file system's.


def check_destination(folder: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Name a folder.")
    for path in (*inputs, Path.cwd()):
        if path.exists() and (folder.samefile(path) or _passes_through(path.absolute(), folder)):
            raise ConfigError(f"Writing {folder} would replace {path}. Name another folder.")
    if _contents(folder) and not force:
        raise ConfigError(
            f"{folder} is not empty. Name another folder, or replace it with --force."
        )


def _passes_through(path: Path, folder: Path) -> bool:
    """Returns whether opening `path` uses anything in `folder`: the file, or a link on the way."""
    for step in (path, *path.parents):
        if step.name not in ("", "..") and step.parent.samefile(folder):
            return True
        if step.is_symlink() and _passes_through(step.parent / step.readlink(), folder):
            return True
    return any(parent.samefile(folder) for parent in path.resolve().parents)


def _contents(folder: Path) -> list[Path]:
    """Returns the folder's entries with config.json last, since that makes it pass for a model."""
    paths = (p for p in folder.iterdir() if p.name != _KEPT and not p.name.startswith(_PARTIAL))
    return sorted(paths, key=lambda path: path.name == "config.json")


@contextlib.contextmanager
def staged(folder: Path, *, force: bool) -> Iterator[Path]:
    """Yields a folder to fill, which then takes `folder`'s place.

    A mount point cannot be replaced. It is filled from within instead, an entry at a time.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    within = _is_fixed(folder)
    home = folder if within else folder.parent
    prefix = _PARTIAL if within else f".{folder.name}{_PARTIAL}"
    for left in home.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError), _locked(left) as ours:
            if ours:  # Its writer was killed.
                _discard(left, folder)
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=home))
    with _locked(scratch):
        try:
            (scratch / "new").mkdir()
            yield scratch / "new"
            (_move_entries if within else _swap)(scratch, folder, force)
        finally:
            _discard(scratch, folder)


def _is_fixed(folder: Path) -> bool:
    mount_points = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    locked_in = folder.exists() and not os.access(folder.parent, os.W_OK)
    return locked_in or str(folder) in mount_points


def _swap(scratch: Path, folder: Path, force: bool) -> None:
    if force and folder.exists():
        folder.rename(scratch / "old")
    (scratch / "new").rename(folder)  # Fails, rather than replaces, if something is there by now.


def _move_entries(scratch: Path, folder: Path, force: bool) -> None:
    """Replaces `folder`'s entries one by one. Folders in `scratch` record the progress.

    `_discard` goes by them.
    """
    check_destination(folder, force=force)
    (scratch / "moved").mkdir()
    _move(reversed(_contents(folder)), scratch / "moved")
    (scratch / "new").rename(scratch / "arriving")
    _move(_contents(scratch / "arriving"), folder)


def _move(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        path.rename(folder / path.name)


def _discard(scratch: Path, folder: Path) -> None:
    """Removes `scratch`. First it undoes a replacement cut short, or finishes one half in."""
    if (scratch / "arriving").exists():
        _move(_contents(scratch / "arriving"), folder)
    elif (scratch / "moved").exists() and (scratch / "new").exists():
        _move(_contents(scratch / "moved"), folder)
    elif (scratch / "old").exists() and not folder.exists():
        logger.warning("Putting back %s, whose replacement was cut short.", folder)
        (scratch / "old").rename(folder)
    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Locks `folder`. Yields False if another process holds it, or the file system has no locks."""
    handle = os.open(folder, os.O_RDONLY)
    held = False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(handle)
