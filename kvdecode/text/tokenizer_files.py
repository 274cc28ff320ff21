"""From the files in a model's folder to a tokenizer that is ready to run."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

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
        size = config.get("vocab_size")
        conflicts: list[str] = []
        with _blaming(str(path)):
            backend = TokenizerJson(read_text(path))
            backend = with_added_tokens(
                backend, folder, settings, conflicts.append, size if type(size) is int else None
            )
        if conflicts:
            more = f" ({len(conflicts) - 1} more differ)" if conflicts[1:] else ""
            warnings.warn(f"{conflicts[0]}{more}. tokenizer.json is followed.", stacklevel=2)
        return backend, settings

    configs = (read_optional(each / "config.json") for each in (folder, *model))
    definition, settings = read_vocab_and_merges(folder, settings, next(filter(None, configs), {}))
    with _blaming(f"{folder / 'vocab.json'} with merges.txt"):
        backend = TokenizerJson(json.dumps(definition))
        backend = with_added_tokens(backend, folder, settings, _refuse, None)
        if processor := post_processor(backend, settings):
            definition = backend.definition() | {"post_processor": processor}
            backend = TokenizerJson(json.dumps(definition))
    return backend, settings


def _refuse(conflict: str) -> NoReturn:
    raise ModelError(f"{conflict}. Correct it, or download the model again.")


@contextmanager
def _blaming(files: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The library raises plain `Exception`.
        raise ModelError(
            f"{files} is not a usable tokenizer: {error}. Download the model again, "
            "or name another source with tokenizer=."
        ) from error
