"""An adapter and its base as one source. Every start imports this module."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError, RequestError
from kvdecode.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_CURE,
    Origin,
    Source,
    Watch,
    cached,
    digest,
    read_json,
    refuse_adapter,
    text_files_among,
)
from kvdecode.gguf_files import GgufSource, Needs, find_model
from kvdecode.weights.adapters.text import VOCABULARIES, write_text
from kvdecode.weights.built_record import RECORD_FILE, BuiltRecord
from kvdecode.weights.formats import FLOATS
from kvdecode.weights.quantiser_files import with_quantiser_files

VERSION = 1
"""Raise it when the same adapter and base would give other weights or text files."""
_BITSANDBYTES = re.compile(r"(.*?)(-unsloth)?-bnb-[48]bit")


class Adapted(Source):
    """Its `files` are the base's, but for exports, which cannot take an adapter."""

    def __init__(self, adapter: Source, base: Source) -> None:
        self.name, self.adapter, self.base = adapter.name, adapter, base
        self._origin: Origin | None = None

    def origin(self) -> Origin:
        if self._origin is None:
            watch = Watch(self.local_files())
            own, base = self.adapter.origin(), self.base.origin()
            parts = [VERSION, own.version, digest(self._own_files()), base.model, base.version]
            version = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
            branch = json.dumps([own.branch, base.model, base.branch])
            self._origin = Origin(own.model, version, branch, watch, base.model)
        return self._origin

    def files(self) -> list[str]:
        return [name for name in self.base.files() if not name.lower().endswith(".onnx")]

    def fetch(self, names: Iterable[str]) -> Path:
        return self.base.fetch(names)

    def has_checkpoint(self) -> bool:
        return True

    def local_files(self) -> list[Path]:
        return [*self._own_files(), *self.adapter.local_files(), *self.base.local_files()]

    def text_folder(self, config: dict[str, Any] | None = None) -> Path:
        """The adapter's text files over the base's. A `config` takes the place of the base's."""

        def write(entry: Path) -> None:
            own = self.adapter.fetch([ADAPTER_CONFIG, *text_files_among(self.adapter.files())])
            write_text(own, self.base.text_folder(), config, entry)

        key = {"text over": text_files_among(self.files()), "config": config}
        return cached(self.origin(), key, write, "adapter's text")

    def has_quantised_base(self) -> bool:
        """Any GGUF file counts, since only its tensors would tell."""
        if isinstance(self.base, GgufSource):
            return True
        if RECORD_FILE in (files := self.files()):
            return BuiltRecord.read(self.fetch([RECORD_FILE])).precision not in map(str, FLOATS)
        config = (
            read_json(self.fetch(["config.json"]) / "config.json") if "config.json" in files else {}
        )
        return bool(with_quantiser_files(self.base, config).get("quantization_config"))

    def keep(self) -> None:
        self.adapter.keep()
        self.base.keep()

    def _own_files(self) -> list[Path]:
        folder = self.adapter.folder
        return [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS] if folder else []


def find_tuned(
    model: str | os.PathLike[str],
    revision: str | None = None,
    variant: str | None = None,
    needs: Needs = "both",
    base: str | os.PathLike[str] | None = None,
) -> tuple[Source, str | None]:
    """As `find_model`, with adapters too. An adapter's variant is one of its base's GGUF files."""
    source, variant = find_model(model, revision, variant, needs)
    if source.graph is not None or ADAPTER_CONFIG not in source.files():
        if base is not None:
            raise RequestError(
                f"base is for an adapter, and {source.name} has no {ADAPTER_CONFIG}. Leave it out."
            )
        refuse_adapter(source)
        return source, variant
    if set(VOCABULARIES) & set(source.files()):
        needs = "weights"
    if base is not None:
        return Adapted(source, _find_base(base, None, variant, needs)), None
    if variant is None and _has_weights(source):
        return Adapted(source, source), None
    return Adapted(source, _named_base(source, variant, needs)), None


def _named_base(adapter: Source, variant: str | None, needs: Needs) -> Source:
    settings = read_json(adapter.fetch([ADAPTER_CONFIG]) / ADAPTER_CONFIG)
    name, start = settings.get("base_model_name_or_path"), f"The adapter {adapter.name} names"
    if not name or not isinstance(name, str):
        raise ModelError(f"{start} no base in {ADAPTER_CONFIG}. {BASE_CURE}")
    if plain := _BITSANDBYTES.fullmatch(name):
        raise ModelError(
            f"{start} the base {name!r}, whose bitsandbytes weights are not supported. Name the "
            f"16-bit model with base= or --base. It is most likely {plain[1]!r}."
        )
    is_relative = not name.startswith("~") and not Path(name).is_absolute()
    if is_relative and (name.startswith(".") or os.path.lexists(name)):
        raise ModelError(
            f"{start} its base by the relative path {name!r}, which held only where it was "
            f"trained. {BASE_CURE}"
        )
    revision = settings.get("revision") if is_relative else None
    try:
        return _find_base(name, revision or None, variant, needs)
    except ModelError as error:
        raise ModelError(f"{start} the base {name!r}. {error} {BASE_CURE}") from error


def _find_base(
    name: str | os.PathLike[str], revision: str | None, variant: str | None, needs: Needs
) -> Source:
    base, unused = find_model(name, revision, variant, needs)
    if unused is not None:
        raise RequestError(f"{base.name} has no GGUF file of the variant {unused!r}. Leave it out.")
    if base.graph is None and ADAPTER_CONFIG in base.files():
        raise ModelError(
            f"{base.name} is an adapter too. Write it as a model with `kvdecode build`, and use "
            "that as the base."
        )
    if base.graph is not None or not _has_weights(base):
        raise ModelError(
            f"{base.name} cannot be an adapter's base, which must be a safetensors checkpoint, a "
            "GGUF file or a built folder."
        )
    refuse_adapter(base)
    return base


def _has_weights(source: Source) -> bool:
    return source.has_checkpoint() or RECORD_FILE in source.files()
