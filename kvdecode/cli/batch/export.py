"""The input's columns and the journal's replies, side by side."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from typer import echo

from kvdecode.cli.batch import delimited
from kvdecode.cli.batch.cells import finite, json_line
from kvdecode.cli.batch.output import Output
from kvdecode.cli.batch.records import answers
from kvdecode.cli.batch.rows import RowFormat
from kvdecode.cli.batch.source import InputFile, InputTable, LinesTable
from kvdecode.cli.batch.template import folded
from kvdecode.errors import RequestError

_ALWAYS = ("text", "finish_reason", "error")
_IF_ANY = ("reasoning", "tool_calls", "logprobs", "prompt_logprobs")


class TableWriter:
    def __init__(
        self,
        source: InputFile,
        table: InputTable,
        journal: Output,
        format: RowFormat,
        *,
        has_text: bool,
    ) -> None:
        self._source, self._table, self._journal, self._format = source, table, journal, format
        found = {name for reply in self._replies() for name in _IF_ANY if reply.get(name)}
        self._added = [*_ALWAYS, *(name for name in _IF_ANY if name in found)]
        self._added += [] if has_text else ["token_ids"]
        self._columns = [*self._kept_names(), *self._added]

    def write(self, path: Path) -> None:
        rows = self._rows(self._table.columns)
        if self._format is RowFormat.PARQUET:
            self._write_parquet(path, rows)
        elif self._format is RowFormat.JSONL:
            with path.open("wb") as file:
                for row in rows:
                    file.write(json_line(dict(zip(self._columns, map(finite, row), strict=True))))
        else:
            delimited.write(path, self._format, self._columns, rows)

    def _write_parquet(self, path: Path, rows: Iterator[list[Any]]) -> None:
        from kvdecode.cli.batch import parquet

        if isinstance(table := self._table, parquet.ParquetTable):
            parquet.extend(path, table, self._columns, self._rows([]))
        else:
            types = table.types.values() if isinstance(table, LinesTable) else ()
            parquet.write(path, dict(zip_longest(self._columns, types, fillvalue="string")), rows)

    def _kept_names(self) -> Iterator[str]:
        """Databases ignore letter case, so `Text` gives way too."""
        added = set(map(folded, self._added))
        taken = {*map(folded, self._table.columns), *added}
        for column in self._table.columns:
            name = column
            if folded(column) in added:
                while folded(name) in taken:
                    name = f"input_{name}"
                taken.add(folded(name))
                echo(f"The input's column {column!r} is kept as {name!r}.", err=True)
            yield name

    def _replies(self) -> Iterator[dict[str, Any]]:
        """The records, in which `text` is only the answer of a reply that has parts."""
        for record in self._journal.records():
            if message := record.get("message"):
                calls = [call["function"] for call in message.get("tool_calls", ())]
                record["text"], record["tool_calls"] = message["content"], calls or None
                record["reasoning"] = message.get("reasoning_content")
            yield record

    def _rows(self, copied: Sequence[str]) -> Iterator[list[Any]]:
        rows = self._table.rows(copied or self._source.wanted)
        for row, record in zip_longest(rows, self._replies()):
            if row is None or record is None or not answers(record, self._source.request(row)):
                raise RequestError(
                    f"{self._source.name} changed during the run. Run the command again, which "
                    "keeps the rows that are done."
                )
            if row.error is not None:  # It has no cells to be known by.
                record["error"] = f"Line {row.line}: {row.error}"
            yield [*map(row.cells.get, copied), *map(record.get, self._added)]
