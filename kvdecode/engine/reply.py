"""A reply's parts, gathered as its text comes."""

import json
import secrets
from contextlib import suppress

from kvdecode.results import Delta, ToolCall, ToolCallDelta
from kvdecode.text.grammar import Calling


class Reply:
    def __init__(self, calling: Calling, ids: list[str]) -> None:
        """`ids` has those that its calls were given before, and gains the new ones."""
        self._parser, self._several, self._ids = calling.new_parser(), calling.several, ids
        self._steps: list[list[str | ToolCallDelta]] = []

    def push(self, text: str, last: bool = False) -> None:
        step: list[str | ToolCallDelta] = []
        for event in self._parser.feed(text) + (self._parser.finish() if last else []):
            if isinstance(event, str):
                step.append(event)
            elif self._several or event.index == 0:
                if event.index == len(self._ids):
                    self._ids.append(secrets.token_hex(5)[:9])
                call_id = event.name and self._ids[event.index]
                step.append(ToolCallDelta(event.index, call_id, event.name, event.arguments))
        self._steps.append(step)

    def fill(self, delta: Delta, first: int) -> None:
        """Give it what the pushes from `first` on have added."""
        events = [event for step in self._steps[first:] for event in step]
        delta.content = "".join(event for event in events if isinstance(event, str))
        delta.tool_calls = tuple(event for event in events if not isinstance(event, str))
        if (completion := delta.completion) is not None:
            self.fill(whole := Delta(0, "", []), 0)
            completion.content = whole.content
            for call in whole.tool_calls:
                pieces = (each.arguments for each in whole.tool_calls if each.index == call.index)
                if call.id and call.name:
                    with suppress(ValueError):  # It was cut short.
                        arguments = json.loads("".join(pieces))
                        completion.tool_calls.append(ToolCall(call.id, call.name, arguments))
