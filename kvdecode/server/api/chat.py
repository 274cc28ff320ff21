"""/v1/chat/completions."""

import secrets
from typing import Any

from kvdecode.engine.generation import Generation
from kvdecode.results import Delta
from kvdecode.server.api import logprobs
from kvdecode.server.api.answer import Answer, Kind
from kvdecode.server.api.messages import plain_arguments, plain_messages, plain_tools
from kvdecode.server.api.sampling_params import params_of
from kvdecode.server.api.schemas import ChatBody
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError
from kvdecode.text import Tokenizer
from kvdecode.text.tool_calls import CallDelta

_KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")


class _ChatChoice:
    def __init__(self, index: int, task: Generation, tokenizer: Tokenizer) -> None:
        self.task = task
        self._index = index
        self._tokenizer = tokenizer
        self._parser = None if task.calling is None else task.calling.new_parser()
        self._parallel = task.calling is not None and task.calling.several
        self._started = False

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        chunks = []
        if not self._started:
            self._started = True
            chunks.append(self._choice("delta", {"role": "assistant", "content": ""}))
        text, calls = self._split(delta)
        change: dict[str, Any] = {"content": text} if text else {}
        if calls:
            change["tool_calls"] = [{"index": index} | call for index, call in calls.items()]
        if change or delta.logprobs:
            chunks.append(self._choice("delta", change, self._logprobs(delta)))
        if delta.finish_reason is not None:
            chunks.append(self._choice("delta", {}, None, self._reason(delta)))
        return chunks

    def whole(self, delta: Delta) -> dict[str, Any]:
        text, calls = self._split(delta)
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": list(calls.values())}
        return self._choice("message", message, self._logprobs(delta), self._reason(delta))

    def _choice(
        self, key: str, message: dict[str, Any], scores: object = None, reason: str | None = None
    ) -> dict[str, Any]:
        return {"index": self._index, key: message, "logprobs": scores, "finish_reason": reason}

    def _split(self, delta: Delta) -> tuple[str, dict[int, dict[str, Any]]]:
        """What a delta adds to the content, and to each call."""
        if self._parser is None:
            return delta.text, {}
        pieces = self._parser.feed(delta.text)
        if delta.finish_reason is not None:
            pieces += self._parser.finish()
        calls: dict[int, dict[str, Any]] = {}
        for piece in pieces:
            if isinstance(piece, CallDelta) and (self._parallel or piece.index == 0):
                call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
                if piece.name is not None:
                    call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                    call["function"]["name"] = piece.name
                call["function"]["arguments"] += piece.arguments
        return "".join(piece for piece in pieces if isinstance(piece, str)), calls

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if delta.logprobs is None:
            return None
        return logprobs.for_chat(self._tokenizer, delta.logprobs)

    def _reason(self, delta: Delta) -> str | None:
        called = self._parser is not None and self._parser.calls
        return "tool_calls" if called and delta.finish_reason == "stop" else delta.finish_reason


def create_chat_completion(order: Order, body: ChatBody) -> Answer:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    prompts, messages = order.llm.engine.prompts, plain_messages(body.messages)
    settings = _calling(body) | {"template_args": plain_arguments(body.template_args)}
    top = (body.top_logprobs or 0) if body.logprobs else None
    params = params_of(body, prompts.config, order.caller, adapter=order.adapter, logprobs=top)
    tasks = order.tasks([messages], params, settings, body.n or 1, bool(body.stream))
    choices = [_ChatChoice(index, task, prompts.tokenizer) for index, task in enumerate(tasks)]
    return Answer(_KIND, body, order.model, choices)


def _calling(body: ChatBody) -> dict[str, Any]:
    """The library's arguments for tools. None of them, if the answer may call nothing."""
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not body.tools):
        return {}
    return {
        "tools": plain_tools(body.tools),
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "parallel_tool_calls": body.parallel_tool_calls,
    }
