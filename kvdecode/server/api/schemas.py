"""What the bodies of all routes share, and those of chat, completions and tokenizing."""

from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field

from kvdecode.server.api.fields import GENERATING, List, Object, Shape, Table

MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_TOOLS = 128
_MAX_LOGPROBS = 20

TokenId: TypeAlias = Annotated[int, Field(ge=0)]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Penalty: TypeAlias = Annotated[float, Field(ge=-2, le=2)]
Stop: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]
Stops: TypeAlias = Annotated[List[Stop], Field(max_length=32)]
Word: TypeAlias = Annotated[str, Field(min_length=1, max_length=128)]
Name: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Bias: TypeAlias = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Text(Shape):
    type: Literal["text", "input_text", "output_text"]
    text: str


class Refusal(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Texts: TypeAlias = List[Annotated[Text, Field(discriminator="type")]]
Parts: TypeAlias = List[Annotated[Text | Refusal, Field(discriminator="type")]]


class CalledFunction(Shape):
    name: str
    arguments: str | Object | None = None


class SentCall(Shape):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Shape):
    unsupported: ClassVar[Table] = dict.fromkeys(
        ("audio", "function_call", "images", "partial", "prefix"), (False,)
    )
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | Object | None = None
    reasoning_content: str | None = None
    tool_calls: List[SentCall] | None = None
    tool_call_id: str | None = None


class Function(Shape):
    unsupported: ClassVar[Table] = {"input_schema": ()}
    checks_spelling = True
    name: Name
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Shape):
    type: Literal["function"]
    function: Function


class FunctionName(Shape):
    name: Name


class NamedTool(Shape):
    type: Literal["function"]
    function: FunctionName


class Allowed(Shape):
    mode: Literal["auto", "required"]
    tools: Annotated[List[NamedTool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class NamedSchema(Shape):
    schema_: Object = Field(alias="schema")


class ResponseFormat(Shape):
    unsupported: ClassVar[Table] = {"schema": ()}
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Shape):
    checks_spelling = True
    include_usage: bool | None = None


class Reasoning(Shape):
    """OpenAI's, with what OpenRouter adds."""

    unsupported: ClassVar[Table] = {"exclude": (False,), "mode": ("standard",)}
    checks_spelling = True
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class Thinking(Shape):
    """Anthropic's."""

    checks_spelling = True
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None


class Body(Shape):
    checks_spelling = True
    model: str | None = None


class Conversing(Body):
    """What every route that takes a conversation has, whichever protocol a field is from."""

    unsupported: ClassVar[Table] = dict.fromkeys(("chat_template", "documents", "mcp_servers"), ())
    template_args: Object | None = None
    chat_template_kwargs: Object | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    max_reasoning_tokens: Count | None = None


class Sampled(Body):
    """What every route that generates has."""

    unsupported: ClassVar[Table] = GENERATING
    stream: bool | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Bias, Field(max_length=2**16)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Stops | None = None

    min_tokens: Count | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    stop_token_ids: Annotated[List[TokenId], Field(max_length=256)] | None = None
    ignore_eos: bool | None = None
    overflow: Literal["stop", "shift"] | None = None
    skip_special_tokens: bool | None = None
    bad_words: Word | Annotated[List[Word], Field(max_length=1024)] | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=128)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    json_schema: Object | str | None = None
    regex: str | None = None
    choices: List[str] | None = None
    grammar: str | None = None


class Choosing(Sampled):
    """What both routes that give choices have."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: Count | None = None
    response_format: ResponseFormat | None = None


Messages: TypeAlias = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
Tools: TypeAlias = Annotated[
    List[Annotated[Tool, Field(discriminator="type")]], Field(max_length=MAX_TOOLS)
]


class ChatBody(Choosing, Conversing):
    unsupported: ClassVar[Table] = GENERATING | {"add_special_tokens": (False,)}
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] | None = None
    tools: Tools | None = None
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
        | None
    ) = None
    parallel_tool_calls: bool | None = None


class CompletionBody(Choosing):
    unsupported: ClassVar[Table] = GENERATING | {"add_special_tokens": (True,), "suffix": ()}
    prompt: str | List[TokenId] | List[str] | List[List[TokenId]]
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] | None = None
    best_of: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None


class TokenizeBody(Conversing):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Tools | None = None


class DetokenizeBody(Body):
    tokens: List[TokenId]
    skip_special_tokens: bool | None = None
