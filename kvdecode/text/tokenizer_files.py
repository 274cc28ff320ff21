"""From the files in a model's folder to a tokenizer that is ready to run."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.files import read_text
from kvdecode.text.added_tokens import with_added_tokens
from kvdecode.text.tokenizer_config import read_optional, read_settings
from kvdecode.text.tokenizer_json import TokenizerJson
from kvdecode.text.vocab_and_merges import FILES, post_processor, read_vocab_and_merges


def find_tokenizer(folders: Sequence[Path]) -> Path | None:
    """The first folder with a `tokenizer.json`, or else with `vocab.json` and `merges.txt`."""
    for names in (["tokenizer.json"], FILES):
        for folder in folders:
            if all((folder / name).is_file() for name in names):
                return folder
    return None


def read_tokenizer(folder: Path, model: Sequence[Path]) -> tuple[TokenizerJson, dict[str, Any]]:
    """The tokenizer and its settings. Where files disagree, `tokenizer.json` is right."""
    settings, config = read_settings(folder), read_optional(folder / "config.json")
    if (path := folder / "tokenizer.json").is_file():
        size = config["vocab_size"] if type(config.get("vocab_size")) is int else None
        with _blaming(str(path)):
            backend = TokenizerJson(read_text(path))
            backend, conflicts = with_added_tokens(backend, folder, settings, size)
        if conflicts:
            more = f" ({len(conflicts) - 1} more differ)" if conflicts[1:] else ""
            warnings.warn(f"{conflicts[0]}{more}. tokenizer.json is followed.", stacklevel=2)
        return backend, settings

    configs = (read_optional(each / "config.json") for each in (folder, *model))
    definition, settings = read_vocab_and_merges(folder, settings, next(filter(None, configs), {}))
    with _blaming(f"{folder / 'vocab.json'} with merges.txt"):
        backend = TokenizerJson(json.dumps(definition))
        backend, conflicts = with_added_tokens(backend, folder, settings, None)
        if conflicts:
            raise ModelError(f"{conflicts[0]}. Correct it, or download the model again.")
        if processor := post_processor(backend, settings):
            definition = backend.definition() | {"post_processor": processor}
            backend = TokenizerJson(json.dumps(definition))
    return backend, settings


@contextmanager
def _blaming(files: str) -> Iterator[None]:
    """The library raises plain `Exception`, and some damaged files make its Rust code panic."""
    try:
        yield
    except BaseException as error:
        is_fault = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, ModelError) or not is_fault:
            raise
        raise ModelError(
            f"{files} is not a usable tokenizer: {error}. Download the model again, "
            "or name another source with tokenizer=."
        ) from error
