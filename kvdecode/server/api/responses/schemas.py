"""The body of /v1/responses."""

from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from kvdecode.server.api.fields import List, Object, Shape, Table, typed
from kvdecode.server.api.schemas import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversing,
    Count,
    Function,
    Name,
    Parts,
    Sampled,
    Texts,
)


class MessageItem(Shape):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class ReasoningText(Shape):
    text: str


class ReasoningItem(Shape):
    """Only the server that wrote its `encrypted_content` could read that."""

    type: Literal["reasoning"]
    content: List[ReasoningText] | None = None
    summary: List[ReasoningText] | None = None


class ToolReference(Shape):
    """To a tool."""

    name: str
    namespace: str | None = None


class FunctionCallItem(ToolReference):
    type: Literal["function_call"]
    call_id: str
    arguments: str


class CustomCallItem(ToolReference):
    type: Literal["custom_tool_call"]
    call_id: str
    input: str


class CallOutputItem(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | Texts


Item: TypeAlias = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(typed("message")),
]


class FunctionTool(Function):
    type: Literal["function"]


class InputFormat(Shape):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Shape):
    """It takes free text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat | None = None


class NamespaceTool(Shape):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Annotated[
        List[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]],
        Field(max_length=MAX_TOOLS),
    ]


AnyTool: TypeAlias = Annotated[
    FunctionTool | CustomTool | NamespaceTool, Field(discriminator="type")
]


class OneTool(ToolReference):
    type: Literal["function", "custom"]


class SomeTools(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[List[OneTool], Field(max_length=MAX_TOOLS)]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Object | None = Field(None, alias="schema")


class TextConfig(Shape):
    """Its `verbosity` is ignored: agents send that hint by default."""

    checks_spelling = True
    format: TextFormat | None = None


class ResponsesBody(Sampled, Conversing):
    unsupported: ClassVar[Table] = Sampled.unsupported | {"previous_response_id": ()}
    input: str | Annotated[List[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_tokens: Count | None = Field(None, alias="max_output_tokens")
    tools: Annotated[List[AnyTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[OneTool | SomeTools, Field(discriminator="type")]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: List[str] | None = None
    metadata: Object | None = None
