"""Digests of all that can change a result: one for the run, and one for each row."""

import hashlib
import json
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from kvdecode.cli.batch.rows import Defaults, InputRow

if TYPE_CHECKING:
    from kvdecode.llm import LLM

_FORMAT = 3
"""Raise it when the same files and settings give other text, as with a new default."""
_WITHOUT_EFFECT = ("cache_salt", "unfollowed")


class JobIdentity:
    """Paths, threads, batch sizes and drafts are not part of it."""

    def __init__(self, llm: "LLM", defaults: Defaults) -> None:
        stats, model, prompts = llm.stats(), llm.engine.identity(), llm.engine.prompts
        text = None
        if prompts.has_text:
            tokenizer = prompts.tokenizer
            parts = tokenizer.backend.definition(), tokenizer.named, tokenizer.templates
            text = json.dumps(parts, sort_keys=True)
        device = stats.device.partition(":")[0]
        self.settings = digest([_FORMAT, model, device, text, prompts.config, defaults], 16)
        self.max_length = stats.max_length

    def for_length(self, length: int) -> str:
        """The limit shapes only a text that reaches it, so it can be raised for a failed row."""
        if length < self.max_length:
            return self.settings
        return digest([self.settings, self.max_length], 16)


def row_digest(row: InputRow) -> str:
    """Of the row as it was parsed, which is how `--format` counts."""
    given = row.fields
    return digest(given if isinstance(given, str) else _effective(given), 24)


def row_key(row: InputRow) -> str:
    """Equal rows that have different seeds must not take each other's records."""
    return f"{row_digest(row)}_{row.repeat}" if row.repeat else row_digest(row)


def digest(value: object, size: int) -> str:
    """Keys keep their order, because that of a schema's properties shapes the text."""
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()[:size]


def _plain(value: Any) -> object:
    """A dataclass is only its fields that are set, so that a new field changes no digest."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if not is_dataclass(value):  # a date, say, among a table's messages
        return str(value)
    values = ((field, getattr(value, field.name)) for field in fields(value))
    return _effective({field.name: each for field, each in values if each != _default(field)})


def _default(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _effective(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in sorted(values) if name not in _WITHOUT_EFFECT}
