"""From the lines of the input to requests. A bad line becomes a row that holds its error."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

from kvdecode.cli.lines import Line
from kvdecode.errors import RequestError
from kvdecode.params import CHAT_KEYWORDS, CONSTRAINTS, Prompt, SamplingParams, combine

_SNIFFED_LINES = 32
_DEEPEST = 64
_WORKBOOKS = ("xlsx", "xlsm", "xlsb", "xls", "ods", "numbers")


class RowFormat(StrEnum):
    AUTO = "auto"
    JSONL = "jsonl"
    TEXT = "text"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"


TABLES = (RowFormat.CSV, RowFormat.TSV, RowFormat.PARQUET)


@dataclass(frozen=True)
class Defaults:
    """What the command line says about every row."""

    params: SamplingParams
    chat: bool
    system: str | None


@dataclass(frozen=True)
class InputRow:
    index: int
    line: int
    content: dict[str, Any] | str
    """Its fields, or the line itself if that cannot be parsed."""
    error: RequestError | None = None
    repeat: int = 0
    """Under `--seed`, how many rows before it are equal to it."""
    seed: int | None = None
    """Its share of `--seed`."""

    @property
    def cells(self) -> dict[str, Any]:
        return self.content if isinstance(self.content, dict) else {}

    @property
    def id(self) -> object:
        return self.cells.get("id")

    @property
    def fields(self) -> dict[str, Any] | str:
        """The content, without what a data frame may have added to it."""
        if isinstance(self.content, str):
            return self.content
        return {name: _whole(value) for name, value in self.content.items() if value is not None}

    def request(self, defaults: Defaults) -> tuple[Prompt, SamplingParams, dict[str, Any]]:
        """The arguments of `Engine.submit`."""
        if isinstance(fields := self.fields, str):
            raise RequestError(str(self.error))
        fields.pop("id", None)
        prompt = _prompt(fields.pop("prompt", None), fields.pop("messages", None), defaults)
        template = {name: fields.pop(name, None) for name in CHAT_KEYWORDS}
        if isinstance(bias := fields.get("logit_bias"), dict):
            fields["logit_bias"] = {_token_id(token): value for token, value in bias.items()}
        if not fields.keys().isdisjoint(CONSTRAINTS):  # It replaces the command's, of any kind.
            fields = dict.fromkeys(CONSTRAINTS) | fields
        if self.seed is not None:
            fields.setdefault("seed", self.seed)
        params = combine(defaults.params, fields)
        if params.ignore_eos and params.overflow == "shift" and params.max_tokens is None:
            raise RequestError(
                "With ignore_eos and overflow=shift it may never end. Set max_tokens."
            )
        return prompt, params, template


def table_format(name: str) -> RowFormat | None:
    """By a file's suffix."""
    suffix = PurePath(name).suffix.lower().removeprefix(".")
    if suffix in _WORKBOOKS:
        raise RequestError(
            f"{name} names a workbook, and .{suffix} is neither read nor written. Use a .csv file, "
            "which a spreadsheet opens, and saves as CSV UTF-8."
        )
    return RowFormat(suffix) if suffix in TABLES else None


def read_rows(
    lines: Iterator[Line], name: str, format: RowFormat, *, is_data: bool = False
) -> Iterator[InputRow]:
    """With `is_data`, no field has a meaning, and a number keeps all its digits."""
    if format is RowFormat.AUTO:
        head = list(islice(lines, _SNIFFED_LINES))
        format, lines = _detect(head, name), chain(head, lines)
    return (_row(index, line, format, is_data) for index, line in enumerate(lines))


def _detect(head: list[Line], name: str) -> RowFormat:
    suffix = PurePath(name).suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        if head and head[0].raw.strip() == "[":
            raise RequestError(
                f"{name} is one JSON array, not JSON Lines. Convert it, as with: jq -c '.[]'"
            )
        return RowFormat.JSONL
    objects = [line for line in head if _row(0, line, RowFormat.JSONL, True).error is None]
    if not objects:
        if head and suffix in (".json", ".gz", ".zip"):
            raise RequestError(
                f"{name} is not JSON Lines, and its name says that it is not plain text. Write "
                "one JSON object a line, or pass --format text if each line is a prompt."
            )
        return RowFormat.TEXT
    if suffix != ".txt" and all(line.raw.lstrip().startswith("{") for line in head):
        return RowFormat.JSONL
    raise RequestError(
        f"{name} could be JSON Lines or a prompt a line: line {objects[0].number} is a JSON "
        "object. Pass --format jsonl or --format text."
    )


def _row(index: int, line: Line, format: RowFormat, is_data: bool) -> InputRow:
    try:
        text = line.text()
        fields = _parse(text, is_data) if format is RowFormat.JSONL else {"prompt": text}
        return InputRow(index, line.number, fields)
    except RequestError as error:
        return InputRow(index, line.number, line.raw, error)


def _parse(text: str, is_data: bool) -> dict[str, Any]:
    try:
        fields = json.loads(
            text, object_pairs_hook=_unique, parse_float=_exact if is_data else None
        )
    except json.JSONDecodeError as error:
        raise RequestError(f"This is not JSON, at column {error.pos + 1}: {error.msg}.") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise RequestError(f"This JSON cannot be used: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError('A row is a JSON object, such as {"prompt": "Hello"}.')
    _check_depth(fields, _DEEPEST)
    try:
        json.dumps(None if is_data else fields.get("id"), allow_nan=False)
    except ValueError:
        raise RequestError("The id is NaN or infinite. Make it a string.") from None
    return fields


def _exact(text: str) -> float | Decimal:
    near, exact = float(text), Decimal(text)
    return near if exact in (Decimal(repr(near)), Decimal(f"{near:.17g}")) else exact


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"it has {name!r:.60} more than once")
    return fields


def _check_depth(value: object, room: int) -> None:
    """What parsed just within the recursion limit would exceed it later, outside its own row."""
    if isinstance(value, dict | list):
        if not room:
            raise RequestError(f"This JSON is nested over {_DEEPEST} deep.")
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, room - 1)


def _prompt(prompt: Any, messages: Any, defaults: Defaults) -> Prompt:
    if (prompt is None) == (messages is None):
        raise RequestError(
            'A row needs exactly one of "prompt" and "messages", unless --prompt makes it.'
        )
    if defaults.chat and isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
    if messages is None:
        if not isinstance(prompt, str | list):
            raise RequestError(f'"prompt" must be text or a list of token ids, not {prompt!r:.60}.')
        return prompt
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise RequestError('"messages" must be a list of objects, each with a role and content.')
    if defaults.system is not None and messages[0].get("role") != "system":
        return [{"role": "system", "content": defaults.system}, *messages]
    return messages


def _whole(value: Any) -> Any:
    """Data frames write 3 as 3.0 in a column that has gaps."""
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise RequestError(f"logit_bias has the key {key!r:.60}, not a token id.") from None
