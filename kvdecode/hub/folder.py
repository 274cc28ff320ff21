"""A model in a local folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from kvdecode.errors import ModelError
from kvdecode.hub.files import refuse_lfs_pointer
from kvdecode.hub.source import Source
from kvdecode.hub.text_files import text_files_in

_MODEL_SUFFIXES = (".safetensors", ".safetensors.index.json", ".onnx", ".onnx_data", ".data")


class Folder(Source):
    """Its files are used where they lie, and never written to."""

    folder: Path

    def __init__(self, path: Path, graph: str | None = None) -> None:
        self.name = str(path / (graph or ""))
        self.graph = graph
        self.folder = path.resolve()

    def key(self) -> str:
        stamps = []
        try:
            weights = [p.name for p in self.folder.iterdir() if p.name.endswith(_MODEL_SUFFIXES)]
            for name in sorted([*weights, *text_files_in(self.folder)]):
                if (path := self.folder / name).is_file():
                    status = path.stat()
                    stamps.append((name, status.st_size, status.st_mtime_ns))
        except OSError as error:
            raise ModelError(
                f"{self.name} cannot be read ({error.strerror}). Check its permissions."
            ) from error
        return json.dumps([str(self.folder), stamps])

    def files(self) -> list[str]:
        return list_files(self.folder)

    def fetch(self, names: Iterable[str]) -> Path:
        for name in names:
            refuse_lfs_pointer(self.folder / name)
        return self.folder

    def text_folder(self) -> Path:
        return self.folder


def list_files(root: Path) -> list[str]:
    """The sorted relative names of the files under `root`, skipping hidden folders like .git."""
    found: list[str] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += (Path(folder, name).relative_to(root).as_posix() for name in names)
    return sorted(found)
