"""The results file, which is also all the state that resuming needs.

Rows after its last finished record are appended to it. Rows before that, which failed or are new,
are first appended to a hidden file beside it. Once they are done, a merge of the two replaces it.
So no moment has a finished row in neither file, or a row twice in the results.
"""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Self

from kvdecode import platforms
from kvdecode.cli.batch import records
from kvdecode.cli.batch.identity import JobIdentity, digest
from kvdecode.cli.batch.matching import Matching
from kvdecode.cli.batch.records import ForeignLineError, RecordFile
from kvdecode.cli.batch.rows import InputRow
from kvdecode.errors import RequestError
from kvdecode.files.atomic import atomic_file
from kvdecode.results import Completion

_RESULTS, _RETRIED = 0, 1


def check_target(name: str, source: os.stat_result) -> None:
    path = Path(name)
    if name == "-" or (path.exists() and not path.is_file()):
        raise RequestError(f"OUT must be a file, so that a run can resume, and {name} is not.")
    # Some network drives give every file the inode 0.
    if source.st_ino and path.exists() and os.path.samestat(source, path.stat()):
        raise RequestError(f"{name} is also the input. Name another file for the results.")


def beside(path: Path, suffix: str) -> Path:
    """A hidden file, whose name is legal however long the other's is."""
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name[:48]}.{digest(real.name, 8)}.{suffix}")


class Output:
    """Entering it takes the lock. Call `resume` before `write`."""

    def __init__(self, name: str, source: os.stat_result) -> None:
        self.path = Path(name)
        self.rows = self.failures = self.cut = 0
        self.first_failure = ""
        """The number of its line, and the reason."""
        check_target(name, source)
        self._retried = beside(self.path, "retried")
        self._files: dict[int, RecordFile] = {}
        self._held = ExitStack()
        self._gaps = 0

    def __enter__(self) -> Self:
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            results = self._locked(self.path)
            # The run that had the lock may have replaced the file that this one opened.
            while not os.path.samestat(os.fstat(results.file.fileno()), self.path.stat()):
                results = self._locked(self.path)
        self._files[_RESULTS] = results
        return self

    def __exit__(self, kind: object, *_exception: object) -> None:
        with self._held, self._writing():
            if kind is None:
                os.fsync(self._files[_RESULTS].file.fileno())

    def resume(
        self, rows: Iterator[InputRow], identity: JobIdentity, *, prunes: bool = False
    ) -> Iterator[InputRow]:
        """Find each finished record's row, and return the rows that have none.

        With `prunes`, the records of other rows or settings are dropped, not refused.
        """
        self._identity = identity
        with self._writing():
            matching = self._matching = self._held.enter_context(closing(Matching()))
            ends = {_RESULTS: self._read(_RESULTS, prunes)}
            # Without results, it is left over from a file that was deleted to start again.
            if ends[_RESULTS] and self._retried.exists():
                self._open_retried()
                ends[_RETRIED] = self._read(_RETRIED, prunes)
            matching.match(rows)
            if not prunes and (unmatched := matching.unmatched()):
                count, file, line = unmatched
                where = "its line" if file == _RESULTS else f"in {self._retried}, line"
                raise self._refusal(
                    f"{count} of its finished records answer no row of this input, and the first "
                    f"is {where} {line}",
                    "If those rows were changed or removed on purpose, delete their records. ",
                )
            self.rows, self.cut, self._gaps = matching.kept, matching.cut, matching.gaps
            if prunes:
                self._merge()
                self._gaps = self._gaps if self.rows else 0  # With no record, all are appended.
                if self._gaps:
                    self._open_retried()
            elif matching.is_in_place:
                if retried := self._files.pop(_RETRIED, None):
                    retried.close()
                self._retried.unlink(missing_ok=True)
                self._files[_RESULTS].cut(ends[_RESULTS])
            elif self._gaps:
                (self._files.get(_RETRIED) or self._open_retried()).cut(ends.get(_RETRIED, 0))
            else:
                self._merge()
        return chain(matching.gap_rows(), rows)

    def write(self, row: InputRow, result: Completion | Exception, output: object = None) -> None:
        data = records.encode(row, result, self._identity, output)
        with self._writing():
            if self._gaps:
                offset = self._files[_RETRIED].append(data)
                self._matching.place(row.index, _RETRIED, offset, len(data))
                self._gaps -= 1
                if not self._gaps:
                    self._merge()
            else:
                self._files[_RESULTS].append(data)
        if isinstance(result, Exception):
            first = f"{row.line}: {records.reason(result)}"
            self.first_failure = self.first_failure or first
            self.failures += 1
        else:
            self.cut += result.finish_reason == "length"
        self.rows += 1

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each row, in order, once all have been written."""
        return self._files[_RESULTS].records()

    def _locked(self, path: Path) -> RecordFile:
        file = self._held.enter_context(closing(RecordFile(path)))
        # On the file itself, so that it holds under any name and ends with the process.
        if not platforms.try_to_lock(file.file.fileno()):
            self._held.close()
            raise RequestError(
                f"Another run is writing {self.path}. Wait for it, or name another file."
            )
        return file

    def _open_retried(self) -> RecordFile:
        self._retried.touch(self._mode() | stat.S_IWUSR)
        file = self._files[_RETRIED] = self._held.enter_context(closing(RecordFile(self._retried)))
        return file

    def _read(self, number: int, prunes: bool) -> int:
        """Check a file's finished records and offer them to the rows. Returns where they end."""
        file, end = self._files[number], 0
        name = "it" if number == _RESULTS else f"{file.path}, beside it,"
        try:
            for record in file.finished():
                if record.settings == self._identity.for_length(record.tokens):
                    self._matching.add(number, record)
                elif not prunes:
                    raise self._refusal(
                        f"{name} was written with another model, tokenizer or template, with other "
                        "settings, or by a release of kvdecode that gave other text"
                    )
                end = record.offset + len(record.data)
        except ForeignLineError as error:
            reason = f"{name} has a line {error} that is not a record that kvdecode batch wrote"
            raise self._refusal(reason) from None
        return end

    def _merge(self) -> None:
        mode = self._mode()
        with atomic_file(self.path) as temporary:
            merged = self._locked(temporary)  # before it has the name, so that no run slips in
            temporary.parent.chmod(0o700)
            for index, file, offset, size in self._matching.places():
                data = records.renumbered(self._files[file].read(offset, size), index)
                self._matching.move(index, merged.append(data), len(data))
            if platforms.PINS_OPEN_FILES:  # A run that slips in finds all rows; this one ends.
                for opened in (merged, *self._files.values()):
                    opened.close()
        if platforms.PINS_OPEN_FILES:
            merged = self._locked(self.path)
        self.path.chmod(mode)
        self._retried.unlink(missing_ok=True)
        for old in self._files.values():
            old.close()
        self._files = {_RESULTS: merged}

    def _mode(self) -> int:
        return stat.S_IMODE(os.fstat(self._files[_RESULTS].file.fileno()).st_mode)

    def _refusal(self, reason: str, cure: str = "") -> RequestError:
        return RequestError(
            f"{self.path} cannot be resumed: {reason}. It is unchanged. "
            f"{cure}To start again, name another file or delete it."
        )

    @contextmanager
    def _writing(self, path: Path | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fault = f"{path or self.path} cannot be written: {error.strerror or error}"
        except sqlite3.OperationalError as error:
            fault = f"A temporary file, in TMPDIR, TMP or /var/tmp, cannot be written: {error}"
        else:
            return
        raise RequestError(
            f"{fault}. Fix that and run the same command, which keeps the rows that are done."
        )
