"""Read a model's small files, with errors that name the file, the cause and the cure."""

import json
import os
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_CURE = "Correct the file, or download it again."


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte order mark and `\\n` line ends."""
    data = _read(path)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{path} is not valid {error.encoding.upper()} text (at byte {error.start}). "
            "Save it as UTF-8, or download it again."
        ) from error
    return text.replace("\r\n", "\n")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno} "
            f"({error.msg}). {_CURE}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read as JSON ({error}). {_CURE}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, starting with '{{'. {_CURE}")
    return value


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """Raise unless the file is readable and is more than the stub that a plain clone leaves."""
    _read(path, len(_LFS_POINTER))


def _read(path: str | os.PathLike[str], size: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(size)
    except FileNotFoundError as error:
        raise ModelError(
            f"{path} is missing. Copy it from the original model, or download the model again."
        ) from error
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read ({error.strerror}). Check that it is a file you may read."
        ) from error
    if data.startswith(_LFS_POINTER):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs install && git lfs pull` in {Path(path).parent}."
        )
    return data
