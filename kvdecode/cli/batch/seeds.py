"""Equal rows, told apart so that one `--seed` gives each its own sample."""

import sqlite3
from collections.abc import Iterator
from dataclasses import replace

from kvdecode.cli.batch.identity import digest, row_digest
from kvdecode.cli.batch.rows import InputRow
from kvdecode.errors import RequestError


class DiskCounter:
    """Counts in a temporary database, so that memory does not grow with the input."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (key PRIMARY KEY, count) WITHOUT ROWID")

    def add(self, key: str) -> int:
        """Returns how often it was added before."""
        run = self._database.execute
        try:
            (count,) = run("SELECT count FROM seen WHERE key = ?", [key]).fetchone() or (0,)
            run("REPLACE INTO seen VALUES (?, ?)", [key, count + 1])
        except sqlite3.OperationalError as error:
            raise RequestError(
                f"A temporary file, in TMPDIR, TMP or /var/tmp, cannot be written: {error}."
            ) from None
        return int(count)

    def close(self) -> None:
        self._database.close()


def seeded(rows: Iterator[InputRow], seed: int, counter: DiskCounter) -> Iterator[InputRow]:
    """A row's seed follows from its content, not its place, so that rows may be added or moved."""
    for row in rows:
        repeat = counter.add(content := row_digest(row))
        yield replace(row, repeat=repeat, seed=int(digest([seed, content, repeat], 15), 16))
