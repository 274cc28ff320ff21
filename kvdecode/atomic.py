"""Write a file or a folder so that it appears whole or not at all.

The work is done in a hidden sibling, `.NAME.RANDOM.tmp`, because a rename is only atomic within
one file system. A symbolic link is written through, and missing parent folders are made.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a file", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = _sibling(target, "tmp")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE(temporary.stat().st_mode)
        yield temporary
        _settle_file(temporary, mode)
        temporary.replace(target)
        _sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary folder, which replaces `path` if the block succeeds.

    Replacing a folder takes two renames. A kill between them leaves the old one intact beside
    `path`, as `.NAME.RANDOM.old`.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise OSError(errno.ENOTDIR, "Not a folder", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = _sibling(target, "tmp")
    temporary.mkdir()
    try:
        mode = temporary.stat().st_mode & 0o666
        yield temporary
        for folder, _, names in os.walk(temporary):
            for name in names:
                _settle_file(Path(folder, name), mode)
            _sync_folder(Path(folder))
        _replace_folder(temporary, target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _sibling(target: Path, suffix: str) -> Path:
    # The name is cut so that the longest legal name still has a legal sibling.
    return target.parent / f".{target.name[:48]}.{os.urandom(6).hex()}.{suffix}"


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
