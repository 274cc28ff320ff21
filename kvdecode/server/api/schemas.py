"""The bodies that clients may send. A field that is not here is refused, unless it is harmless."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_CHOICES = 128
_MAX_LOGPROBS = 20

T = TypeVar("T")
List: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Object: TypeAlias = dict[str, Any]
TokenId: TypeAlias = Annotated[int, Field(ge=0)]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Penalty: TypeAlias = Annotated[float, Field(ge=-2, le=2)]
Stop: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]
Word: TypeAlias = Annotated[str, Field(min_length=1, max_length=128)]
Name: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Bias: TypeAlias = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
]

_MAX_FIELDS = 100


class ContentPart(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    harmless: ClassVar[frozenset[str]] = frozenset({"cache_control", "prompt_cache_breakpoint"})
    """Fields that cannot change the result."""
    neutral: ClassVar[Object] = {}
    """Fields that are not supported, each with the value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:  # Each would be an error of its own.
            raise ValueError(f"no object of the protocol has {len(given)} fields")
        known = cls.model_fields
        return {
            key: value
            for key, value in given.items()
            if key in known or not (key in cls.harmless or value in (None, cls.neutral.get(key)))
        }


class Text(ContentPart):
    type: Literal["text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _is_text(cls, given: object) -> object:
        if given != "text":
            raise ValueError("only text is supported, not images, audio or files")
        return given


class CalledFunction(ContentPart):
    harmless = frozenset({"parsed_arguments"})
    name: str
    arguments: str


class ToolCall(ContentPart):
    harmless = frozenset({"index"})
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(ContentPart):
    harmless = ContentPart.harmless | {"annotations", "parsed"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Text] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(ContentPart):
    name: Name
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(ContentPart):
    type: Literal["function"]
    function: Function


class FunctionName(ContentPart):
    name: Name


class NamedTool(ContentPart):
    type: Literal["function"]
    function: FunctionName


class NamedSchema(ContentPart):
    name: str | None = None
    description: str | None = None
    schema_: Object = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(ContentPart):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(ContentPart):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool | None = None


class Body(ContentPart):
    harmless = frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    model: str | None = None


class Sampled(Body):
    """What both routes that generate have in common."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Bias, Field(max_length=2**16)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[List[Stop], Field(max_length=32)] | None = None
    response_format: ResponseFormat | None = None

    min_tokens: Count | None = None
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    stop_token_ids: Annotated[List[TokenId], Field(max_length=256)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    bad_words: Word | Annotated[List[Word], Field(max_length=1024)] | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=128)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    json_schema: Object | str | None = None
    regex: str | None = None
    choices: List[str] | None = None
    grammar: str | None = None


Messages: TypeAlias = Annotated[List[Message], Field(min_length=1, max_length=4096)]
Tools: TypeAlias = Annotated[List[Tool], Field(max_length=128)]


class ChatBody(Sampled):
    neutral: ClassVar[Object] = {
        "modalities": ["text"],
        "verbosity": "medium",
        "function_call": "none",
        "functions": [],
    }
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    template_args: Object | None = None


class CompletionBody(Sampled):
    neutral: ClassVar[Object] = {"suffix": ""}
    prompt: str | List[TokenId] | List[str] | List[List[TokenId]]
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] | None = None
    best_of: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    template_args: Object | None = None


class DetokenizeBody(Body):
    tokens: List[TokenId]
    skip_special_tokens: bool | None = None
