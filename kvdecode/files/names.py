"""Decide whether a name means a folder, an ONNX or GGUF file, or a hub repository."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from kvdecode.errors import ModelError
from kvdecode.files.folder import Folder
from kvdecode.files.source import Source

_PART = r"\w([\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?!.*(--|\.\.|\.git$))({_PART}/)?{_PART}", re.ASCII)
_PATH_LIKE = re.compile(r"^[./~]|\\|/$|^[^:]*/.*/|\.(onnx|safetensors|(?i:gguf)|json)$")
# Git's own rules, which also keep a revision from naming a path outside the hub cache.
_BAD_REVISION = re.compile(r"^$|^[/.]|/$|/[/.]|\.\.|[\x00-\x20~^:?*\[\\]")
_WANTED = (
    "a model's folder, its .onnx or .gguf file, or a hub id such as "
    "'HuggingFaceTB/SmolLM2-135M-Instruct'"
)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Find a model without using the network. An existing path wins over a hub id."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ModelError(f"{model!r} does not name a model. Give {_WANTED}.")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises on an unknown user)
    if local := _local(path):
        if revision is not None:
            raise ModelError(f"{path} is local, so it has no revision. Leave that out.")
        return local
    if not isinstance(model, str) or _PATH_LIKE.search(model):
        raise ModelError(f"{path.absolute()} does not exist. Give {_WANTED}.")
    if not _HUB_ID.fullmatch(model):
        raise ModelError(f"{model!r} is neither a folder nor a valid hub id. Give {_WANTED}.")
    if revision is not None and (not isinstance(revision, str) or _BAD_REVISION.search(revision)):
        raise ModelError(f"{revision!r} is not a valid revision. Give a branch, tag or commit.")
    from kvdecode.files.hub import Repository  # The hub's client is slow to import.

    return Repository(model, revision or "main")


def _local(path: Path) -> Folder | None:
    """A folder or a model's file, or None for nothing; anything else is an error."""
    try:
        mode = path.stat().st_mode
    except PermissionError as error:
        raise ModelError(f"{path} cannot be read. Check its folders' permissions.") from error
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(mode):
        return Folder(path)
    if stat.S_ISREG(mode) and (path.suffix.lower() in (".onnx", ".gguf") or _is_gguf(path)):
        return Folder(path.parent, path.name)
    raise ModelError(
        f"{path} is a file. Give the folder that holds the model, or its .onnx or .gguf file."
    )


def _is_gguf(path: Path) -> bool:
    """Ollama names its files by their hashes."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False
