"""Weights are mapped, not copied, so writing to their file changes a model that is loaded."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvdecode import _core, platforms
from kvdecode.errors import ModelError
from kvdecode.files import read_digest

_MOST_OPEN = 32
"""An export can have a file for each tensor. Those beyond the largest are watched by name."""


class MappedFiles:
    """A `with` block that reads them raises a `ModelError` if they have lost their `digest`."""

    def __init__(self, files: Sequence[Path] = (), digest: str = "") -> None:
        self._names, self._digest = [file.absolute() for file in files], digest
        self._files = self._names.copy()
        self._descriptors: dict[int, int] = {}
        sizes = {place: file.stat().st_size for place, file in enumerate(files) if file.is_file()}
        for place in sorted(sizes, key=sizes.__getitem__)[-_MOST_OPEN:]:
            descriptor = self._descriptors[place] = os.open(files[place], os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._files[place] = platforms.lasting_name(descriptor, self._names[place])
        self._seen = self._look()
        self._trap = _core.TruncationTrap(self._files)
        self._overwritten: Path | None = None

    def __enter__(self) -> None:
        self._overwritten = self._overwritten or self._first_written()
        if self._overwritten is not None:
            self._trap = _core.TruncationTrap([])  # Nothing reads the files any more.
            raise ModelError(
                f"{self._overwritten} was overwritten while the model was using it. Load the "
                "model again. To update one that is in use, write a new file and rename it."
            )

    def __exit__(self, *_exception: object) -> None:
        self.__enter__()

    def _first_written(self) -> Path | None:
        before, now = self._seen, self._look()
        if now == before and not self._trap.fired:
            return None
        moved = [key[0] for key in now if key in before and _is_suspect(before[key], now[key])]
        if len(now) < len(self._files):  # One that is watched by name has gone: judge by time.
            is_written = any(now[key][0] != before[key][0] for key in now.keys() & before.keys())
        else:
            is_written = bool(moved) and read_digest(self._files) != self._digest
        if self._trap.fired or is_written:
            return self._names[min(moved, default=0)]
        self._seen = now
        return None

    def _look(self) -> dict[tuple[int, int], tuple[int, ...]]:
        """By place and inode: when it was written, when it last changed at all, and its links."""
        seen: dict[tuple[int, int], tuple[int, ...]] = {}
        for place, file in enumerate(self._files):
            with suppress(OSError):
                held = self._descriptors.get(place)
                status = file.stat() if held is None else os.fstat(held)
                seen[place, status.st_ino] = status.st_mtime_ns, status.st_ctime_ns, status.st_nlink
        return seen


def _is_suspect(before: tuple[int, ...], now: tuple[int, ...]) -> bool:
    """A writer can set the first time back. A new link, or a deletion, explains the second."""
    written, changed, links = (one != other for one, other in zip(before, now, strict=True))
    return written or (changed and not links)
