"""/v1/chat/completions."""

from typing import Any

from kvdecode.engine.generation import Generation
from kvdecode.results import Delta
from kvdecode.server.api import logprobs
from kvdecode.server.api.answer import Answer, Choices, Kind
from kvdecode.server.api.conversation import ChatRequest, ToolChoice, named, only
from kvdecode.server.api.fields import Object
from kvdecode.server.api.history import call_of
from kvdecode.server.api.sampling_params import response_schema
from kvdecode.server.api.schemas import AllowedTools, ChatBody, Message, NamedTool
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError
from kvdecode.text import Tokenizer

_KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")


class _ChatChoice:
    def __init__(self, index: int, task: Generation, tokenizer: Tokenizer) -> None:
        self.task = task
        self._index = index
        self._tokenizer = tokenizer
        self._started = False

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        chunks = []
        if not self._started:
            self._started = True
            chunks.append(self._choice("delta", {"role": "assistant", "content": ""}))
        change: dict[str, Any] = {"content": delta.content} if delta.content else {}
        change |= _reasoning(delta)
        if calls := _calls(delta):
            change["tool_calls"] = [{"index": index} | call for index, call in calls.items()]
        if change or delta.logprobs:
            chunks.append(self._choice("delta", change, self._logprobs(delta)))
        if delta.finish_reason is not None:
            chunks.append(self._choice("delta", {}, None, _reason(delta)))
        return chunks

    def whole(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": delta.content, "refusal": None}
        message |= _reasoning(delta)
        if calls := _calls(delta):
            message |= {"content": delta.content or None, "tool_calls": list(calls.values())}
        return self._choice("message", message, self._logprobs(delta), _reason(delta))

    def _choice(
        self, key: str, message: dict[str, Any], scores: object = None, reason: str | None = None
    ) -> dict[str, Any]:
        return {"index": self._index, key: message, "logprobs": scores, "finish_reason": reason}

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if delta.logprobs is None:
            return None
        return logprobs.for_chat(self._tokenizer, delta.logprobs)


def create_chat_completion(order: Order, body: ChatBody) -> Answer:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    top = (body.top_logprobs or 0) if body.logprobs else None
    tasks = _conversation(body).tasks(order, body, body.n or 1, logprobs=top)
    tokenizer = order.llm.engine.prompts.tokenizer
    choices = [_ChatChoice(index, task, tokenizer) for index, task in enumerate(tasks)]
    return Choices(_KIND, body, order.model, choices)


def plain_messages(messages: list[Message]) -> list[Object]:
    return [_plain(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _conversation(body: ChatBody) -> ChatRequest:
    functions, wanted = [tool.function for tool in body.tools or ()], body.tool_choice
    choice: ToolChoice
    if isinstance(wanted, AllowedTools):
        allowed = [tool.function.name for tool in wanted.allowed_tools.tools]
        functions, choice = only(functions, allowed), wanted.allowed_tools.mode
    else:
        choice = named(wanted.function.name) if isinstance(wanted, NamedTool) else wanted or "auto"
    return ChatRequest(
        body=body,
        messages=plain_messages(body.messages),
        functions=functions,
        choice=choice,
        parallel=body.parallel_tool_calls,
        schema=response_schema(body),
    )


def _plain(message: Message, where: str) -> Object:
    if message.tool_calls and message.role != "assistant":
        raise ApiError(400, f"{where} has tool_calls, but is not the assistant's.", param=where)
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"{where} needs content.", param=f"{where}.content")
    plain = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    plain["content"] = content = message.content or message.refusal or ""
    if not isinstance(content, str):
        plain["content"] = [{"type": "text", "text": part.text} for part in content]
    # Templates ask only whether these two fields are there.
    if isinstance(reasoning := message.reasoning_content or message.reasoning, str) and reasoning:
        plain["reasoning_content"] = reasoning
    if message.tool_calls:
        plain["tool_calls"] = [
            call_of(call.id, call.function.name, call.function.arguments or {})
            for call in message.tool_calls
        ]
    return plain


def _reasoning(delta: Delta) -> Object:
    """Clients differ in which of the two names they read."""
    names = ("reasoning_content", "reasoning") if delta.reasoning else ()
    return dict.fromkeys(names, delta.reasoning)


def _calls(delta: Delta) -> dict[int, Object]:
    """What a delta adds to each call."""
    calls: dict[int, Object] = {}
    for piece in delta.tool_calls:
        call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
        if piece.name is not None:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
        call["function"]["arguments"] += piece.arguments
    return calls


def _reason(delta: Delta) -> str | None:
    called = delta.completion is not None and delta.completion.tool_calls
    return "tool_calls" if called and delta.finish_reason == "stop" else delta.finish_reason
