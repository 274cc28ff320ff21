"""Tools, calls and results as the text of messages, for a template that would drop them."""

import json
from collections.abc import Mapping
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text.chat.messages import Message, join_parts, plain
from kvdecode.text.tool_calls import HermesParser, takes_tools

_INSTRUCTIONS = """\
These functions are available, one to a line:
{tools}

To call one, reply in this form:
{form}

"""


def spell_out(source: str, messages: list[Message], tools: object) -> list[Message]:
    """The messages to give the template `source`. Calls are spelt out in Hermes's format."""
    untaught = not takes_tools(source)
    teaches = bool(tools) and untaught
    drops_calls = "tool_calls" not in source and any(m.get("tool_calls") for m in messages)
    if not (teaches or drops_calls):
        return messages
    messages = [_with_calls(message, f"messages[{i}]") for i, message in enumerate(messages)]
    if untaught:
        messages = _with_results(messages)
    return _with_instructions(messages, plain(tools, "tools", str)) if teaches else messages


def _with_calls(message: Message, where: str) -> Message:
    message = join_parts(message).copy()
    calls = plain(message.pop("tool_calls", None) or [], f"{where}['tool_calls']", str)
    written = [message["content"]] if message["content"] else []
    for call in calls if isinstance(calls, list) else [None]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise RequestError(
                f"{where}['tool_calls'] must be a list of dicts such as "
                '{"function": {"name": "now", "arguments": {}}}.'
            )
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else _json(arguments)
        written.append(_call(_json(function["name"]), text))
    return message | {"content": "\n".join(written)}


def _with_results(messages: list[Message]) -> list[Message]:
    """Results are the user's. They share a turn, since some templates make the roles alternate."""
    turns: list[Message] = []
    after_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            # In plain words: a model that was not trained on a tag tends to repeat it.
            message = {"role": "user", "content": f"The function returned: {message['content']}"}
        if after_result and message["role"] == "user":
            turns[-1]["content"] += "\n" + message["content"]
        else:
            turns.append(message)
        after_result = is_result
    return turns


def _with_instructions(messages: list[Message], tools: list[Any]) -> list[Message]:
    """In the user's first message: some templates refuse a system message, and some drop it."""
    form = _call('"NAME"', '{"ARGUMENT": VALUE}')
    text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)), form=form)
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    first["content"] = text + first["content"]
    return messages


def _call(name: str, arguments: str) -> str:
    tag, before_name, before_arguments, after, *_ = HermesParser.layout
    return tag + before_name + name + before_arguments + arguments + after


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
