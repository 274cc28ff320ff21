"""From streamed text to content and tool calls, with one parser for each way of writing them.

A parser is a coroutine that reads a character at a time and waits when there is none, so how the
text is cut cannot matter. It reads ahead until it is sure of a call. If there is none after all,
what it read is content.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

_SPACE = frozenset(" \t\r\n")
_PLAIN = re.compile(r"[^<]*[^< \t\r\n]")
"""Text that holds no marker, and no space that may turn out to come before one."""
_NAME_LENGTH = 1024


class CallDelta(NamedTuple):
    """A call's first delta has its name, and the others have pieces of its arguments' JSON."""

    index: int  # type: ignore[assignment]
    name: str | None
    arguments: str


class Layout(NamedTuple):
    """What a model writes around a call's name and its arguments."""

    tag: str
    before_name: str
    before_arguments: str
    after: str
    between: str = ""
    """Empty if the chat template takes only one call a message."""
    bare: bool = False
    """Whether a call that starts the text may go without the tag."""


class CallParser(ABC):
    """Only a well-formed call to one of `names` counts. The space around calls is dropped.

    So a call is held back until it is whole, unless a grammar has `enforced` its form. Then its
    arguments stream, and are cut short if the text is.
    """

    markers: ClassVar[tuple[str, ...]]
    """What it needs to see in the text, though a tokenizer may call them special."""
    layout: ClassVar[Layout]

    def __init__(self, names: Collection[str], enforced: bool = False) -> None:
        self.calls = 0
        self._names = names
        self._enforced = enforced
        self._text = ""
        """What has not been given out or dropped."""
        self._at = 0
        """How far into that it has read."""
        self._ended = False
        self._streaming = False
        """Whether what has been read belongs to a call's arguments."""
        self._events: list[str | CallDelta] = []
        self._reader = self._read()

    def feed(self, text: str) -> list[str | CallDelta]:
        """The content and the parts of calls that are certain by now."""
        self._text += text
        next(self._reader, None)
        if self._streaming:
            self._give_arguments(self._take())
        events, self._events = self._events, []
        return events

    def finish(self) -> list[str | CallDelta]:
        """End the text, and return what was held back."""
        self._ended = True
        return self.feed("")

    @abstractmethod
    def _call(self, first: bool, follows: bool) -> Reading[bool]:
        """Read a call, which may be `first` in the text, or follow another. False if it is none."""

    def _read(self) -> Reading[None]:
        first, follows = True, False
        while True:
            yield from self._space()
            start = self._at
            if not (yield from self._peek()):
                self._give_content("" if follows else self._take())
                return
            follows, first = (yield from self._call(first, follows)), False
            if not follows:
                plain = _PLAIN.match(self._text, start + 1)
                self._at = plain.end() if plain else start + 1
                self._give_content(self._take())

    def _object(self) -> Reading[bool]:
        """Read a call's JSON."""
        name = arguments = None
        before = "{"
        while (yield from self._skip(before)):
            before, key = ",", (yield from self._string(_NAME_LENGTH))
            if not (yield from self._skip(":")):
                return False
            if key == "name" and name is None:
                name = yield from self._string(_NAME_LENGTH)
                if name is None or name not in self._names:
                    return False
            elif key in ("arguments", "parameters") and arguments is None:
                yield from self._space()
                if self._enforced and name is not None:
                    yield from self._stream(name)
                    return True
                if not _is_object(arguments := (yield from self._arguments())):
                    return False
            elif key != "type" or (yield from self._string(_NAME_LENGTH)) != "function":
                return False
        if name is None or not (yield from self._skip("}")):
            return False
        self._begin(name)
        self._give_arguments(arguments or "{}")
        return True

    def _stream(self, name: str) -> Reading[None]:
        self._begin(name)
        self._streaming = True
        yield from self._braces()
        self._streaming = False
        self._give_arguments(self._take())
        yield from self._drop("}")

    def _arguments(self) -> Reading[str | None]:
        """An object, or the string that some models wrap it in."""
        start = self._at
        if (yield from self._peek()) != "{":
            return (yield from self._string())
        yield from self._braces()
        return self._text[start : self._at]

    def _braces(self) -> Reading[None]:
        """Read to the brace that closes this one, or up to a marker if that comes first."""
        depth, quoted, escaped = 0, False, False
        while (character := (yield from self._peek())) and (quoted or character != "<"):
            self._at += 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character == '"':
                quoted = True
            elif not (depth := depth + (character == "{") - (character == "}")):
                return

    def _string(self, longest: int | None = None) -> Reading[str | None]:
        if not (yield from self._skip('"')):
            return None
        start, escaped = self._at - 1, False
        while (character := (yield from self._peek())) and self._at - start != longest:
            self._at += 1
            if character == '"' and not escaped:
                try:
                    text: str = json.loads(self._text[start : self._at])
                    text.encode()
                except ValueError:  # A bad escape, or half of a surrogate pair.
                    return None
                return text
            escaped = not escaped and character == "\\"
        return None

    def _skip(self, literal: str) -> Reading[bool]:
        """Read any space and then `literal`, or else nothing."""
        start = self._at
        yield from self._space()
        for character in literal:
            if (yield from self._peek()) != character:
                self._at = start
                return False
            self._at += 1
        return True

    def _drop(self, literal: str) -> Reading[None]:
        if (yield from self._skip(literal)):
            self._take()

    def _space(self) -> Reading[None]:
        while (yield from self._peek()) in _SPACE:
            self._at += 1

    def _peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def _take(self) -> str:
        taken, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        return taken

    def _begin(self, name: str) -> None:
        self._take()
        self._events.append(CallDelta(self.calls, name, ""))
        self.calls += 1

    def _give_arguments(self, text: str) -> None:
        if text:
            self._events.append(CallDelta(self.calls - 1, None, text))

    def _give_content(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], str):
            self._events[-1] = last + text
        elif text:
            self._events.append(text)


class HermesParser(CallParser):
    """Hermes and Qwen: each call is between two tags, anywhere in the text."""

    markers = ("<tool_call>", "</tool_call>")
    layout = Layout("<tool_call>", '\n{"name": ', ', "arguments": ', "}\n</tool_call>", "\n")

    def _call(self, first: bool, follows: bool) -> Reading[bool]:
        if found := (yield from self._skip("<tool_call>")) and (yield from self._object()):
            yield from self._drop("</tool_call>")
        return found


class LlamaParser(CallParser):
    """Llama 3: bare objects, which start the text or follow a tag."""

    markers = ("<|python_tag|>",)
    layout = Layout("<|python_tag|>", '{"name": ', ', "parameters": ', "}", bare=True)

    def _call(self, first: bool, follows: bool) -> Reading[bool]:
        if follows and not (yield from self._skip(";")):
            yield from self._skip(",")
        tagged = yield from self._skip("<|python_tag|>")
        return (first or follows or tagged) and (yield from self._object())


def _is_object(text: str | None) -> bool:
    """Python reads NaN and Infinity, which are not JSON, and `int` refuses them."""
    try:
        return text is not None and isinstance(json.loads(text, parse_constant=int), dict)
    except (ValueError, RecursionError):
        return False


def choose_parser(templates: Mapping[str, str]) -> type[CallParser] | None:
    """By the template that is given the tools. None if it has a format that no parser reads.

    A model whose template takes no tools is told to write as Hermes does (`tool_prompt.py`).
    """
    source = templates.get("tool_use", templates.get("default", ""))
    return _format_of(source) if takes_tools(source) else HermesParser


def takes_tools(source: str) -> bool:
    """Whether a template has a known format, or reads the variable and not just such a key."""
    return bool(_format_of(source) or re.search(r"""(?<![\w'".])tools\b""", source))


def _format_of(source: str) -> type[CallParser] | None:
    # Qwen3-Coder and GLM put something other than JSON between the same tags.
    if "<tool_call>" in source and not re.search("<function=|<arg_key>", source):
        return HermesParser
    if "<|start_header_id|>" in source and re.search(r'"parameters\\?":', source):
        return LlamaParser
    return None
