"""A GGUF file as a source, whose text files are written from its header into the cache."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kvdecode.files import Origin, Source, Watch, cached, digest, refuse_lfs_pointer, text_files_in

if TYPE_CHECKING:
    from kvdecode.gguf_files.header import Header

VERSION = 1
"""Raise it when the same file would give other text files or weights."""

Needs = Literal["weights", "tokenizer", "both"]
"""What must be usable. A model may lend its tokenizer, or borrow another."""


class GgufSource(Source):
    """`files` are the text files. Once they are cached, only a build opens the GGUF file."""

    def __init__(self, store: Source, parts: list[str], needs: Needs = "both") -> None:
        self.name = store.name if store.graph else f"{store.name}/{parts[0]}"
        self._store, self._parts, self._needs = store, parts, needs
        self._origin: Origin | None = None
        self._text: Path | None = None

    def header(self) -> "Header":
        """It downloads the file, if need be."""
        from kvdecode.gguf_files.header import Header

        folder = self._store.fetch(self._parts)
        return Header.read([folder / name for name in self._parts])

    def origin(self) -> Origin:
        if self._origin is None:
            if files := self.local_files():
                for file in files:
                    refuse_lfs_pointer(file)
                watch = Watch(files)
                origin = Origin(str(files[0]), digest(files), watch=watch)
            else:
                origin = self._store.origin()
                origin = replace(origin, branch=f"{origin.branch}/{self._parts[0]}")
            version = json.dumps([origin.version, self._parts[0], VERSION])
            self._origin = replace(origin, version=version)
        return self._origin

    def local_files(self) -> list[Path]:
        folder = self._store.folder
        return [folder / name for name in self._parts] if folder else []

    def files(self) -> list[str]:
        return sorted(text_files_in(self.text_folder()))

    def fetch(self, names: Iterable[str]) -> Path:
        return self.text_folder()

    def text_folder(self) -> Path:
        if self._text is None:
            key = {"text of a GGUF": self._needs}
            self._text = cached(self.origin(), key, self._write_text, "GGUF text")
        return self._text

    def has_checkpoint(self) -> bool:
        return True

    def keep(self) -> None:
        self._store.keep()

    def _write_text(self, entry: Path) -> None:
        from kvdecode.gguf_files.text_files import write_text_files

        header = self.header()
        if self._needs != "tokenizer":
            from kvdecode.gguf_files.architectures import config_of

            config = config_of(header.metadata, header.tensors)
            (entry / "config.json").write_text(json.dumps(config, indent=2), newline="\n")
        write_text_files(header.metadata, self.name, entry, strict=self._needs != "weights")
