"""CSV and TSV, as spreadsheets save them and open them."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from typer import echo

from kvdecode.cli.batch.cells import as_text
from kvdecode.cli.batch.rows import InputRow, RowFormat
from kvdecode.cli.batch.template import Template
from kvdecode.cli.lines import LONGEST
from kvdecode.errors import RequestError
from kvdecode.files import open_text

_HEAD_LINES = 32
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"
"""No text holds it. A table of one column may have any of the others in a cell, unquoted."""
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_QUOTING = 'A cell that holds a quote, a delimiter or a line break goes in quotes, with "" for ".'

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r" *[+-][$€£¥]?[\d.,' \xa0\u202f]*([eE][+-]?\d+)?[%$€£¥]?")


class _Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


class DelimitedTable:
    """It is read through at once, so that a fault is found before any work."""

    def __init__(self, descriptor: int, name: str, template: Template) -> None:
        self._descriptor, self._name = descriptor, name
        self._start = os.lseek(descriptor, 0, os.SEEK_CUR)
        csv.field_size_limit(LONGEST)
        header = self._header = self._find_header(template)
        if not template.fits(header.cells):
            template.bind(list(filter(None, header.cells)), name)
        self.count, unnamed = 0, {i for i, cell in enumerate(header.cells) if not cell}
        for _, cells in self._body():
            self.count += 1
            unnamed -= {i for i in unnamed if i < len(cells) and cells[i].strip()}
        self._places = [i for i in range(len(header.cells)) if i not in unnamed]
        self.columns = [header.cells[i] or f"column_{i + 1}" for i in self._places]
        if header.line > 1:
            echo(f"The header of {name} is line {header.line}.", err=True)

    def rows(self, _wanted: Sequence[str]) -> Iterator[InputRow]:
        for index, (line, cells) in enumerate(self._body()):
            values = (cells[i] for i in self._places)
            yield InputRow(index, line, dict(zip(self.columns, values, strict=True)))

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        os.lseek(self._descriptor, self._start, os.SEEK_SET)
        with open_text(self._descriptor, self._name, RequestError) as text:
            yield text

    def _find_header(self, template: Template) -> _Header:
        """The first row that has the template's columns, by whichever delimiter shows them."""
        with self._text() as text:
            head = list(islice(text, _HEAD_LINES))
        delimiters = _DELIMITERS
        if head and (declared := _DECLARED.fullmatch(head[0])):
            delimiters, head[0] = declared[1], "\n"
        rows = [
            _Header(delimiter, line, [cell.strip() for cell in cells])
            for delimiter in delimiters
            for line, cells in self._parsed(head, delimiter, 1, strict=False)
        ]
        if not rows:
            raise RequestError(f"{self._name} is empty. It needs a header that names its columns.")
        rows.sort(key=lambda row: (row.line, -row.width, -len(row.cells)))
        if not (fitting := [row for row in rows if template.fits(row.cells)]):
            return _likeliest(rows)
        header = fitting[0]
        above = [r for r in rows if r.line < header.line and r.delimiter == header.delimiter]
        # A title is narrower than the header, or is set apart from it.
        rivals = [row for row in fitting if row.width > header.width]
        if above and above[-1].line == header.line - 1:
            rivals += [row for row in above if row.width >= header.width]
        if rivals:
            first, second = sorted([header.line, rivals[0].line])
            raise RequestError(
                f"In {self._name}, line {first} or line {second} could be the header, and line "
                f"{header.line} has {template.names[0]!r:.80}. Delete what is above the header, "
                "or check the column's name."
            )
        return header._replace(delimiter=_NO_DELIMITER) if len(header.cells) == 1 else header

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        """Rows agree in length, since a stray delimiter would move cells to other columns."""
        delimiter, start, names = self._header
        named, first = max(i for i, name in enumerate(names, 1) if name), None
        with self._text() as text:
            rows = self._parsed(islice(text, start - 1, None), delimiter, start, strict=True)
            for line, cells in islice(rows, 1, None):
                first = first or (line, len(cells))
                if len(cells) < named or "".join(cells[len(names) :]).strip():
                    raise self._ragged(line, len(cells), f"the header has {len(names)}")
                if len(cells) != first[1]:
                    raise self._ragged(line, len(cells), f"line {first[0]} has {first[1]}")
                yield line, cells

    def _parsed(
        self, lines: Iterable[str], delimiter: str, start: int, *, strict: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with the line that it starts on."""
        reader, line = csv.reader(lines, delimiter=delimiter, strict=strict), start
        try:
            for cells in reader:
                if "".join(cells).strip(" \t\n\xa0\x1a"):
                    yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            fault = "a quote that is not closed at the end of its cell"
            if "limit" in str(error):
                fault = f"an unclosed quote, or a cell of over {LONGEST:,} characters"
            raise RequestError(
                f"In {self._name}, the row at line {line} has {fault}. {_QUOTING}"
            ) from None

    def _ragged(self, line: int, count: int, other: str) -> RequestError:
        cells = "1 cell" if count == 1 else f"{count} cells"
        return RequestError(
            f"{self._name} has ragged rows: line {line} has {cells}, but {other}. {_QUOTING}"
        )


def _likeliest(rows: list[_Header]) -> _Header:
    """To list its columns: the first row that is as long as most are, and is no padded title."""
    lengths = [(row.delimiter, len(row.cells)) for row in rows]
    usual = max(lengths, key=lambda each: (each[1] > 1) * lengths.count(each))
    alike = [row for row, length in zip(rows, lengths, strict=True) if length == usual]
    if 2 * len(alike) < len({row.line for row in rows}):
        return rows[0]
    return next((row for row in alike if row.width > 1), alike[0])


def write(
    path: Path, format: RowFormat, columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    # Without a byte order mark, Excel reads it in the system's code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, csv.excel_tab if format is RowFormat.TSV else csv.excel)
        writer.writerows(map(_inert, row) for row in chain([columns], rows))


def _inert(value: object) -> str:
    """A spreadsheet would run what starts like a formula."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
