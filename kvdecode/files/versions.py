"""Which version of a file this is: by its content, without reading all of it at every load."""

import hashlib
import os
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kvdecode import platforms
from kvdecode.errors import ModelError
from kvdecode.files.notes import recall, remember
from kvdecode.progress import progress

_CHUNK = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_CLOCK_TICK = 2
"""The coarsest that file systems have, in seconds. A second write within it changes no time."""


class Stamp(NamedTuple):
    """What shows cheaply that a file has been written."""

    inode: int
    size: int
    modified: int
    sample: int
    """A checksum of a few blocks, because images such as SquashFS can fix all of the rest."""
    changed: int
    """Unlike `modified`, no program can set it back. A new owner or link moves it too."""

    @classmethod
    def of(cls, file: Path) -> "Stamp | None":
        try:
            with file.open("rb", buffering=0) as data:
                status, sample = os.fstat(data.fileno()), 0
                for index in range(_SAMPLES):
                    data.seek(max(status.st_size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
                    sample = zlib.crc32(data.read(_SAMPLE_BYTES), sample)
                changed = platforms.change_time(data.fileno())
        except (OSError, ValueError):
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, sample, changed)


class Watch:
    """Files that must stay as they are now."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._stamps = {file: stamp for file in files if (stamp := Stamp.of(file))}

    def check(self) -> None:
        for file, before in self._stamps.items():
            if (now := Stamp.of(file)) is None or now[:-1] != before[:-1]:
                raise ModelError(
                    f"{file} changed while it was being read. Load the model again once its "
                    "files are complete."
                )


def digest(files: Sequence[Path]) -> str:
    """The SHA-256 of each file's size, as a line, and its bytes. It is kept until a stamp moves.

    Saved contexts record it as an export's fingerprint, so the definition can never change.
    """
    stamps = [Stamp.of(file) for file in files]
    size = sum(stamp.size for stamp in stamps if stamp)
    if size <= _CHUNK:
        return read_digest(files)
    key = {"digest of": [str(file.absolute()) for file in files]}
    match recall(key):
        case {"stamps": known, "digest": str(found)} if known == [s and [*s] for s in stamps]:
            return found
    settled = all(s and abs(time.time() - s.changed / 1e9) > _CLOCK_TICK for s in stamps)
    with progress("Reading weights", None):
        found = read_digest(files)
    if settled:
        remember(key, {"stamps": stamps, "digest": found}, str(files[0].absolute()))
    return found


def read_digest(files: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as data:
                data.seek(0)  # On macOS, all who open a name in /dev/fd share one position.
                total.update(f"{os.fstat(data.fileno()).st_size}\n".encode())
                hashlib.file_digest(data, lambda: total)
        except (OSError, ValueError):  # Whatever reads the model says what is wrong with the file.
            total.update(b"unreadable\n")
    return total.hexdigest()
