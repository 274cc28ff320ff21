"""A checkpoint's own description of its replies: transformers' `response_template`, version 1."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from kvdecode.text.replies import notations
from kvdecode.text.replies.argument_types import Schema, typed
from kvdecode.text.replies.formats import CallFormat, ReasoningFormat
from kvdecode.text.replies.parser import CallDelta, Event, Thought
from kvdecode.text.replies.scanner import Reading, Scanner, read_whole

_REASONING = ("reasoning_content", "thinking", "reasoning")
_PATIENCE = 0.5
"""Seconds for one search. The patterns come with the model, and some would never finish."""
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, regex.error)


@dataclass(frozen=True)
class _Anchor:
    pattern: Any
    literals: list[str]

    @classmethod
    def read(cls, spec: Mapping[str, Any], key: str) -> "_Anchor | None":
        if f"{key}_pattern" in spec:
            return cls(regex.compile(spec[f"{key}_pattern"], regex.DOTALL), [])
        if key not in spec:
            return None
        literals = [spec[key]] if isinstance(spec[key], str) else list(spec[key])
        if not literals or not all(literals):
            raise ValueError(f"{key} is empty")
        longest_first = sorted(literals, key=len, reverse=True)
        return cls(regex.compile("|".join(map(regex.escape, longest_first))), literals)

    def is_settled(self, found: Any) -> bool:
        """Whether no further text could change a match."""
        if found.partial:
            return False
        if not self.literals:  # `$` also matches before a final line break.
            return found.string[found.end() : found.end() + 2] not in ("", "\n")
        rest = found.string[found.start() :]
        return not any(len(each) > len(rest) and each.startswith(rest) for each in self.literals)


@dataclass(frozen=True)
class _Field:
    name: str
    open: _Anchor | None
    close: _Anchor | None
    spec: Mapping[str, Any]

    @property
    def marks(self) -> tuple[str, str] | None:
        """What opens and closes it, if those are plain text."""
        if self.open and self.close and self.open.literals and self.close.literals:
            marks = self.open.literals[0].strip(), self.close.literals[0].strip()
            return marks if all(marks) else None
        return None

    def value(self, body: str, captures: dict[str, str]) -> Any:
        spec = self.spec
        found = _PARSERS[spec.get("content", "text")](body, spec.get("content_args", {}))
        if (shape := spec.get("transform")) is None:
            return found
        if spec.get("transform_each"):
            return [_filled(shape, captures | item) for item in found]
        return _filled(shape, captures | {"content": found})


class ResponseTemplate:
    def __init__(self, spec: Any) -> None:
        """Raises `ValueError` if it cannot be followed."""
        try:
            if spec.get("version", 1) != 1:
                raise ValueError(f"its version is {spec['version']!r:.20}")
            self._anchor = _Anchor.read(spec, "start_anchor")
            self.fields = [
                _Field(name, _Anchor.read(each, "open"), _Anchor.read(each, "close"), each)
                for name, each in spec["fields"].items()
            ]
            for field in self.fields:
                if (kind := field.spec.get("content", "text")) not in _PARSERS:
                    raise ValueError(f"{field.name} has the parser {kind!r:.40}")
                dict(field.spec.get("content_args", {}))
        except _UNREADABLE as error:
            raise ValueError(f"{type(error).__name__}: {error}") from None
        self._calls = next((field for field in self.fields if field.name == "tool_calls"), None)
        self.has_calls = self._calls is not None

    def new_parser(self, functions: Mapping[str, Schema]) -> "TemplateParser":
        return TemplateParser(self, functions)

    def reasoning_format(self) -> ReasoningFormat | None:
        marks = next((f.marks for f in self.fields if f.name in _REASONING), None)
        return None if marks is None else ReasoningFormat(*marks, marks[0])

    def call_format(self) -> CallFormat | None:
        """One that a grammar can enforce, if calls are plain JSON objects between two marks."""
        if (field := self._calls) is None or (marks := field.marks) is None:
            return None
        spec = field.spec
        listed = bool(spec.get("transform_each"))
        function = {"name": "{name}", "arguments": "{arguments}"} if listed else "{content}"
        shape = {"type": "function", "function": function}
        if (spec.get("content"), spec.get("transform")) != ("json", shape):
            return None
        between = "" if spec.get("repeats") else None
        return CallFormat((), marks[0], marks, closing=marks[1], listed=listed, between=between)

    def after_anchor(self, prompt: str) -> str | None:
        """What the prompt has written of the reply, if it shows where that starts."""
        try:
            found = (
                [*self._anchor.pattern.finditer(prompt, timeout=_PATIENCE)] if self._anchor else []
            )
        except TimeoutError:
            return None
        return prompt[found[-1].end() :] if found else None


class TemplateParser:
    """Gives what `ReplyParser` does. A field that comes twice is joined, and others are dropped."""

    def __init__(self, template: ResponseTemplate, functions: Mapping[str, Schema]) -> None:
        self._fields, self._functions = template.fields, functions
        self._outside = next((field for field in template.fields if field.open is None), None)
        self._field = self._outside
        self._text, self._at = "", 0
        self._opened_at = self._body_at = 0
        self._captures: dict[str, str] = {}
        self._space: str | None = None
        """What waits for more of this region's text. None until the region has some."""
        self._begun: set[str] = set()
        self._empty_marks: set[tuple[int, str, bool]] = set()
        self._calls = 0
        self._events: list[Event] = []

    @property
    def is_reasoning(self) -> bool:
        return self._field is not None and self._field.name in _REASONING

    def feed(self, text: str, ended: bool = False) -> list[Event]:
        self._text += text
        try:
            while self._advance(ended):
                pass
        except TimeoutError:
            self._outside = self._field = _Field("content", None, None, {})
            self._fields = []
            self._advance(ended)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        events = self.feed("", ended=True)
        self._close(len(self._text))
        return events + self._events

    def _advance(self, ended: bool) -> bool:
        """Read through the next mark. False if none is certain."""
        watched = [(self._field, self._field.close, True)] if self._field else []
        if self._field is self._outside:
            watched += [(field, field.open, False) for field in self._fields]
        held, settled = len(self._text), []
        for field, anchor, closes in watched:
            if anchor is None or (self._at, field.name, closes) in self._empty_marks:
                continue
            found = anchor.pattern.search(
                self._text, self._at, partial=not ended, timeout=_PATIENCE
            )
            if found is not None and (ended or anchor.is_settled(found)):
                settled.append((found.start(), -found.end(), closes, field.name, field, found))
            elif found is not None:
                held = min(held, found.start())
        first = min(settled, default=None, key=lambda each: each[:4])
        if first is None or (first[0] >= held and not ended):
            self._pass(held)
            return False
        start, _, closes, name, field, found = first
        self._pass(start)
        self._at = found.end()
        if start == self._at:
            self._empty_marks.add((start, name, closes))
        captures = {key: text for key, text in found.groupdict().items() if text is not None}
        self._captures |= captures if closes else {}
        self._close(start)
        self._field, self._captures = (self._outside, {}) if closes else (field, captures)
        self._opened_at, self._body_at = self._at if closes else start, self._at
        return True

    def _pass(self, end: int) -> None:
        text, self._at, field = self._text[self._at : end], end, self._field
        if field is None or not (self.is_reasoning or field.name == "content"):
            return
        rest = ""
        if dict(field.spec.get("content_args", {})).get("strip", True):
            text = text.lstrip() if self._space is None else self._space + text
            text, rest = text.rstrip(), text[len(text.rstrip()) :]
        if text and self._space is None and field.name in self._begun:
            text = str(field.spec.get("join", "\n\n")) + text
        if text:
            self._begun.add(field.name)
            self._events.append(Thought(text) if self.is_reasoning else text)
        if text or rest:
            self._space = rest

    def _close(self, end: int) -> None:
        field, self._space = self._field, None
        if field is None or field.name != "tool_calls":
            return
        try:
            found = field.value(self._text[self._body_at : end], self._captures)
            calls = [
                self._call(each, field) for each in (found if type(found) is list else [found])
            ]
        except (*_UNREADABLE, TimeoutError):
            if text := self._text[self._opened_at : self._at]:
                self._events.append(text)
            return
        for name, arguments in calls:
            self._events += (
                CallDelta(self._calls, name, ""),
                CallDelta(self._calls, None, arguments),
            )
            self._calls += 1

    def _call(self, call: Any, field: _Field) -> tuple[str, str]:
        call = call.get("function", call)
        function = self._functions[call["name"]]
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = notations.as_object(arguments)
        is_text = field.spec.get("content") in ("xml-inline", "kv-lines")
        if is_text and "value_parser_by" not in field.spec.get("content_args", {}):
            arguments = {
                key: typed(each, key, function) if isinstance(each, str) else each
                for key, each in arguments.items()
            }
        return call["name"], json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)


def _filled(shape: Any, scope: Mapping[str, Any]) -> Any:
    """`shape`, with each string such as "{content.name}" replaced by what it names."""
    if isinstance(shape, dict):
        return {key: _filled(inner, scope) for key, inner in shape.items()}
    if isinstance(shape, list):
        return [_filled(inner, scope) for inner in shape]
    if not (isinstance(shape, str) and re.fullmatch(r"\{\w+(\.\w+)*\}", shape)):
        return shape
    found: Any = scope
    for key in shape[1:-1].split("."):
        found = found[key]
    return found


def _text(text: str, options: Mapping[str, Any]) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Mapping[str, Any]) -> Any:
    quotes = options.get("string_delims", ())
    try:
        if quotes or options.get("unquoted_keys"):
            return read_whole(text, lambda scanner: notations.value(scanner, quotes))
        return json.loads(text)
    except ValueError:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _inner(text: str, parser: Mapping[str, Any] | None) -> Any:
    if parser is None:
        return text
    return _PARSERS[parser.get("name", "text")](text, parser.get("args", {}))


def _tags(text: str, options: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for found in regex.finditer(options["tag_pattern"], text, regex.DOTALL, timeout=_PATIENCE):
        groups, parser = found.groupdict(), options.get("value_parser")
        if choice := options.get("value_parser_by"):
            parser = choice["parsers"].get(groups[choice["group"]], parser)
        values.setdefault(groups["key"], []).append(_inner(groups.get("value", ""), parser))
    merges = options.get("merge_duplicates")
    return {key: each if merges and each[1:] else each[-1] for key, each in values.items()}


def _lines(text: str, options: Mapping[str, Any]) -> dict[str, Any]:
    lines = text.split(options.get("line_sep", "\n"))
    pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
    return {
        _text(key, options): _inner(_text(each, options), options.get("value_parser"))
        for key, found, each in pairs
        if found
    }


def _python_calls(scanner: Scanner) -> Reading[list[dict[str, Any]]]:
    def call() -> Reading[dict[str, Any]]:
        name = yield from scanner.word(notations.NAME)
        yield from scanner.expect("(")
        return {"name": name, "arguments": (yield from notations.keywords(scanner))}

    yield from scanner.expect("[")
    return (yield from notations.items(scanner, "]", call))


_PARSERS: dict[str, Callable[[str, Mapping[str, Any]], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": lambda text, _: read_whole(text, _python_calls),
}
