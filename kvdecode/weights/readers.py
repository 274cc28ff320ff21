"""Open a source of any kind: a checkpoint, a GGUF file, a built folder or an adapter."""

import shutil
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.files import (
    BASE_CURE,
    Source,
    read_json,
    refuse_lfs_pointer,
    text_files_among,
    text_files_in,
)
from kvdecode.gguf_files import GgufSource
from kvdecode.models import Architecture, describe
from kvdecode.weights.adapters.merged import Merged, merged_config
from kvdecode.weights.adapters.reader import read_adapter
from kvdecode.weights.adapters.source import Adapted
from kvdecode.weights.built_folder import WEIGHTS_FILE, BuiltFolder
from kvdecode.weights.built_record import RECORD_FILE, BuiltRecord
from kvdecode.weights.checkpoint import Checkpoint
from kvdecode.weights.interface import Weights
from kvdecode.weights.quantiser_files import with_quantiser_files

_CONFIG = "config.json"


def read_description(source: Source) -> tuple[BuiltRecord | None, dict[str, Any], Architecture]:
    """A built folder's record, the config, and what that describes."""
    if isinstance(source, Adapted):
        try:
            return read_description(source.base)
        except ModelError as error:
            raise ModelError(
                f"The base of {source.name} cannot run. {error} {BASE_CURE}"
            ) from error
    files = source.files()
    record = BuiltRecord.read(source.fetch([RECORD_FILE])) if RECORD_FILE in files else None
    if _CONFIG not in files and source.folder is not None:
        raise ModelError(
            f"{source.name} has no {_CONFIG}. "
            "Give a folder that transformers' save_pretrained or `kvdecode build` wrote."
        )
    config = with_quantiser_files(source, read_json(source.fetch([_CONFIG]) / _CONFIG))
    return record, config, describe(config, f"{source.name}/{_CONFIG}")


def open_weights(source: Source, precision: str, *, rotates: bool = True) -> tuple[Weights, Path]:
    """The weights, in rotated formats only if it `rotates`, and the folder with the text files.

    The small files are judged first, so that nobody downloads weights that would be refused.
    """
    record, config, architecture = read_description(source)
    if isinstance(source, Adapted):
        adapter = read_adapter(source.adapter, architecture)
        merged = Merged(open_weights(source.base, "auto")[0], adapter, precision, rotates=rotates)
        return merged, source.text_folder(merged_config(config, architecture.spec, merged.spec))
    if isinstance(source, GgufSource):
        from kvdecode.weights.gguf.reader import GgufWeights

        weights = GgufWeights(source.header(), architecture.spec, precision, rotates=rotates)
        return weights, source.text_folder()
    if record is None:
        folder = source.checkpoint()
        return Checkpoint(folder, config, architecture, precision, rotates=rotates), folder
    record.check_precision(precision, source.name)
    folder = source.fetch([WEIGHTS_FILE, *text_files_among(source.files())])
    return BuiltFolder(folder, record, architecture.spec, rotates=rotates), folder


def copy_text_files(folder: Path, target: Path) -> None:
    for name in text_files_in(folder):
        refuse_lfs_pointer(folder / name)
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, target / name)
