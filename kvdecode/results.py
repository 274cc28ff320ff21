"""What the public calls return."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model itself, before any sampling setting."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The most likely tokens at this position, best first."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    """Nine letters and digits, which every chat template takes."""
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A call's first has its `id` and `name`. Their `arguments` join to its arguments' JSON."""

    index: int
    id: str | None
    name: str | None
    arguments: str


def as_message(content: str, reasoning: str | None, calls: list[ToolCall]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    for call in calls:
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    return message


@dataclass(slots=True, kw_only=True)
class Completion:
    text: str
    """The whole reply, of which the next three are parts."""
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    token_ids: list[int]
    """The new tokens, with the EOS or stop token that ended them."""
    finish_reason: FinishReason
    error: Exception | None
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens did not have to be computed."""
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None
    """One for each of the prompt's tokens after the first."""
    time_to_first_token: float | None
    """Seconds from submission, like `total_time`."""
    total_time: float
    score: float | None = None
    """From `beam_search`: its log-probability, over its length to the power of `length_penalty`."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        return as_message(self.content, self.reasoning, self.tool_calls)

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of decoding after the first token, if there was a second."""
        if self.time_to_first_token is None or len(self.token_ids) < 2:
            return None
        return (len(self.token_ids) - 1) / (self.total_time - self.time_to_first_token)


@dataclass(slots=True)
class Delta:
    """What one step added to a request. Only the last has `finish_reason` and `completion`."""

    request_id: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    completion: Completion | None = None
    content: str = ""
    """What it adds to that part of the completion, like the next two."""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    runner: str
    device: str
    precision: str
    kv_dtype: str
    threads: int
    max_length: int
    max_batch: int
    kv_bytes: int
    """Reserved at load. On the CPU, only the part that has been filled is resident."""
    kv_allocations: int

    pages: int
    pages_used: int
    """Held by requests and contexts."""
    pages_cached: int
    """Held by nobody, and kept for the prefix cache until they are needed."""
    running: int
    waiting: int

    steps: int
    computed_tokens: int
    """Fed to the model: prompts, decoding, drafts and recomputation."""
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    """Drafted tokens that equalled the draw at their position."""
