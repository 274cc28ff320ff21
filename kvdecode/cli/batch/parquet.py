"""Parquet, a batch of rows at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from kvdecode.cli.batch.cells import as_text
from kvdecode.cli.batch.rows import InputRow
from kvdecode.errors import RequestError
from kvdecode.integrations.extras import needs

with needs("parquet"):
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]

_BATCH = 4096
_BUFFER = 1 << 20


class ParquetTable:
    def __init__(self, descriptor: int, name: str) -> None:
        self._name = name
        file = os.fdopen(descriptor, "rb", buffering=0, closefd=False)
        try:
            # Otherwise it holds a whole row group, which may be the whole file.
            self._file = pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(error) from None
        self.schema = self._file.schema_arrow
        self.columns: list[str] = self.schema.names
        self.count: int = self._file.metadata.num_rows

    def rows(self, wanted: Sequence[str]) -> Iterator[InputRow]:
        """A row's line is its number, from 1."""
        rows = (row for batch in self.batches(wanted) for row in _plain(batch))
        try:
            yield from (InputRow(index, index + 1, row) for index, row in enumerate(rows))
        except RequestError:
            raise
        except (ValueError, OverflowError) as error:  # as for a date that Python cannot hold
            raise self._unreadable(error) from None

    def batches(self, wanted: Sequence[str] | None = None) -> Iterator[Any]:
        try:
            yield from self._file.iter_batches(_BATCH, columns=wanted, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> RequestError:
        return RequestError(f"{self._name} cannot be read as Parquet: {error}")


def _plain(batch: Any) -> Iterator[dict[str, Any]]:
    """A float32 goes by way of its shortest text, or 0.1 would be 0.10000000149011612."""
    columns = [
        (each.cast(pa.string()).cast(pa.float64()) if each.type == pa.float32() else each)
        for each in batch.columns
    ]
    names, values = batch.schema.names, [column.to_pylist() for column in columns]
    return (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))


def write(path: Path, types: Mapping[str, str], rows: Iterator[Sequence[object]]) -> None:
    """`types` has Arrow's name for the type of each column."""
    schema = pa.schema(list(types.items()))
    with pq.ParquetWriter(path, schema) as writer:
        while batch := list(islice(rows, _BATCH)):
            writer.write_batch(pa.record_batch(_arrays(batch, schema), schema))


def extend(
    path: Path, table: ParquetTable, columns: Sequence[str], rows: Iterator[Sequence[object]]
) -> None:
    """Copy a table as it is, under the first of `columns`. `rows` has the text of the others."""
    copied = [field.with_name(name) for field, name in zip(table.schema, columns, strict=False)]
    added = pa.schema([(name, "string") for name in columns[len(copied) :]])
    # What pandas notes there goes by the columns' names.
    notes = table.schema.metadata if columns[: len(copied)] == table.columns else None
    schema = pa.schema([*copied, *added], notes)
    with pq.ParquetWriter(path, schema) as writer:
        for batch in table.batches():
            arrays = _arrays(list(islice(rows, len(batch))), added)
            writer.write_batch(pa.record_batch([*batch.columns, *arrays], schema))


def _arrays(rows: list[Sequence[object]], schema: Any) -> list[Any]:
    return [
        pa.array([_text(row[i]) if type_ == pa.string() else row[i] for row in rows], type_)
        for i, type_ in enumerate(schema.types)
    ]


def _text(value: object) -> bytes | None:
    return None if value is None else as_text(value).encode(errors="backslashreplace")
