"""The lines of a text file or a pipe, however it was saved."""

import codecs
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from kvdecode.errors import RequestError
from kvdecode.files import open_text

LONGEST = 1 << 24
"""In characters. A longer line is never held whole."""
_BLANK = re.compile(r"[\s\ufeff\x1a]*")

# No valid text decodes to a surrogate. Unlike "surrogateescape", this also works for UTF-16.
_UNDECODABLE = "\udcff"
codecs.register_error(__name__, lambda error: (_UNDECODABLE, error.end))


@dataclass(frozen=True)
class Line:
    number: int
    raw: str

    def text(self) -> str:
        """The line without its ending. One that cannot be used raises."""
        if len(self.raw) > LONGEST:
            raise RequestError(f"The line has over {LONGEST:,} characters. Split or shorten it.")
        if (column := self.raw.find(_UNDECODABLE) + 1) > 0:
            raise RequestError(f"The bytes at column {column} are not text. Save it as UTF-8.")
        return self.raw


def stdin() -> int:
    if sys.stdin is None:
        raise RequestError("stdin is closed. Pipe the text in, or run this on a terminal.")
    return sys.stdin.fileno()


def read_lines(descriptor: int, name: str) -> Iterator[Line]:
    """The lines that are not blank, each as soon as it arrives."""
    with open_text(descriptor, name, RequestError, errors=__name__) as file:
        for number, raw in enumerate(iter(lambda: file.readline(LONGEST + 2), ""), 1):
            rest = raw
            while len(rest) == LONGEST + 2 and not rest.endswith("\n"):
                rest = file.readline(LONGEST + 2)
            if rest is not raw:
                yield Line(number, raw)
            elif not _BLANK.fullmatch(raw):
                # Files that were joined together have a BOM on more than the first line.
                yield Line(number, raw.removesuffix("\n").lstrip("\ufeff"))
