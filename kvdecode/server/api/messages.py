"""A body's messages and tools, as chat templates expect them."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import from_json

from kvdecode.server.api.parsing import check_size
from kvdecode.server.api.schemas import Message, Object, Tool
from kvdecode.server.errors import ApiError


def plain_messages(messages: Sequence[Message]) -> list[Object]:
    return [_plain(message, f"messages[{i}]") for i, message in enumerate(messages)]


def plain_tools(tools: Sequence[Tool] | None) -> list[Object] | None:
    plain = [tool.model_dump(exclude_none=True) for tool in tools or ()]
    check_size("tools", plain)
    return plain or None


def plain_arguments(arguments: Object | None) -> Object | None:
    """A template writes `eos_token` and its like once a message, which would multiply a body."""
    for name in arguments or ():
        if name.endswith("_token"):
            message = f"template_args cannot set {name!r:.80}: special tokens are the model's."
            raise ApiError(400, f"{message} Remove it.", param="template_args")
    return arguments


def _plain(message: Message, where: str) -> Object:
    if message.tool_calls and message.role != "assistant":
        raise ApiError(400, f"{where} has tool_calls, but is not the assistant's.", param=where)
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"{where} needs content.", param=f"{where}.content")
    plain = message.model_dump(exclude_none=True)
    plain.setdefault("content", "")
    if message.role == "developer":
        plain["role"] = "system"
    if not message.tool_calls:  # Templates ask only whether the field is there.
        plain.pop("tool_calls", None)
    for call in plain.get("tool_calls", ()):
        function = call["function"]
        with suppress(ValueError):  # A call that was cut short stays as it was written.
            function["arguments"] = from_json(function["arguments"] or "{}")
    return plain
