"""From a body of Anthropic's protocol to a conversation."""

import json
import re
from collections.abc import Iterator, Sequence

from kvdecode.server.api.anthropic.schemas import (
    ClientTool,
    CountTokensBody,
    ThinkingPart,
    ToolResult,
    ToolUse,
    ToolUseChoice,
    Turn,
)
from kvdecode.server.api.conversation import ChatRequest, ToolChoice, named
from kvdecode.server.api.fields import Object
from kvdecode.server.api.history import call_of, merged, paragraphs
from kvdecode.server.api.schemas import Function, Text
from kvdecode.server.errors import ApiError

# Claude Code starts its prompt with this line. It differs each time, so nothing would be cached.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def conversation_of(body: CountTokensBody) -> ChatRequest:
    messages = merged(_messages(body))
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()
    last = messages[-1] if messages else {}
    configs = list(filter(None, [body.output_config, *(t.output_config for t in body.messages)]))
    format_ = (body.output_config and body.output_config.format) or body.output_format
    choice = body.tool_choice or ToolUseChoice(type="auto")
    return ChatRequest(
        body=body,
        messages=messages,
        functions=list(map(_function, body.tools or ())),
        choice=_choice(choice),
        parallel=not choice.disable_parallel_tool_use,
        schema=None if format_ is None else format_.schema_,
        effort=next((config.effort for config in reversed(configs) if config.effort), None),
        continues=last.get("role") == "assistant" and "tool_calls" not in last,
    )


def _messages(body: CountTokensBody) -> Iterator[Object]:
    if system := _BILLING.sub("", _text(body.system)):
        yield {"role": "system", "content": system}
    last_user = max((i for i, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    for i, turn in enumerate(body.messages):
        is_cleared = turn.clear_at == "next_user_message" and i < last_user
        if turn.role != "system" or (turn.content and not is_cleared):
            yield from _turn(turn, f"messages[{i}]")


def _turn(turn: Turn, where: str) -> Iterator[Object]:
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    for i, block in enumerate(turn.content):
        owner = "user" if isinstance(block, ToolResult) else "assistant"
        if not isinstance(block, Text) and turn.role != owner:
            param = f"{where}.content[{i}]"
            message = f"{param} is a {block.type} block, which only the {owner} can send."
            raise ApiError(400, message, param=param)
    results = [block for block in turn.content if isinstance(block, ToolResult)]
    for result in results:
        content = "Error: " * bool(result.is_error) + _text(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    texts = [block.text for block in turn.content if isinstance(block, Text)]
    if turn.role == "assistant":
        thoughts = [block.thinking for block in turn.content if isinstance(block, ThinkingPart)]
        uses = [block for block in turn.content if isinstance(block, ToolUse)]
        yield {
            "role": "assistant",
            "content": "".join(texts),
            "reasoning_content": paragraphs(thoughts),
            "tool_calls": [call_of(use.id, use.name, use.input) for use in uses],
        }
    elif any(texts) or not results:
        yield {"role": turn.role, "content": paragraphs(texts)}


def _text(content: str | Sequence[Text] | None) -> str:
    return content if isinstance(content, str) else paragraphs(part.text for part in content or ())


def _function(tool: ClientTool) -> Function:
    examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in tool.input_examples or ()]
    description = paragraphs([tool.description, *examples]) or None
    return Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )


def _choice(choice: ToolUseChoice) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise ApiError(400, "A tool_choice of type tool needs a name.", param="tool_choice.name")
    return named(choice.name)
