"""The results file, which is also all the state that resuming needs.

Each record starts with its row's index and a key: a digest of the settings, then one of the row.
So the first bytes of each line are known in advance, and a line that starts otherwise is not ours.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, Self

from kvdecode.cli.batch.rows import Row
from kvdecode.errors import RequestError
from kvdecode.results import Completion

_START = re.compile(rb'\{"index": \d+, "key": "(\w+)-')
# UTF-8 cannot hold a surrogate, and some readers take the others for the end of a line.
_ESCAPED = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Output:
    """Entering it takes the lock. Call `resume` before `write`."""

    def __init__(self, name: str, source: os.stat_result) -> None:
        self._path = Path(name)
        self._settings = ""
        self.rows = self.failures = 0
        self.first_failure = ""
        if name == "-" or (self._path.exists() and not stat.S_ISREG(self._path.stat().st_mode)):
            raise RequestError(f"OUT must be a file, so that a run can resume, and {name} is not.")
        if self._path.exists() and os.path.samestat(source, self._path.stat()):
            raise RequestError(f"{name} is also the input. Name another file for the results.")

    def __enter__(self) -> Self:
        import fcntl  # Windows has none, and the other commands do not need it.

        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b", buffering=0)
        try:
            # On the file itself, so that it holds under any name and ends with the process.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise RequestError(
                f"Another run is writing {self._path}. Wait for it, or name another file."
            ) from None
        return self

    def __exit__(self, kind: object, *_exception: object) -> None:
        with self._file, self._writing():
            if kind is None:
                os.fsync(self._file.fileno())

    def resume(self, rows: Iterator[Row], settings: str) -> Iterator[Row]:
        """Check every record against its row, drop a torn last one, and return the rows left."""
        self._settings = settings
        with os.fdopen(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            while file.peek():
                end = file.tell()
                if (row := next(rows, None)) is None:
                    raise self._refusal(file.readline(100), None)
                wanted = json.dumps(self._start(row)).encode()[:-1]
                # Without a newline, a start that is short was cut by the end of the file.
                if not wanted.startswith(start := file.readline(len(wanted))):
                    raise self._refusal(start, row)
                if not (line := start + file.readline()).endswith(b"\n"):
                    self._file.truncate(end)
                    return chain([row], rows)
                try:
                    self._count(json.loads(line))
                except (ValueError, KeyError):
                    raise self._refusal(b"", row) from None
        return rows

    def write(self, row: Row, result: Completion | Exception) -> None:
        record = self._start(row) | ({} if row.id is None else {"id": row.id})
        if isinstance(result, Completion):
            record |= _fields(result)
        else:
            record |= {"line": row.line, "error": str(result) or type(result).__name__}
        text = json.dumps(record, ensure_ascii=False)
        data = f"{_ESCAPED.sub(lambda found: json.dumps(found[0])[1:-1], text)}\n".encode()
        with self._writing():
            while data:
                data = data[self._file.write(data) :]
        self._count(record)

    def _start(self, row: Row) -> dict[str, Any]:
        return {"index": row.index, "key": f"{self._settings}-{digest(row.content)}"}

    def _count(self, record: dict[str, Any]) -> None:
        if "error" in record:
            first = f"The first is line {record['line']}: {record['error']}"
            self.first_failure = self.first_failure or first
            self.failures += 1
        self.rows += 1

    def _refusal(self, start: bytes, row: Row | None) -> RequestError:
        if (found := _START.match(start)) is None:
            reason = f"its line {self.rows + 1} is not a record that kvdecode batch wrote"
        elif found[1].decode() != self._settings:
            reason = "it was written with another model or other settings"
        elif row is None:
            reason = f"it has more records than the input's {self.rows} rows"
        else:
            reason = f"its line {self.rows + 1} does not answer line {row.line} of this input"
        return RequestError(
            f"{self._path} cannot be resumed: {reason}. It is unchanged. "
            "Name another file, or delete it to start again."
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RequestError(
                f"{self._path} cannot be written: {error.strerror}. Fix that and run the same "
                "command, which keeps the rows that are done."
            ) from None


def _fields(completion: Completion) -> dict[str, Any]:
    """Timings and cache hits are left out, because they differ from run to run."""
    names = ("text", "token_ids", "finish_reason", "prompt_tokens")
    fields = {name: getattr(completion, name) for name in names}
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(completion, name)) is not None:
            fields[name] = [asdict(entry) for entry in entries]
    return fields
