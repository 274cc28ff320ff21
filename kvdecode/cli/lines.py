"""The lines of a text file or a pipe, however it was saved."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from kvdecode.errors import RequestError

LONGEST = 1 << 24
"""In characters. A longer line is never held whole."""
_HEAD_BYTES = 1 << 20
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


def read_lines(descriptor: int) -> Iterator[Line]:
    """The lines that are not blank, from UTF-8, UTF-16 or UTF-32, each as soon as it arrives."""
    source = io.BufferedReader(io.FileIO(descriptor, closefd=False), _HEAD_BYTES)
    head = source.peek()
    encoding = json.detect_encoding(head)
    start = head.decode(encoding, "ignore")
    ending = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
    with io.TextIOWrapper(source, encoding, __name__, newline=ending) as file:
        for number, raw in enumerate(iter(lambda: file.readline(LONGEST + 2), ""), 1):
            rest = raw
            while len(rest) == LONGEST + 2 and not rest.endswith(ending):
                rest = file.readline(LONGEST + 2)
            if rest is not raw:
                yield Line(number, raw)
            elif not _BLANK.fullmatch(raw):
                # Files that were joined together have a BOM on more than the first line.
                yield Line(number, raw.rstrip("\r\n").lstrip("\ufeff"))
