"""Weights are mapped, not copied, so writing to their file changes a model that is loaded."""

from collections.abc import Iterable
from pathlib import Path

from kvdecode import _core
from kvdecode.errors import ModelError
from kvdecode.files import Watch


class MappedFiles:
    """A `with` block that reads them raises a `ModelError` if one has been overwritten."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._files = [file.absolute() for file in files]
        self._watch = Watch(self._files)
        self._trap = _core.TruncationTrap(self._files)
        self._overwritten: Path | None = None

    def __enter__(self) -> None:
        if self._overwritten is not None:
            raise ModelError(
                f"{self._overwritten} was overwritten while the model was using it. Load the "
                "model again. To update one that is in use, write a new file and rename it."
            )

    def __exit__(self, *_exception: object) -> None:
        self._overwritten = self._watch.overwritten() or (
            self._files[0] if self._trap.fired else None
        )
        if self._overwritten is not None:
            self._trap = _core.TruncationTrap([])  # Nothing reads the files any more.
        self.__enter__()
