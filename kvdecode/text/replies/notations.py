"""Reading the notations in which models write arguments."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from kvdecode.text.replies.formats import PARAMETER, PARAMETER_END
from kvdecode.text.replies.scanner import MalformedError, Reading, Scanner, T

Quotes: TypeAlias = Sequence[Sequence[str]]
"""Pairs of marks, between which a string has no escapes."""

NAME = re.compile(r"[^\s()\[\]{}<>,=\"']")
_KEY = re.compile(r"[^\n:{}]")
_SCALAR = re.compile(r"[\w.+-]")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00[01][0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))
_DEEPEST = 64


def value(scanner: Scanner, quotes: Quotes = (), depth: int = 0) -> Reading[Any]:
    """A literal of JSON's or of Python's, in which keys need no quotes."""
    if depth > _DEEPEST:
        raise MalformedError
    if (text := (yield from _string(scanner, quotes))) is not None:
        return text
    if (yield from scanner.skip("[")):
        return (yield from items(scanner, "]", lambda: value(scanner, quotes, depth + 1)))
    if (yield from scanner.skip("{")):
        return dict((yield from items(scanner, "}", lambda: _pair(scanner, quotes, depth + 1))))
    word = yield from scanner.word(_SCALAR)
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    if not _NUMBER.fullmatch(word) or math.isinf(float(word)):
        raise MalformedError
    return json.loads(word)


def items(scanner: Scanner, end: str, item: Callable[[], Reading[T]]) -> Reading[list[T]]:
    """Items with commas between them, through `end`."""
    found: list[T] = []
    while not (yield from scanner.skip(end)):
        found.append((yield from item()))
        if not (yield from scanner.skip(",")):
            yield from scanner.expect(end)
            break
    return found


def keywords(scanner: Scanner) -> Reading[dict[str, Any]]:
    """The arguments of a Python call, through its closing parenthesis."""

    def keyword() -> Reading[tuple[str, Any]]:
        key = yield from scanner.word(NAME)
        yield from scanner.expect("=")
        return key, (yield from value(scanner))

    return dict((yield from items(scanner, ")", keyword)))


def parameters(scanner: Scanner) -> Reading[dict[str, str]]:
    """The text of each of Qwen's XML parameters."""
    found = {}
    while (yield from scanner.skip(PARAMETER)):
        key = yield from scanner.until(">")
        text = yield from scanner.until(PARAMETER_END)
        found[key] = text.removeprefix("\n").removesuffix("\n")
    return found


def json_string(scanner: Scanner, longest: int | None = None) -> Reading[str]:
    yield from scanner.expect('"')
    start = scanner.at - 1
    while (character := (yield from scanner.next())) != '"':
        if character == "\\":
            yield from scanner.next()
        if longest is not None and scanner.at - start > longest:
            raise MalformedError
    try:
        text: str = json.loads(scanner.text[start : scanner.at])
        text.encode()
    except ValueError:  # A bad escape, or half of a surrogate pair.
        raise MalformedError from None
    return text


def braces(scanner: Scanner) -> Reading[None]:
    """Read to the brace that closes this one in JSON, or up to a tag if that comes first."""
    depth, quoted, escaped = 0, False, False
    while (character := (yield from scanner.peek())) and (quoted or character != "<"):
        scanner.at += 1
        if quoted:
            quoted, escaped = escaped or character != '"', not escaped and character == "\\"
        elif character == '"':
            quoted = True
        elif not (depth := depth + (character == "{") - (character == "}")):
            return


def json_object(scanner: Scanner) -> Reading[str]:
    """The text of an object, which some models wrap in a string."""
    if (yield from scanner.space()) == "{":
        start = scanner.at
        yield from braces(scanner)
        text = scanner.text[start : scanner.at]
    else:
        text = yield from json_string(scanner)
    if as_object(text) is None:
        raise MalformedError
    return text


def as_object(text: str) -> dict[str, Any] | None:
    """Python reads NaN and Infinity, which are not JSON, and `int` refuses them."""
    try:
        found = json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _pair(scanner: Scanner, quotes: Quotes, depth: int) -> Reading[tuple[str, Any]]:
    if (key := (yield from _string(scanner, quotes))) is None:
        key = (yield from scanner.word(_KEY)).strip()
    yield from scanner.expect(":")
    return key, (yield from value(scanner, quotes, depth))


def _string(scanner: Scanner, quotes: Quotes) -> Reading[str | None]:
    for opening, closing in quotes:
        if (yield from scanner.skip(opening)):
            return (yield from scanner.until(closing))
    if (quote := (yield from scanner.space())) not in ("'", '"'):
        return None
    start = scanner.at = scanner.at + 1
    while True:
        if (character := (yield from scanner.next())) == "\\":
            yield from scanner.next()
        elif character == quote:
            end = scanner.at - 1
            # LFM2's templates escape no quote, so a string ends only where a value can.
            if (yield from scanner.space()) in ",:)]}":
                return _unescaped(scanner.text[start:end])


def _unescaped(text: str) -> str:
    def meaning(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code[1:] else _ESCAPED.get(code, escape[0])

    try:
        return _ESCAPE.sub(meaning, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except ValueError:
        raise MalformedError from None
