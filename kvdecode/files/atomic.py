"""Write a file or a folder so that it appears whole or not at all.

The work is done in a hidden folder beside it, `.NAME.RANDOM.tmp`, because a rename is only atomic
within one file system. If a kill leaves that behind, the next write of NAME removes it. A symbolic
link is written through, and missing parent folders are made.
"""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a file", str(path))
    # In a folder, because some libraries write a temporary file of their own beside the given one.
    with _staging(target) as folder:
        temporary = folder / target.name
        temporary.touch()
        mode = stat.S_IMODE(temporary.stat().st_mode)
        yield temporary
        _settle_file(temporary, mode)
        temporary.replace(target)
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
    with _staging(target) as temporary:
        mode = temporary.stat().st_mode & 0o666
        yield temporary
        for folder, _, names in os.walk(temporary):
            for name in names:
                _settle_file(Path(folder, name), mode)
            _sync_folder(Path(folder))
        if not (target.exists() and _exchange(temporary, target)):
            _replace_folder(temporary, target)
        _sync_folder(target.parent)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """An empty folder. It is locked, so that other writers can tell it from a leftover."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        _remove_leftovers(target)
    with ExitStack() as held:
        while True:
            folder = _sibling(target, "tmp")
            folder.mkdir()
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(OSError):
                held.enter_context(_locked(folder, waits=True))
            if folder.exists():  # Another writer may have removed it before it was locked.
                break
        yield folder


def _remove_leftovers(target: Path) -> None:
    pattern = re.compile(re.escape(_prefix(target)) + r"[0-9a-f]{12}\.tmp")
    for name in filter(pattern.fullmatch, os.listdir(target.parent)):  # noqa: PTH208 (quicker)
        with suppress(OSError), _locked(target.parent / name, waits=False):
            shutil.rmtree(target.parent / name)


@contextmanager
def _locked(folder: Path, *, waits: bool) -> Iterator[None]:
    """Raises an OSError where folders cannot be locked, so there leftovers stay."""
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "Folders cannot be locked")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _prefix(target: Path) -> str:
    # The name is cut so that the longest legal name still has a legal sibling.
    return f".{target.name[:48]}."


def _sibling(target: Path, suffix: str) -> Path:
    return target.parent / f"{_prefix(target)}{os.urandom(6).hex()}.{suffix}"


def _exchange(one: Path, other: Path) -> bool:
    """Swap two paths in one step, which Linux can on most local file systems."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def _replace_folder(new: Path, target: Path) -> None:
    old = _sibling(target, "old")
    try:
        with suppress(FileNotFoundError):
            target.rename(old)
        new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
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
