"""The user's cache of built models.

An entry is a folder named by a hash of its key. It appears by one rename, complete with a record
of its files' sizes and its small JSON files' checksums, so readers need no lock. Builders hold the
entry's lock, which the operating system frees if they die.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvdecode.atomic import atomic_file, atomic_folder
from kvdecode.errors import ModelError
from kvdecode.hub.files import read_json

_RECORD = ".entry.json"
_CHECKED_BYTES = 1 << 20
_NOTE = ".note"
_NAME = re.compile(r"[0-9a-f]{32}")
_LEFTOVER = re.compile(r"\.([0-9a-f]{32})\.\w+\.(tmp|old)")


@dataclass(frozen=True)
class Entry:
    model: str
    kind: str
    bytes: int
    folder: Path


def cached(
    key: Mapping[str, object], make: Callable[[Path], None], *, model: str = "", kind: str = ""
) -> Path:
    """The folder that `make` filled for this key, now or before. The key's values are JSON.

    `model` and `kind` tell the user what the entry is.
    """
    entry = _entry(key)
    root = entry.parent
    if _is_whole(entry):
        return entry
    try:
        _build(entry, {"key": dict(key), "model": model, "kind": kind}, make)
    except OSError as error:
        if _is_elsewhere(error, root):
            raise
        raise ModelError(
            f"The model cache at {root} cannot be written ({error.strerror or error}). "
            "Free some space, or set KVDECODE_CACHE to a writable folder with room."
        ) from error
    return entry


def remember(key: Mapping[str, object], value: Mapping[str, object]) -> None:
    """Keep a small JSON object that saves work. A cache that cannot be written just forgets."""
    with suppress(OSError, ModelError):
        path = _entry(key).with_suffix(_NOTE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as staging:
            staging.write_text(json.dumps(dict(value)))


def recall(key: Mapping[str, object]) -> dict[str, Any] | None:
    """What `remember` last kept for this key."""
    return _read_note(_entry(key).with_suffix(_NOTE))


def _read_note(path: Path) -> dict[str, Any] | None:
    try:
        return read_json(path)
    except ModelError:
        return None


def entries() -> list[Entry]:
    """KVDECODE_CACHE may name a folder with other things in it, so a name alone proves nothing."""
    found = []
    for record in location().glob(f"*/{_RECORD}"):
        if not _NAME.fullmatch((folder := record.parent).name):
            continue
        try:
            facts = read_json(record)
        except ModelError:
            facts = {}
        with suppress(FileNotFoundError):  # another process is removing it
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            found.append(
                Entry(str(facts.get("model", "")), str(facts.get("kind", "")), size, folder)
            )
    return sorted(found, key=lambda entry: (entry.model, entry.kind, entry.folder))


def remove(entry: Entry) -> None:
    """After the rename, a kill leaves only a leftover, which the next build removes."""
    doomed = entry.folder.with_name(f".{entry.folder.name}.{os.urandom(6).hex()}.old")
    with suppress(FileNotFoundError):
        shutil.rmtree(entry.folder.rename(doomed))


def forget(model: str | None = None) -> None:
    """Remove what killed builds left, and all that `remember` kept, or kept with this "model"."""
    if (root := location()).is_dir():
        for note in root.glob(f"*{_NOTE}"):
            if not _NAME.fullmatch(note.name.removesuffix(_NOTE)):
                continue
            if model is None or (_read_note(note) or {}).get("model") == model:
                note.unlink(missing_ok=True)
        _remove_leftovers(root, None)


def _entry(key: Mapping[str, object]) -> Path:
    canonical = json.dumps(dict(key), sort_keys=True)
    return location() / hashlib.sha256(canonical.encode()).hexdigest()[:32]


def location() -> Path:
    if chosen := os.environ.get("KVDECODE_CACHE"):
        root = chosen
    elif Path(xdg := os.environ.get("XDG_CACHE_HOME", "")).is_absolute():
        root = f"{xdg}/kvdecode"
    else:
        defaults = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}
        root = f"{defaults.get(sys.platform, '~/.cache')}/kvdecode"
    try:
        return Path(os.path.realpath(Path(root).expanduser()))
    except RuntimeError as error:
        raise ModelError(
            f"There is no home folder for the model cache, {root}. "
            "Set KVDECODE_CACHE to a writable folder."
        ) from error


def _is_whole(entry: Path) -> bool:
    try:
        record = json.loads((entry / _RECORD).read_bytes())
        sizes, checksums = record["sizes"].items(), record.get("checksums", {}).items()
        return all((entry / name).stat().st_size == size for name, size in sizes) and all(
            _checksum(entry / name) == checksum for name, checksum in checksums
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _build(entry: Path, record: dict[str, object], make: Callable[[Path], None]) -> None:
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if _is_whole(entry):
            return
        _remove_leftovers(entry.parent, entry.name)
        with atomic_folder(entry) as folder:
            make(folder)
            sizes = {
                path.relative_to(folder).as_posix(): path.stat().st_size
                for path in sorted(folder.rglob("*"))
                if path.is_file()
            }
            checksums = {
                name: _checksum(folder / name)
                for name, size in sizes.items()
                if name.endswith((".json", ".onnx")) and size <= _CHECKED_BYTES
            }
            record |= {"sizes": sizes, "checksums": checksums}
            (folder / _RECORD).write_text(json.dumps(record, indent=2))


def _remove_leftovers(root: Path, locked: str | None) -> None:
    """Remove what killed builds left, of any entry. A free lock shows that no builder lives."""
    from filelock import FileLock

    for path in root.iterdir():
        if not (match := _LEFTOVER.fullmatch(path.name)):
            continue
        if match[1] == locked:
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError), FileLock(path.with_name(f"{match[1]}.lock"), timeout=0):
                shutil.rmtree(path, ignore_errors=True)


def _is_elsewhere(error: OSError, root: Path) -> bool:
    """Whether the error is about other files only, as when `make` fails to read its input."""
    names = [name for name in (error.filename, error.filename2) if isinstance(name, str | Path)]
    paths = [Path(name).absolute() for name in names]
    return bool(paths) and not any(p.is_relative_to(root) or root.is_relative_to(p) for p in paths)
