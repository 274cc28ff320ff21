"""A model in a local folder."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from kvdecode.errors import ModelError
from kvdecode.files.cache import Origin
from kvdecode.files.reading import refuse_lfs_pointer
from kvdecode.files.source import BUILT_FILES, Source
from kvdecode.files.text_files import text_files_in
from kvdecode.files.versions import Watch, digest


class Folder(Source):
    """Its files are used where they lie, and never written to."""

    folder: Path

    def __init__(self, path: Path, graph: str | None = None) -> None:
        self.name = str(path / (graph or ""))
        self.graph = graph
        self.folder = path.resolve()
        self._origin: Origin | None = None

    def origin(self) -> Origin:
        if self.made_from is not None:
            return self.made_from.origin()
        if self._origin is None:
            files = self.local_files()
            watch = Watch(files)
            digests = [[str(file.relative_to(self.folder)), digest([file])] for file in files]
            version = hashlib.sha256(json.dumps(digests).encode()).hexdigest()
            self._origin = Origin(str(self.folder), version, watch=watch)
        return self._origin

    def local_files(self) -> list[Path]:
        return [*self._weight_files(), *map(self.folder.joinpath, text_files_in(self.folder))]

    def _weight_files(self) -> list[Path]:
        """Those of the built folder or the checkpoint, whether or not they are all there."""
        try:
            names = [path.name for path in self.folder.iterdir()]
        except OSError as error:
            raise ModelError(
                f"{self.name} cannot be read ({error.strerror}). Check its permissions."
            ) from error
        chosen = BUILT_FILES if BUILT_FILES[0] in names else self._checkpoint_files(names)
        return [self.folder / name for name in chosen]

    def has_weights(self) -> bool:
        if files := self._weight_files():
            return all(file.exists() for file in files)
        return any(name.lower().endswith(".onnx") for name in self.files())

    def files(self) -> list[str]:
        """Hidden folders, such as .git, are skipped."""
        found: list[str] = []
        for folder, subfolders, names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            found += (Path(folder, name).relative_to(self.folder).as_posix() for name in names)
        return sorted(found)

    def fetch(self, names: Iterable[str]) -> Path:
        for name in names:
            refuse_lfs_pointer(self.folder / name)
        return self.folder

    def text_folder(self) -> Path:
        return self.folder
