"""Results as lines of JSON, and a file of them that only grows.

Each record starts with its row's index and a key: a digest of the settings, then one of the row.
So a line that starts otherwise is not ours.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from kvdecode.cli.batch.cells import json_line
from kvdecode.cli.batch.identity import JobIdentity, row_digest, row_key
from kvdecode.cli.batch.rows import InputRow
from kvdecode.results import Completion

_INDEX, _KEY = b'{"index": ', b', "key": "'
_START = re.compile(rb'\{"index": (\d{1,18}), "key": "(\w+)-(\w+)"')
_LONGEST_START = 100


class ForeignLineError(Exception):
    """Its argument is the line's number."""


@dataclass(frozen=True)
class Finished:
    """A record that holds a completion."""

    line: int
    offset: int
    data: bytes
    index: int
    settings: str
    row: str
    tokens: int
    is_cut: bool


def encode(
    row: InputRow, result: Completion | Exception, identity: JobIdentity, output: object = None
) -> bytes:
    """`output` is the row's line of an OpenAI Batch file."""
    if isinstance(result, Completion):
        fields, tokens = _fields(result), result.prompt_tokens + len(result.token_ids)
    else:
        fields, tokens = {"line": row.line, "error": reason(result)}, 0
    key = f"{identity.for_length(tokens)}-{row_key(row)}"
    record: dict[str, object] = {"index": row.index, "key": key}
    record |= {} if row.id is None else {"id": row.id}
    return json_line(record | fields | ({} if output is None else {"output": output}))


def answers(record: dict[str, Any], row: InputRow) -> bool:
    return f"-{row_digest(row)}" in record["key"]


def reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def renumbered(data: bytes, index: int) -> bytes:
    return b"%b%d%b\n" % (_INDEX, index, data[data.index(_KEY) :].rstrip())


class RecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: FileIO = path.open("a+b", buffering=0)
        self._reader = os.fdopen(self.file.fileno(), "rb", closefd=False)

    def finished(self) -> Iterator[Finished]:
        """Failed rows are passed over, and so is a last line that was cut short."""
        self._reader.seek(0)
        line = offset = 0
        while data := self._reader.readline(_LONGEST_START):
            line += 1
            if (start := _START.match(data)) is None:
                if self._reader.peek() or not _is_cut_start(data):
                    raise ForeignLineError(line)
                return
            data += b"" if data.endswith(b"\n") else self._reader.readline()
            try:
                record = json.loads(data)
                if "error" not in record:
                    tokens = int(record["prompt_tokens"]) + len(record["token_ids"])
                    settings, row = start[2].decode(), start[3].decode()
                    index, is_cut = int(start[1]), record.get("finish_reason") == "length"
                    yield Finished(line, offset, data, index, settings, row, tokens, is_cut)
            except (ValueError, KeyError, TypeError, RecursionError):
                if data.endswith(b"\n"):
                    raise ForeignLineError(line) from None
            offset += len(data)

    def records(self) -> Iterator[dict[str, Any]]:
        """All of a file that is whole."""
        with os.fdopen(self.file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            yield from map(json.loads, reader)

    def read(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)

    def cut(self, size: int) -> None:
        """Keep so many bytes, which end a record."""
        if size != self.file.seek(0, os.SEEK_END):
            self.file.truncate(size)
        if size and self.read(size - 1, 1) != b"\n":
            self.append(b"\n")

    def append(self, data: bytes) -> int:
        """Returns where it starts."""
        offset = self.file.seek(0, os.SEEK_END)
        while data:
            data = data[self.file.write(data) :]
        return offset

    def close(self) -> None:
        self._reader.close()
        self.file.close()


def _is_cut_start(data: bytes) -> bool:
    blank = re.sub(rb"^(.{%d})\d+" % len(_INDEX), rb"\g<1>0", data)
    start = _INDEX + b"0" + _KEY
    return start.startswith(blank[: len(start)]) and not blank.endswith(b"\n")


def _fields(completion: Completion) -> dict[str, Any]:
    """Timings and cache hits are left out, because they differ from run to run."""
    names = ("text", "token_ids", "finish_reason", "prompt_tokens")
    fields = {name: getattr(completion, name) for name in names}
    if completion.content != completion.text or completion.reasoning or completion.tool_calls:
        fields["message"] = completion.message
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(completion, name)) is not None:
            fields[name] = [asdict(entry) for entry in entries]
    return fields
