"""Write a file or a folder so that it appears whole or not at all.

The work is done in a hidden folder beside it, `.NAME.RANDOM.tmp`, because a rename is only atomic
within one file system. If a kill leaves that behind, or on Windows an open file, its lock is free,
and the next write of NAME removes it. A symbolic link is written through, and missing parent
folders are made.
"""

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvdecode import platforms

_SCAN_SECONDS = 30
"""For a virus scanner to finish with a new folder, which may have taken an hour to build."""
_NAME_KEPT = 48
"""So many characters, so that the longest legal name still has a legal sibling."""


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a file", str(path))
    # In a folder, because some libraries write a temporary file of their own beside the given one.
    with scratch_beside(target) as folder:
        folder.mkdir()
        temporary = folder / target.name
        temporary.touch()
        mode = stat.S_IMODE(temporary.stat().st_mode)
        yield temporary
        _settle_file(temporary, mode)
        platforms.rename(temporary, target)
        _sync_folder(target.parent)


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary folder, which replaces `path` if the block succeeds.

    Where the system cannot exchange two folders, replacing one takes two renames. A kill between
    them leaves the old one intact beside `path`, as `.NAME.RANDOM.old`.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise OSError(errno.ENOTDIR, "Not a folder", str(path))
    with scratch_beside(target) as temporary:
        temporary.mkdir()
        mode = temporary.stat().st_mode & 0o666
        yield temporary
        for folder, _, names in os.walk(temporary):
            for name in names:
                _settle_file(Path(folder, name), mode)
            _sync_folder(Path(folder))
        if not (target.exists() and platforms.exchange(temporary, target)):
            _replace_folder(temporary, target)
        _sync_folder(target.parent)


def discard_folder(folder: Path) -> None:
    """It is renamed first, so that a kill leaves none of it under its name."""
    with scratch_beside(folder) as doomed, suppress(FileNotFoundError):
        platforms.rename(folder, doomed, patience=0)


def remove_leftovers(parent: Path, names: str) -> None:
    """Remove what writers left, of the targets whose names match a pattern."""
    from filelock import FileLock

    pattern = re.compile(rf"\.{names}\.[0-9a-f]{{12}}\.tmp(\.lock)?")
    found = filter(pattern.fullmatch, os.listdir(parent))  # noqa: PTH208 (quicker)
    for folder in {parent / name.removesuffix(".lock") for name in found}:
        with suppress(OSError), FileLock(f"{folder}.lock", timeout=0, fallback_to_soft=False):
            _remove_scratch(folder)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A name for a folder beside `target`, which is locked before it exists and removed after."""
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    folder = _sibling(target, "tmp")
    with ExitStack() as held:
        with suppress(OSError):  # Where files cannot be listed or locked, leftovers stay.
            remove_leftovers(target.parent, re.escape(target.name[:_NAME_KEPT]))
            held.enter_context(FileLock(f"{folder}.lock", fallback_to_soft=False))
        held.callback(_remove_scratch, folder)
        yield folder


def _remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # On Windows, releasing the lock removes its file.
        Path(f"{folder}.lock").unlink()


def _sibling(target: Path, suffix: str) -> Path:
    return target.parent / f".{target.name[:_NAME_KEPT]}.{os.urandom(6).hex()}.{suffix}"


def _replace_folder(new: Path, target: Path) -> None:
    old = _sibling(target, "old")
    try:
        with suppress(FileNotFoundError):
            platforms.rename(target, old)
        platforms.rename(new, target, patience=_SCAN_SECONDS)
    except BaseException:
        if old.exists() and not target.exists():
            platforms.rename(old, target)
        raise
    _sync_folder(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def _settle_file(path: Path, mode: int) -> None:
    """Flush a file and give it the umask's mode: some libraries write files as private."""
    if path.is_symlink():
        return
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot flush a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
