"""The bodies of Anthropic's protocol."""

from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from kvdecode.server.api.fields import List, Object, Shape, Table, typed
from kvdecode.server.api.schemas import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversing,
    Count,
    Effort,
    Name,
    Sampled,
    Stops,
    Text,
    Texts,
)


class ThinkingPart(Shape):
    """Its signature is not checked."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Texts | None = None
    is_error: bool | None = None


ContentBlock: TypeAlias = Annotated[
    Text | ThinkingPart | ToolUse | ToolResult, Field(discriminator="type")
]


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(Shape):
    checks_spelling = True
    effort: Effort | None = None
    format: OutputFormat | None = None


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | List[ContentBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class ClientTool(Shape):
    checks_spelling = True
    type: Literal["custom"]
    name: Name
    description: str | None = None
    input_schema: Object
    input_examples: List[Object] | None = None
    strict: bool | None = None


AnyTool: TypeAlias = Annotated[
    ClientTool, Field(discriminator="type"), BeforeValidator(typed("custom"))
]


class ToolUseChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingEdit(Shape):
    """It is the chat template that decides which turns keep their reasoning."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Shape):
    edits: List[Annotated[ThinkingEdit, Field(discriminator="type")]] | None = None


class CountTokensBody(Conversing):
    messages: Annotated[List[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Texts | None = None
    tools: Annotated[List[AnyTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolUseChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None


class MessagesBody(CountTokensBody, Sampled):
    unsupported: ClassVar[Table] = Sampled.unsupported | {"parallel_tool_calls": (True,)}
    max_tokens: Count = Field()
    stop: Stops | None = Field(None, alias="stop_sequences")
