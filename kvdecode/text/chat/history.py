"""Earlier replies in the shape that a template insists on, whichever model or client wrote them."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from kvdecode.text.chat.messages import REASONING_KEYS, Message, text_of
from kvdecode.text.replies.formats import call_format_of
from kvdecode.text.replies.notations import as_object

_NINE_CHARACTERS = re.compile(r"length\s*(!=|==|<)\s*9\b")
_RESULT_ID_LENGTH = re.compile(r"tool_call_id\W*length")
_THINKING_PARTS = re.compile(r"""type['"]?\]?\s*==\s*['"]thinking['"]""")


def with_calls_fitted(source: str, turns: list[Message]) -> list[Message]:
    if not any(_calls(m) or "tool_call_id" in m for m in turns):
        return turns
    if _NINE_CHARACTERS.search(source):
        turns = list(_with_short_ids(turns, bool(_RESULT_ID_LENGTH.search(source))))
    if (format := call_format_of(source)) is None:
        return turns
    turns = [m | {"tool_calls": [*map(_parsed, _calls(m))]} if _calls(m) else m for m in turns]
    if not format.takes_several:
        turns = list(_one_call_each(turns))
    return list(map(_as_analysis, turns)) if "<|channel|>analysis" in source else turns


def with_thinking_parts(source: str, messages: list[Message]) -> list[Message]:
    """For Mistral's templates, which read reasoning only as a part of the content."""
    if not any(m.get("thinking") for m in messages) or not _THINKING_PARTS.search(source):
        return messages

    def parts(message: Message) -> list[dict[str, Any]]:
        text = {"type": "text", "text": text_of(message)}
        return [{"type": "thinking", "thinking": message["thinking"]}, text]

    reads_key = "reasoning_content" in source
    return [
        m | {"content": parts(m)} if m.get("thinking") and not reads_key else m for m in messages
    ]


def _calls(message: Message) -> list[Message]:
    """Anything but a list of dicts is left for the template to judge."""
    calls = message.get("tool_calls")
    is_list = isinstance(calls, list | tuple) and all(isinstance(call, dict) for call in calls)
    return list(calls or ()) if is_list else []


def _parsed(call: Message) -> Message:
    """OpenAI's clients have the arguments as text, and templates expect a dict."""
    if isinstance(function := call.get("function"), dict):
        return call | {"function": _parsed(function)}
    text = call.get("arguments")
    arguments = as_object(text or "{}") if isinstance(text, str) else None
    return call if arguments is None else call | {"arguments": arguments}


def _with_short_ids(messages: list[Message], checks_results: bool) -> Iterator[Message]:
    """A result that names no call answers the first that has none."""
    waiting: list[tuple[object, str]] = []
    for index, message in enumerate(messages):
        if calls := _calls(message):
            waiting = [
                (c.get("id"), _short(c.get("id") or (index, i))) for i, c in enumerate(calls)
            ]
            renamed = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            if pair := next((pair for pair in waiting if given in (None, pair[0])), None):
                waiting.remove(pair)
                message = message | {"tool_call_id": pair[1]}
            elif given is not None and checks_results:  # Its call is gone.
                message = message | {"tool_call_id": _short(given)}
        yield message


def _short(given: object) -> str:
    if isinstance(given, str) and len(given) == 9:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    waiting = messages[::-1]
    while waiting:
        if len(calls := _calls(message := waiting.pop())) < 2:
            yield message
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            own = (each for each in results if each.get("tool_call_id") in (None, call.get("id")))
            if (result := next(own, None)) is not None:
                results.remove(result)
                yield result
        yield from results


def _as_analysis(message: Message) -> Message:
    """Beside a call, Harmony's template takes either content or reasoning."""
    if not (_calls(message) and message["content"] and message.get("thinking")):
        return message
    text = f"{message['thinking']}\n\n{text_of(message)}"
    return message | dict.fromkeys(REASONING_KEYS, text) | {"content": ""}
