"""Reading a text that is still being written.

Each method is a coroutine that waits when there is no character, so how the text is cut cannot
matter.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

SPACE = " \t\r\n"
_LONGEST_WORD = 1024


class MalformedError(ValueError):
    """The text is not what it began as."""


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        """What has not been taken."""
        self.at = 0
        """How far into that it has read."""
        self.ended = ended

    def take(self) -> str:
        taken, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return taken

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the text."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def next(self) -> Reading[str]:
        if not (character := (yield from self.peek())):
            raise MalformedError
        self.at += 1
        return character

    def space(self, characters: str = SPACE) -> Reading[str]:
        """Read any space, and peek at what follows."""
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1
        return character

    def skip(self, literal: str) -> Reading[bool]:
        """Read any space and then `literal`, whose own outer space is optional, or else nothing."""
        start = self.at
        if literal := literal.strip():
            yield from self.space()
        for character in literal:
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def skip_any(self, literals: tuple[str, ...]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.skip(literal)):
                return True
        return False

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.skip(literal)):
            raise MalformedError

    def until(self, mark: str) -> Reading[str]:
        """Read through `mark`, and give what came before it."""
        start = searched = self.at
        while (end := self.text.find(mark, searched)) < 0:
            if self.ended:
                raise MalformedError
            searched = max(start, len(self.text) - len(mark))
            yield
        self.at = end + len(mark)
        return self.text[start:end]

    def word(self, allowed: re.Pattern[str]) -> Reading[str]:
        """Read any space, and then one or more characters that are `allowed`."""
        yield from self.space()
        start = self.at
        while allowed.match((yield from self.peek())) and self.at - start < _LONGEST_WORD:
            self.at += 1
        if self.at == start:
            raise MalformedError
        return self.text[start : self.at]


def read_whole(text: str, read: Callable[[Scanner], Reading[T]]) -> T:
    """What `read` makes of a finished text, which must hold nothing more."""
    scanner = Scanner(text, ended=True)
    try:
        next(read(scanner))
    except StopIteration as finished:
        if not scanner.text[scanner.at :].strip():
            result: T = finished.value
            return result
    raise MalformedError
