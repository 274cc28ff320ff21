"""Small facts that save work, kept in the cache's folder. A cache that is read-only forgets."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvdecode import platforms
from kvdecode.errors import ModelError
from kvdecode.files.atomic import atomic_file
from kvdecode.files.reading import read_json

NAME = re.compile(r"[0-9a-f]{32}")
_SUFFIX = ".note"


def location() -> Path:
    if chosen := os.environ.get("KVDECODE_CACHE"):
        root = chosen
    elif Path(xdg := os.environ.get("XDG_CACHE_HOME", "")).is_absolute():
        root = f"{xdg}/kvdecode"
    else:
        root = f"{platforms.cache_home()}/kvdecode"
    try:
        return Path(os.path.realpath(Path(root).expanduser()))
    except RuntimeError as error:
        raise ModelError(
            f"There is no home folder for the model cache, {root}. "
            "Set KVDECODE_CACHE to a writable folder."
        ) from error


def place_of(key: Mapping[str, object]) -> Path:
    canonical = json.dumps(dict(key), sort_keys=True)
    return location() / hashlib.sha256(canonical.encode()).hexdigest()[:32]


def remember(key: Mapping[str, object], value: Mapping[str, object], model: str = "") -> None:
    """`model` is the hub id or the absolute path that the note is about."""
    with suppress(OSError, ModelError), atomic_file(place_of(key).with_suffix(_SUFFIX)) as staging:
        staging.write_text(json.dumps({**value, **provenance(model)}))


def recall(key: Mapping[str, object]) -> dict[str, Any]:
    """What `remember` last kept for this key, or nothing."""
    return read_leniently(place_of(key).with_suffix(_SUFFIX))


def forget(unwanted: Callable[[Mapping[str, Any]], bool]) -> None:
    for note in location().glob(f"*{_SUFFIX}"):
        if NAME.fullmatch(note.stem) and unwanted(read_leniently(note)):
            note.unlink(missing_ok=True)


def provenance(model: str) -> dict[str, str]:
    return {"model": model, "host": platform.node()}


def is_orphan(facts: Mapping[str, Any]) -> bool:
    """Whether they are of a path that has gone. Other machines may share the cache, not paths."""
    path = Path(str(facts.get("model")))
    return facts.get("host") == platform.node() and path.is_absolute() and not os.path.lexists(path)


def read_leniently(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except ModelError:
        return {}
