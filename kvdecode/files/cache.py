"""The user's cache of built models.

An entry is a folder named by a hash of its key. It appears by one rename, complete with a record
of its files' sizes and its small JSON files' checksums, so readers need no lock. Builders hold the
entry's lock, which the operating system frees if they die.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.files import notes
from kvdecode.files.atomic import atomic_folder, discard_folder, remove_leftovers
from kvdecode.files.reading import checked, read_json
from kvdecode.files.versions import Watch

_RECORD = ".entry.json"
_CHECKED_BYTES = 1 << 20
_ENTRIES_AND_NOTES = rf"{notes.NAME.pattern}(\.note)?"


@dataclass(frozen=True)
class Origin:
    """What an entry is made from. A new version's entry replaces those of the ones before."""

    model: str
    """A hub id or an absolute path."""
    version: str
    """A commit, or a digest of the content."""
    branch: str = ""
    """Versions on different branches of one model do not replace each other."""
    watch: Watch = field(default_factory=Watch, compare=False, repr=False)
    """The files that `version` was read from."""
    base: str = ""
    """If `model` is an adapter, the model under it."""


@dataclass(frozen=True)
class Entry:
    model: str
    kind: str
    bytes: int
    folder: Path
    base: str = ""


def cached(
    origin: Origin, key: Mapping[str, object], make: Callable[[Path], None], kind: str = ""
) -> Path:
    """The folder that `make` filled for this origin and key, now or before.

    The key's values are JSON. `kind` tells the user what the entry is.
    """
    key = {**key, "origin": [origin.model, origin.version]}
    entry = notes.place_of(key)
    root = entry.parent
    if _is_whole(entry):
        return entry
    record = {"key": key, "kind": kind, "version": origin.version, "branch": origin.branch}
    record["base"] = origin.base
    try:
        _build(entry, {**record, **notes.provenance(origin.model)}, make, origin.watch)
    except OSError as error:
        if _is_elsewhere(error, root):
            raise
        raise ModelError(
            f"The model cache at {root} cannot be written ({error.strerror or error}). "
            "Free some space, or set KVDECODE_CACHE to a writable folder with room."
        ) from error
    _remove_superseded(origin)
    return entry


def entries() -> list[Entry]:
    found = []
    for folder, facts in _records():
        with suppress(FileNotFoundError):  # another process is removing it
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            model, kind, base = (str(facts.get(key, "")) for key in ("model", "kind", "base"))
            found.append(Entry(model, kind, size, folder, base))
    return sorted(found, key=lambda entry: (entry.model, entry.kind, entry.folder))


def remove(folder: Path) -> None:
    discard_folder(folder)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def forget(model: str | None = None) -> None:
    """Remove what killed builds left, and all notes or those of one model."""
    if (root := notes.location()).is_dir():
        notes.forget(lambda note: model in (None, note.get("model")))
        remove_leftovers(root, _ENTRIES_AND_NOTES)


def _records() -> Iterator[tuple[Path, dict[str, Any]]]:
    """KVDECODE_CACHE may name a folder with other things in it, so a name alone proves nothing."""
    for record in notes.location().glob(f"*/{_RECORD}"):
        if notes.NAME.fullmatch(record.parent.name):
            yield record.parent, notes.read_leniently(record)


def _remove_superseded(origin: Origin) -> None:
    """Trainers save over a checkpoint, or save each in a new folder and delete the oldest."""
    for folder, facts in _records():
        is_same = (facts.get("model"), facts.get("branch")) == (origin.model, origin.branch)
        if (is_same and facts.get("version") != origin.version) or notes.is_orphan(facts):
            with suppress(OSError):  # It is another user's.
                remove(folder)
    with suppress(OSError):
        notes.forget(notes.is_orphan)


def _is_whole(entry: Path) -> bool:
    try:
        files = checked(read_json(entry / _RECORD).get("files"), dict[str, list[int]], _RECORD)
        return all(_measure(entry / name) == measures for name, measures in files.items())
    except (OSError, ValueError, ModelError):
        return False


def _measure(path: Path) -> list[int]:
    """A file's size and, if it is a small description, its checksum."""
    size = path.stat().st_size
    is_checked = path.suffix in (".json", ".onnx") and size <= _CHECKED_BYTES
    return [size, zlib.crc32(path.read_bytes())] if is_checked else [size]


def _build(
    entry: Path, record: dict[str, object], make: Callable[[Path], None], watch: Watch
) -> None:
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if _is_whole(entry):
            return
        remove_leftovers(entry.parent, _ENTRIES_AND_NOTES)
        discard_folder(entry)
        with atomic_folder(entry) as folder:
            try:
                make(folder)
            finally:  # A file that is being saved explains any other error, too.
                watch.check()
            paths = filter(Path.is_file, sorted(folder.rglob("*")))
            files = {path.relative_to(folder).as_posix(): _measure(path) for path in paths}
            (folder / _RECORD).write_text(json.dumps(record | {"files": files}, indent=2))


def _is_elsewhere(error: OSError, root: Path) -> bool:
    """Whether the error is about other files only, as when `make` fails to read its input."""
    names = [name for name in (error.filename, error.filename2) if isinstance(name, str | Path)]
    paths = [Path(name).absolute() for name in names]
    return bool(paths) and not any(p.is_relative_to(root) or root.is_relative_to(p) for p in paths)
