"""The input, in any format, as the requests to run and the columns to copy."""

import os
import shutil
import stat
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from kvdecode.cli import lines
from kvdecode.cli.batch.delimited import DelimitedTable
from kvdecode.cli.batch.rows import TABLES, InputRow, RowFormat, read_rows, table_format
from kvdecode.cli.batch.template import Template
from kvdecode.errors import RequestError

_PEEKED_ROWS = 32


class InputTable(Protocol):
    columns: list[str]
    count: int

    def rows(self, wanted: Sequence[str], /) -> Iterator[InputRow]:
        """From the start. Their content is their cells, of the wanted columns at least."""


class InputFile:
    """It has a `table` if its columns are needed: for the prompts, or if `copies`."""

    def __init__(
        self, name: str, format: RowFormat, prompt: str | None, stack: ExitStack, *, copies: bool
    ) -> None:
        self.name = name
        self.table: InputTable | None = None
        self.count: int | None = None
        if format is RowFormat.AUTO:
            format = table_format(name) or format
        self.unit = "row" if format is RowFormat.PARQUET else "line"
        self.template = Template(prompt) if prompt is not None or format in TABLES else None
        descriptor = _open(name, stack)
        self.stat = os.fstat(descriptor)
        is_file = stat.S_ISREG(self.stat.st_mode)
        if self.template or copies:
            descriptor = descriptor if is_file else _spooled(descriptor, stack)
            table = self.table = self._table(descriptor, format)
            self.count = table.count
            rows: Iterator[InputRow] = map(self.request, table.rows(self.wanted))
        else:
            self.count = _count(descriptor, name) if is_file else None
            rows = read_rows(lines.read_lines(descriptor, name), name, format)
        head = _head(rows)
        self.rows: Iterator[InputRow] = chain(head, rows)
        self.is_openai = any({"custom_id", "body"} <= row.cells.keys() for row in head)

    @property
    def wanted(self) -> list[str]:
        """The columns that the prompts are made from."""
        return sorted({*self.template.columns.values()}) if self.template else []

    def request(self, row: InputRow) -> InputRow:
        """For a row of the table."""
        return self.template.fill(row) if self.template else row

    def _table(self, descriptor: int, format: RowFormat) -> InputTable:
        table: InputTable
        if format is RowFormat.PARQUET:
            from kvdecode.cli.batch.parquet import ParquetTable

            table = ParquetTable(descriptor, self.name)
        elif self.template and format in TABLES:
            table = DelimitedTable(descriptor, self.name, self.template)
        else:
            table = LinesTable(descriptor, self.name, format, is_data=self.template is not None)
        if twice := [name for name, count in Counter(table.columns).items() if count > 1]:
            raise RequestError(
                f"{self.name} has duplicate columns called {twice[0]!r:.80}. Rename all but one."
            )
        if self.template and (table.columns or table.count):
            self.template.bind(table.columns, self.name)
        return table


class LinesTable:
    """JSON Lines or text. Its columns are the fields of all its rows, as they first appear."""

    def __init__(self, descriptor: int, name: str, format: RowFormat, *, is_data: bool) -> None:
        self._descriptor, self._name, self._format = descriptor, name, format
        self._is_data = is_data
        self._start = os.lseek(descriptor, 0, os.SEEK_CUR)
        self.count = 0
        kinds: defaultdict[str, set[str]] = defaultdict(set)
        for row in self.rows(()):
            self.count += 1
            for column, value in row.cells.items():
                kinds[column].update(() if value is None else [_kind(value)])
        self.columns = list(kinds)
        self.types = {column: _type(found) for column, found in kinds.items()}
        """Arrow's name for the type that holds all of a column's values exactly."""

    def rows(self, _wanted: Sequence[str]) -> Iterator[InputRow]:
        os.lseek(self._descriptor, self._start, os.SEEK_SET)
        found = lines.read_lines(self._descriptor, self._name)
        return read_rows(found, self._name, self._format, is_data=self._is_data)


def _head(rows: Iterator[InputRow]) -> list[InputRow]:
    """Up to the first row that can be parsed, so as not to wait for more of a pipe."""
    head = []
    for row in islice(rows, _PEEKED_ROWS):
        head.append(row)
        if row.error is None:
            break
    return head


def _kind(value: object) -> str:
    if type(value) is int:
        return "exact" if abs(value) <= 2**53 else "int64" if abs(value) < 2**63 else "string"
    return "bool" if type(value) is bool else "double" if type(value) is float else "string"


def _type(kinds: set[str]) -> str:
    """An `exact` integer fits either type of number."""
    holders = {"bool": {"bool"}, "int64": {"exact", "int64"}, "double": {"exact", "double"}}
    return next((name for name, held in holders.items() if kinds and kinds <= held), "string")


def _open(name: str, stack: ExitStack) -> int:
    if name == "-":
        return lines.stdin()
    try:
        return stack.enter_context(Path(name).open("rb")).fileno()
    except OSError as error:
        raise RequestError(f"The input {name} cannot be read: {error.strerror}.") from None


def _spooled(descriptor: int, stack: ExitStack) -> int:
    """A pipe cannot be read twice."""
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with os.fdopen(descriptor, "rb", closefd=False) as pipe:
        shutil.copyfileobj(pipe, copy)
    copy.flush()
    os.lseek(copy.fileno(), 0, os.SEEK_SET)
    return copy.fileno()


def _count(descriptor: int, name: str) -> int:
    start = os.lseek(descriptor, 0, os.SEEK_CUR)
    total = sum(1 for _ in lines.read_lines(descriptor, name))
    os.lseek(descriptor, start, os.SEEK_SET)
    return total
