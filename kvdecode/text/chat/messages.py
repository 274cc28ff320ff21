"""Checks what a caller passes to a chat template, and reduces it to plain data."""

from collections.abc import Callable, Mapping
from typing import Any

from kvdecode.errors import RequestError

Message = dict[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_MAX_DEPTH = 100

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Templates differ in what they call the reasoning."""


def plain(value: object, where: str, on_text: Callable[[str], str], depth: int = 0) -> Any:
    """A copy in JSON's types, so that a template can call no method of the caller's objects."""
    if depth > _MAX_DEPTH:
        raise RequestError(f"{where[:40]}... nests over {_MAX_DEPTH} levels deep. Flatten it.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return on_text(str.__str__(value))  # `str()` would give an enum member's name.
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{i}]", on_text, depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping) and not any(isinstance(key, tuple) for key in value):
        return {
            plain(key, where, on_text): plain(item, f"{where}[{key!r}]", on_text, depth + 1)
            for key, item in value.items()
        }
    raise RequestError(
        f"{where} is a {type(value).__name__} that JSON cannot hold. "
        "Use strings, numbers, booleans, lists and dicts."
    )


def check_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a list of one or more dicts such as {_EXAMPLE}.")
    return [_check_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _check_message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise RequestError(f"{where} is a {type(given).__name__}. Use a dict such as {_EXAMPLE}.")
    # Clients send null for unused fields, while templates ask whether a field is there.
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError(f"{where} needs a role that is a string, as in {_EXAMPLE}.")
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message = message | dict.fromkeys(REASONING_KEYS, reasoning[0])
    if message.get("tool_calls") in ([], ()):
        del message["tool_calls"]
    if message.get("tool_calls") or reasoning:
        message.setdefault("content", "")  # Many templates add it to a string.
    if media := next(filter(message.get, ("images", "image", "audio", "videos")), None):
        raise RequestError(f"{where} has {media}. Only text is supported: leave that out.")
    content = message.get("content")
    if isinstance(content, list | tuple):
        for i, part in enumerate(content):
            is_text = isinstance(part, Mapping) and part.get("type") == "text"
            if not is_text or not isinstance(part.get("text"), str):
                raise RequestError(
                    f"{where}['content'][{i}] is not a text part. Only text is supported, not "
                    'images or audio: write it as {"type": "text", "text": "Hello"}.'
                )
    elif not isinstance(content, str):
        raise RequestError(
            f"{where} needs content that is a string or a list of text parts, as in {_EXAMPLE}."
        )
    return message


def has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list | tuple)


def with_more_text(message: Mapping[str, Any], text: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": content + text}
    *parts, last = content
    return {**message, "content": [*parts, {**last, "text": last["text"] + text}]}


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def join_parts(message: Message) -> Message:
    return message | {"content": text_of(message)} if has_parts(message) else message
