"""Which finished record answers which row, wherever either has moved.

It is kept in a temporary database, so that memory does not grow with the files.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from kvdecode.cli.batch.identity import row_digest, row_key
from kvdecode.cli.batch.records import Finished
from kvdecode.cli.batch.rows import InputRow
from kvdecode.errors import RequestError

_TABLES = """
    CREATE TABLE waiting (row, content UNIQUE, file, offset, size, line, old_index, is_cut);
    CREATE INDEX by_row ON waiting (row);
    CREATE TABLE placed (row_index INTEGER PRIMARY KEY, file, offset, size);
    CREATE TABLE gaps (row);
"""


class Matching:
    """A record's place is the number of its file, its offset and its size."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)
        self._run = self._database.execute
        self._waiting = 0
        self.kept = self.cut = self.gaps = 0
        self.is_in_place = True
        """The first file starts with just these rows' records, in order."""

    def add(self, file: int, record: Finished) -> None:
        """A kill can leave a record in both files, and it counts once."""
        content = hashlib.sha256(record.data).digest()[:16]
        place = file, record.offset, len(record.data)
        values = record.row, content, *place, record.line, record.index, record.is_cut
        self._waiting += self._run(
            "INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values
        ).rowcount

    def match(self, rows: Iterator[InputRow]) -> None:
        """Take rows until each record has one. Those that have no record are the gaps."""
        while self._waiting and (row := next(rows, None)) is not None:
            # Equal rows once shared a seed, and the files of that time have one key for them all.
            found = self._first(row_key(row)) or (row.repeat and self._first(row_digest(row)))
            if not found:
                error = row.error and str(row.error)
                fields = row.index, row.line, row.content, error, row.repeat, row.seed
                self._run("INSERT INTO gaps VALUES (?)", [json.dumps(fields, default=str)])
                self.gaps += 1
                self.is_in_place = False
                continue
            number, file, offset, size, line, index, is_cut = found
            self._run("DELETE FROM waiting WHERE rowid = ?", [number])
            self.place(row.index, file, offset, size)
            self._waiting -= 1
            self.kept += 1
            self.cut += is_cut
            self.is_in_place &= (file, line - 1, index) == (0, row.index, row.index)

    def unmatched(self) -> tuple[int, int, int] | None:
        """How many records answer no row, and the file and the line of the first."""
        first = self._run("SELECT file, line FROM waiting ORDER BY rowid LIMIT 1").fetchone()
        return first and (self._waiting, *first)

    def gap_rows(self) -> Iterator[InputRow]:
        for (fields,) in self._run("SELECT row FROM gaps ORDER BY rowid"):
            index, line, content, error, repeat, seed = json.loads(fields)
            yield InputRow(index, line, content, error and RequestError(error), repeat, seed)

    def place(self, index: int, file: int, offset: int, size: int) -> None:
        self._run("INSERT INTO placed VALUES (?, ?, ?, ?)", [index, file, offset, size])

    def move(self, index: int, offset: int, size: int) -> None:
        """To the first file."""
        change = "UPDATE placed SET file = 0, offset = ?, size = ? WHERE row_index = ?"
        self._run(change, [offset, size, index])

    def places(self) -> Iterator[tuple[int, int, int, int]]:
        """Each after its row's index, and in that order."""
        return self._run("SELECT row_index, file, offset, size FROM placed ORDER BY row_index")

    def close(self) -> None:
        self._database.close()

    def _first(self, key: str) -> Any:
        return self._run(
            "SELECT rowid, file, offset, size, line, old_index, is_cut FROM waiting "
            "WHERE row = ? ORDER BY rowid LIMIT 1",
            [key],
        ).fetchone()
