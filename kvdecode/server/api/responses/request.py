"""From a body of /v1/responses to a conversation. The model sees every tool as a function."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvdecode.server.api.conversation import ChatRequest, ToolChoice, named, only
from kvdecode.server.api.fields import UNSUPPORTED, Object
from kvdecode.server.api.history import call_of, merged, paragraphs
from kvdecode.server.api.responses.schemas import (
    CallOutputItem,
    CustomTool,
    FunctionCallItem,
    FunctionTool,
    Item,
    MessageItem,
    NamespaceTool,
    OneTool,
    ReasoningItem,
    ResponsesBody,
    SomeTools,
)
from kvdecode.server.api.sampling_params import schema_of
from kvdecode.server.api.schemas import MAX_TOOLS, Function, Refusal, Text
from kvdecode.server.errors import ApiError

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ToolOrigin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None
    is_custom: bool


def conversation_of(body: ResponsesBody) -> tuple[ChatRequest, dict[str, ToolOrigin]]:
    if "message.output_text.logprobs" in (body.include or ()):
        message = "include asks for logprobs, which only /v1/chat/completions gives. Use that."
        raise ApiError(400, message, param="include", code=UNSUPPORTED)
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if isinstance(body.input, str):
        messages.append({"role": "user", "content": body.input})
    else:
        messages += map(_message, body.input)
    offered = list(_offered(body))
    if len(offered) > MAX_TOOLS:
        message = f"There are {len(offered)} tools, and the limit is {MAX_TOOLS}. Offer fewer."
        raise ApiError(400, message, param="tools")
    functions, wanted = [function for function, _ in offered], body.tool_choice
    choice: ToolChoice
    if isinstance(wanted, SomeTools):
        allowed = [_full_name(tool.namespace, tool.name) for tool in wanted.tools]
        functions, choice = only(functions, allowed), wanted.mode
    elif isinstance(wanted, OneTool):
        choice = named(_full_name(wanted.namespace, wanted.name))
    else:
        choice = wanted or "auto"
    format_ = body.text and body.text.format
    conversation = ChatRequest(
        body=body,
        messages=merged(messages),
        functions=functions,
        choice=choice,
        parallel=body.parallel_tool_calls,
        schema=schema_of("text.format", format_.type, format_.schema_) if format_ else None,
    )
    return conversation, {function.name: origin for function, origin in offered}


def _message(item: Item) -> Object:
    if isinstance(item, MessageItem):
        role = "system" if item.role == "developer" else item.role
        return {"role": role, "content": _text(item.content)}
    if isinstance(item, ReasoningItem):
        reasoning = paragraphs(part.text for part in item.content or item.summary or ())
        return {"role": "assistant", "reasoning_content": reasoning}
    if isinstance(item, CallOutputItem):
        return {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
    arguments = item.arguments if isinstance(item, FunctionCallItem) else {"input": item.input}
    call = call_of(item.call_id, _full_name(item.namespace, item.name), arguments)
    return {"role": "assistant", "tool_calls": [call]}


def _text(content: str | Sequence[Text | Refusal]) -> str:
    return content if isinstance(content, str) else paragraphs(part.text for part in content)


def _offered(body: ResponsesBody) -> Iterator[tuple[Function, ToolOrigin]]:
    for tool in body.tools or ():
        if isinstance(tool, NamespaceTool):
            for i, member in enumerate(tool.tools):
                yield _function(member, tool.name, None if i else tool.description)
        else:
            yield _function(tool, None, None)


def _function(
    tool: FunctionTool | CustomTool, namespace: str | None, preface: str | None
) -> tuple[Function, ToolOrigin]:
    notes = [preface, tool.description]
    if isinstance(tool, FunctionTool):
        parameters, strict = tool.parameters, tool.strict
    else:
        parameters, strict = _FREE_TEXT, None
        if tool.format and tool.format.definition:
            notes.append(f"The input must match this grammar:\n{tool.format.definition}")
    function = Function.model_construct(
        name=_full_name(namespace, tool.name),
        description=paragraphs(notes) or None,
        parameters=parameters,
        strict=strict,
    )
    return function, ToolOrigin(tool.name, namespace, isinstance(tool, CustomTool))


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
