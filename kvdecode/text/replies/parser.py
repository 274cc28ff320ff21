"""From a reply's streamed text to its reasoning, content and calls.

The parser reads ahead until it is sure of a mark or a call. If there is none after all, what it
read is text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from kvdecode.text.replies import notations
from kvdecode.text.replies.argument_types import Schema, typed
from kvdecode.text.replies.formats import GEMMA_QUOTE, CallFormat, ReasoningFormat
from kvdecode.text.replies.scanner import SPACE, MalformedError, Reading, Scanner

_NAME_LENGTH = 1024
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=functions.")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class Thought(NamedTuple):
    """A piece of the reasoning."""

    text: str


class CallDelta(NamedTuple):
    """A call's first delta has its name, and the others have pieces of its arguments' JSON."""

    index: int  # type: ignore[assignment]
    name: str | None
    arguments: str


Event: TypeAlias = str | Thought | CallDelta
"""A string is a piece of the content."""


class ReplyParser:
    """Only a well-formed call to one of `functions`, outside the reasoning, counts.

    So a call is held back until it is whole, unless a grammar has `enforced` its form. Then
    arguments in JSON stream, and are cut short if the text is. The space around the reasoning and
    around calls is dropped, but of an answer that is `guided` by a grammar only line breaks are.
    With `anywhere`, reasoning may also begin within the answer.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat,
        formats: Sequence[CallFormat] = (),
        functions: Mapping[str, Schema] | None = None,
        *,
        enforced: bool = False,
        guided: bool = False,
        anywhere: bool = False,
    ) -> None:
        self.is_reasoning = False
        self._marks, self._formats, self._functions = reasoning, formats, functions or {}
        self._enforced, self._anywhere = enforced, anywhere
        self._padding = "\r\n" if guided else SPACE
        self._scanner = Scanner()
        self._calls = 0
        self._streaming = False
        """Whether what has been read belongs to a call's arguments."""
        self._is_plain = False
        """Whether all that follows is content."""
        self._begun: set[bool] = set()
        self._events: list[Event] = []
        self._reader = self._channels() if reasoning.channels else self._reply()

    def feed(self, text: str) -> list[Event]:
        """The parts that are certain by now."""
        if self._is_plain:
            return [text] if text else []
        self._scanner.text += text
        next(self._reader, None)
        if self._streaming:
            self._give_arguments(self._scanner.take())
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        """End the text, and return what was held back."""
        self._scanner.ended = True
        return self.feed("")

    def _reply(self) -> Reading[None]:
        scanner, marks = self._scanner, self._marks
        while (yield from scanner.skip(marks.open)):
            yield from self._reasoning((marks.close,))
            yield from self._drop_padding()
        dropped: tuple[str, ...] = (marks.close,) if self._anywhere else ()
        if marks.around_answer and (yield from scanner.skip(marks.around_answer[0])):
            dropped += marks.around_answer[1:]
            yield from self._drop_padding()
        if self._formats or dropped:
            yield from self._answer(dropped)
        else:
            self._is_plain = True
            self._give(scanner.text)

    def _answer(self, dropped: tuple[str, ...]) -> Reading[None]:
        scanner, marks = self._scanner, self._marks
        plain = _plain([*dropped, marks.open, *(format.tag for format in self._formats)])
        first, follows = True, False
        while (yield from scanner.space()):
            if self._anywhere and (yield from scanner.skip(marks.open)):
                yield from self._reasoning((marks.close,))
            elif (yield from scanner.skip_any(dropped)):
                scanner.take()
            else:
                follows, first = (yield from self._any_group(first, follows)), False
                if not follows:
                    self._give(self._take_plain(plain))
        self._give("" if follows else scanner.take())

    def _channels(self) -> Reading[None]:
        scanner = self._scanner
        while (yield from scanner.peek()):
            header = ""
            if (yield from scanner.skip_any(_HEADER_STARTS)):
                try:
                    yield from scanner.until("<|message|>")
                except MalformedError:
                    return
                header = scanner.take()
            recipient = re.search(r"to=functions\.([^\s<]+)", header)
            if recipient and recipient[1] in self._functions:
                with suppress(MalformedError):
                    yield from self._json_arguments(recipient[1])
                    yield from self._drop(*_MESSAGE_ENDS)
                    continue
                scanner.at = 0
            if re.search(r"<\|channel\|>\s*analysis", header):
                yield from self._reasoning(_MESSAGE_ENDS)
            else:
                yield from self._block(_MESSAGE_ENDS)

    def _reasoning(self, ends: tuple[str, ...]) -> Reading[None]:
        self.is_reasoning = True
        yield from self._scanner.space()
        self._scanner.take()
        yield from self._block(ends)
        self.is_reasoning = False

    def _block(self, ends: tuple[str, ...]) -> Reading[None]:
        """Give the text up to one of `ends`. An empty line parts it from an earlier one."""
        scanner, plain = self._scanner, _plain(ends)
        gap = "\n\n" * (self.is_reasoning in self._begun)
        while (yield from scanner.space()) and not (yield from scanner.skip_any(ends)):
            self._give(gap + self._take_plain(plain))
            self._begun.add(self.is_reasoning)
            gap = ""
        if (rest := scanner.take()).isspace() and not self.is_reasoning:
            self._give(rest)

    def _any_group(self, first: bool, follows: bool) -> Reading[bool]:
        """Read calls that may be `first` in the answer, or follow others. False if none are."""
        scanner, start = self._scanner, self._scanner.at
        for format in self._formats:
            with suppress(MalformedError):
                if follows and format.bare:
                    yield from scanner.skip_any((";", ","))
                if (yield from scanner.skip(format.tag)) or (format.bare and (first or follows)):
                    yield from self._group(format)
                    return True
            scanner.at = start
        return False

    def _group(self, format: CallFormat) -> Reading[None]:
        scanner = self._scanner
        listed = (format.listed or format.is_object) and (yield from scanner.skip("["))
        yield from self._call(format)
        try:
            while listed and (yield from scanner.skip(",")):
                yield from self._call(format)
        except MalformedError:  # The calls before it count, and the rest is content.
            scanner.at = 0
            return
        if listed:
            yield from self._drop("]")
        yield from self._drop(format.closing)

    def _call(self, format: CallFormat) -> Reading[None]:
        if format.is_object:
            yield from self._object()
            return
        scanner = self._scanner
        yield from scanner.expect(format.before_name)
        name = self._offered((yield from scanner.word(notations.NAME)))
        if format.before_id and (yield from scanner.skip(format.before_id)):
            yield from scanner.word(notations.NAME)
        yield from scanner.expect(format.before_arguments)
        arguments: Any
        if format.notation == "json":
            yield from self._json_arguments(name)
            return
        if format.notation == "xml":
            texts = yield from notations.parameters(scanner)
            yield from scanner.expect(format.after)
            arguments = {k: typed(text, k, self._functions[name]) for k, text in texts.items()}
        elif format.notation == "python":
            arguments = yield from notations.keywords(scanner)
        else:
            arguments = yield from notations.value(scanner, [(GEMMA_QUOTE, GEMMA_QUOTE)])
        if not isinstance(arguments, dict):
            raise MalformedError
        self._begin(name, json.dumps(arguments, ensure_ascii=False))

    def _object(self) -> Reading[None]:
        """Read a call that is one JSON object."""
        scanner, name, arguments, before = self._scanner, None, None, "{"
        while (yield from scanner.skip(before)):
            before, key = ",", (yield from notations.json_string(scanner, _NAME_LENGTH))
            yield from scanner.expect(":")
            if key in ("arguments", "parameters") and arguments is None:
                if self._enforced and name is not None:
                    yield from self._json_arguments(name)
                    yield from self._drop("}")
                    return
                arguments = yield from notations.json_object(scanner)
            elif key not in ("name", "type", "id"):
                raise MalformedError
            else:
                text = yield from notations.json_string(scanner, _NAME_LENGTH)
                if key == "name" and name is None:
                    name = self._offered(text)
                elif key != "id" and (key, text) != ("type", "function"):
                    raise MalformedError
        if name is None:
            raise MalformedError
        yield from scanner.expect("}")
        self._begin(name, arguments or "{}")

    def _json_arguments(self, name: str) -> Reading[None]:
        scanner = self._scanner
        if not self._enforced:
            self._begin(name, (yield from notations.json_object(scanner)))
            return
        yield from scanner.space()
        self._begin(name, "")
        self._streaming = True
        yield from notations.braces(scanner)
        self._streaming = False
        self._give_arguments(scanner.take())

    def _offered(self, name: str) -> str:
        if name not in self._functions:
            raise MalformedError
        return name

    def _drop(self, *literals: str) -> Reading[None]:
        """One of these, or as much of one as the text still has."""
        scanner = self._scanner
        if (yield from scanner.skip_any(literals)):
            scanner.take()
        elif scanner.ended and any(m.strip().startswith(scanner.text.strip()) for m in literals):
            scanner.text, scanner.at = "", 0

    def _drop_padding(self) -> Reading[None]:
        yield from self._scanner.space(self._padding)
        self._scanner.take()

    def _take_plain(self, plain: re.Pattern[str]) -> str:
        """What has been read, the next character, and whatever else is sure to be text."""
        scanner = self._scanner
        found = plain.match(scanner.text, scanner.at + 1)
        scanner.at = found.end() if found else scanner.at + 1
        return scanner.take()

    def _begin(self, name: str, arguments: str) -> None:
        self._scanner.take()
        self._events.append(CallDelta(self._calls, name, ""))
        self._calls += 1
        self._give_arguments(arguments)

    def _give_arguments(self, text: str) -> None:
        if text:
            self._events.append(CallDelta(self._calls - 1, None, text))

    def _give(self, text: str) -> None:
        is_cut_call = self._enforced and self._scanner.ended and not self.is_reasoning
        if text and not is_cut_call:
            self._events.append(Thought(text) if self.is_reasoning else text)


def _plain(marks: Sequence[str]) -> re.Pattern[str]:
    """Text that holds no mark, and no space that may turn out to come before one."""
    starts = re.escape("".join(sorted({mark.strip()[0] for mark in marks})))
    return re.compile(f"[^{starts}]*[^{starts}{SPACE}]")
