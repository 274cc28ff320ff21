"""An `OUT` that cannot grow a row at a time. It is written whole, from records kept beside it.

A hidden file has the digests of what was written, since a table has no place for a mark of ours.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from kvdecode.cli.batch.identity import JobIdentity
from kvdecode.cli.batch.output import Output, beside, check_target
from kvdecode.cli.batch.rows import InputRow
from kvdecode.errors import RequestError
from kvdecode.files.atomic import atomic_file


class Journal(Output):
    def __init__(self, name: str, source: os.stat_result) -> None:
        check_target(name, source)
        super().__init__(f"{name}.journal", source)
        self._target = Path(name)
        self._written = beside(self._target, "written")
        self._check_ours()
        if self._target.exists() and not self.path.exists():
            self.path.touch(stat.S_IMODE(self._target.stat().st_mode) | stat.S_IWUSR)

    def resume(
        self, rows: Iterator[InputRow], identity: JobIdentity, *, prunes: bool = False
    ) -> Iterator[InputRow]:
        """Once its results have been moved or deleted, the journal holds nobody to its job."""
        is_free = self._written.exists() and not self._target.exists()
        rows = super().resume(rows, identity, prunes=prunes or is_free)
        if is_free:
            self._written.unlink()
        return rows

    def publish(self, write: Callable[[Path], None]) -> None:
        with self._writing(self._target), atomic_file(self._target) as temporary:
            temporary.parent.chmod(0o700)
            write(temporary)
            self._check_ours()
            with self._written.open("a") as digests:
                print(f"\n{_digest(temporary)}", file=digests, flush=True)
                os.fsync(digests.fileno())
            mode = self._target.stat().st_mode if self._target.exists() else None
        if mode is not None:
            self._target.chmod(stat.S_IMODE(mode))

    def _check_ours(self) -> None:
        if not self._target.exists() or not self._target.stat().st_size:
            return
        has_history = self._written.exists() and self.path.exists()
        if not (has_history and _digest(self._target) in self._written.read_text().split()):
            raise RequestError(
                f"{self._target} exists, and is not as a run with the journal {self.path} left "
                "it. It is unchanged. Name another file, or move it away and run the command "
                "again, which keeps any rows that are done."
            )

    def _refusal(self, reason: str, cure: str = "") -> RequestError:
        if not self._target.exists():
            return super()._refusal(reason, cure)
        return RequestError(
            f"{self._target} has other results, says {self.path}: {reason}. Both are unchanged. "
            f"Name another file, or move or delete {self._target} and run the command again, "
            "which keeps the replies that still apply."
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
