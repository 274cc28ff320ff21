"""Bytes to text, and a model's small files, with errors that name the file, cause and cure."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from kvdecode.errors import KVDecodeError, ModelError

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_CURE = "Correct the file, or download it again."
_UNREADABLE = "{} cannot be read ({}). Check that it is a file you may read."


@contextmanager
def open_text(
    source: int | str | os.PathLike[str],
    name: str,
    fault: type[KVDecodeError],
    errors: str = "strict",
    whole: bool = False,
) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with no byte order mark and `\\n` line ends, as it arrives.

    `source` is a path, or a descriptor that stays open. A `fault` calls it `name`. With
    `whole` it waits for the end, since a pipe's first piece may be too short to show the encoding.
    """
    try:
        with open(source, "rb", closefd=not isinstance(source, int)) as file:
            start = file.read() if whole else file.peek()
            stream = io.BytesIO(start) if whole else file
            yield io.TextIOWrapper(stream, json.detect_encoding(start), errors)
    except UnicodeDecodeError as error:
        raise fault(
            f"{name} is not valid {error.encoding.upper()} text: it has the bytes "
            f"{error.object[max(error.start - 20, 0) : error.end]!r}. Save it as UTF-8, or get "
            "it again."
        ) from error
    except OSError as error:
        raise fault(_UNREADABLE.format(name, error.strerror)) from error


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of one of a model's files."""
    refuse_lfs_pointer(path)
    with open_text(path, str(path), ModelError) as text:
        return text.read()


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


def checked(value: object, kind: type[T], where: object, cure: str = _CURE) -> T:
    """What JSON holds, as a type. The error names the key that does not fit."""
    import msgspec  # `kvdecode --help` does without it.

    try:
        return msgspec.convert(value, kind)
    except ValueError as error:
        raise ModelError(f"{where} is not valid: {error}. {cure}") from error


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """Raise unless the file is readable and is more than the stub that a plain clone leaves."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError as error:
        raise ModelError(
            f"{path} is missing. Copy it from the original model, or download the model again."
        ) from error
    except OSError as error:
        raise ModelError(_UNREADABLE.format(path, error.strerror)) from error
    if start == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs install && git lfs pull` in {Path(path).parent}."
        )
