"""Tools, calls and results where a template will show them, if need be as the text of messages."""

import json
from collections.abc import Mapping
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text.chat.messages import Message, join_parts
from kvdecode.text.replies.dialect import tools_variable
from kvdecode.text.replies.formats import HERMES, PHI, CallFormat, call_format_of
from kvdecode.text.replies.notations import as_object

_INSTRUCTIONS = """\
These functions are available, one to a line:
{tools}

To call one, reply in this form:
{form}

"""
_AFTER_RESULTS = "\nNow answer my question in plain words, using this result."
"""Without it, a model that was not trained for tools tends to repeat its call."""


def with_tools(
    source: str, format: CallFormat | None, messages: list[Message], tools: Any
) -> dict[str, Any]:
    """The variables for the template `source`. What it would drop is spelt out in `format`.

    The arguments are the template's own copies, whose special tokens are hidden: those that are
    written here are the only ones that count.
    """
    variable, own = tools_variable(source), call_format_of(source)
    teaches = bool(tools) and variable is None and own is not PHI
    format = format or HERMES
    if teaches or ("tool_calls" not in source and any(m.get("tool_calls") for m in messages)):
        messages = [_with_calls(m, format, f"messages[{i}]") for i, m in enumerate(messages)]
        if variable is None and own is None:
            messages = _with_results(messages)
    if teaches:
        messages = _with_instructions(messages, format, tools)
    elif tools and variable is None:
        messages = _in_system_message(messages, tools)
    elif tools and "+ tool.description" in source:
        for tool in tools:
            if isinstance(function := tool.get("function", tool), dict):
                function["description"] = function.get("description") or ""
    variables = {"messages": messages, "tools": tools}
    return variables | {variable: tools} if tools and variable else variables


def _with_calls(message: Message, format: CallFormat, where: str) -> Message:
    message = join_parts(message).copy()
    given, calls = message.pop("tool_calls", None) or [], []
    for call in given if isinstance(given, list) else [None]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (
            isinstance(function, Mapping)
            and isinstance(function.get("name"), str)
            and isinstance(arguments := function.get("arguments") or {}, Mapping | str)
        ):
            raise RequestError(
                f"{where}['tool_calls'] must be a list of dicts such as "
                '{"function": {"name": "now", "arguments": {}}}.'
            )
        parsed = as_object(arguments) if isinstance(arguments, str) else None
        calls.append((function["name"], arguments if parsed is None else parsed))
    written = [message["content"], format.write(calls) if calls else ""]
    return message | {"content": "\n".join(filter(None, written))}


def _with_results(messages: list[Message]) -> list[Message]:
    """Results are the user's. They share a turn, since some templates make the roles alternate."""
    turns: list[Message] = []
    after_result = False
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if is_result := message["role"] == "tool":
            # In plain words: a model that was not trained on a tag tends to repeat it.
            text = f"The function returned: {message['content']}"
            is_last = following.get("role") not in ("tool", "user")
            message = {"role": "user", "content": text + _AFTER_RESULTS * is_last}
        if after_result and message["role"] == "user":
            turns[-1]["content"] += "\n" + message["content"]
        else:
            turns.append(message)
        after_result = is_result
    return turns


def _with_instructions(
    messages: list[Message], format: CallFormat, tools: list[Any]
) -> list[Message]:
    """In the user's first message: some templates refuse a system message, and some drop it."""
    arguments = '{"ARGUMENT": VALUE}' if format.notation == "json" else {"ARGUMENT": "VALUE"}
    form = format.write([("NAME", arguments)])
    text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)), form=form)
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    first["content"] = text + first["content"]
    return messages


def _in_system_message(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Phi-4-mini's template reads them from there, as JSON."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You have some tools."}, *messages]
    functions = [tool.get("function", tool) for tool in tools]
    return [messages[0] | {"tools": _json(functions)}, *messages[1:]]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
