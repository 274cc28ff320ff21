"""A reply as a response, or as its events."""

import secrets
import time
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Scope

from kvdecode.engine.generation import Generation
from kvdecode.errors import PromptTooLongError
from kvdecode.server.api.blocks import BlockAnswer, ReplyBlock
from kvdecode.server.api.fields import Object
from kvdecode.server.api.history import read_arguments
from kvdecode.server.api.parsing import check_size
from kvdecode.server.api.responses.request import ToolOrigin, conversation_of
from kvdecode.server.api.responses.schemas import ResponsesBody
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError, as_api_error
from kvdecode.server.json_output import encode, named_event, pieces

_ECHOED = {"instructions", "max_tokens", "metadata", "parallel_tool_calls", "temperature", "text"}
_ECHOED |= {"tool_choice", "tools", "top_p"}
_HELD_A_BYTE = 32
"""What JSON can take as objects."""
_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def create_response(order: Order, body: ResponsesBody) -> BlockAnswer:
    if body.truncation == "auto":
        body.overflow = body.overflow or "shift"
    conversation, origins = conversation_of(body)
    echo = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
    for param in ("metadata", "text", "tools"):
        check_size(param, echo.get(param))
    held = _HELD_A_BYTE * len(encode(echo | {"instructions": None}))
    held += 4 * len(body.instructions or "")
    events = _Events(order.model)
    try:
        (task,) = conversation.tasks(order, body, held=held)
    except PromptTooLongError as error:
        if body.stream:
            raise _FailedStream(events.failure(as_api_error(error))) from None
        raise
    return _Response(task, bool(body.stream), conversation.must_call, events, echo, origins)


class _FailedStream(ApiError):
    """Codex shortens its conversation only if it is the stream that reports the overflow."""

    def __init__(self, events: str) -> None:
        super().__init__(200, events)

    def response(self, scope: Scope) -> Response:
        return Response(str(self), media_type="text/event-stream")


class _Events:
    """Numbers a stream's events. It outlives a failed request, so it holds nothing large."""

    def __init__(self, model: str) -> None:
        self.key = secrets.token_hex(12)
        self.envelope: Object = {
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": True,
            "store": False,
            "tool_choice": "auto",
            "tools": [],
            "usage": None,
        }
        self._count = 0

    def __call__(self, kind: str, **fields: object) -> str:
        self._count += 1
        return named_event({"type": kind, "sequence_number": self._count - 1, **fields})

    def failure(self, error: ApiError) -> str:
        """Some clients read only the first event, and others only the second."""
        opening = "" if self._count else self("response.created", response=self.envelope)
        details = error.body()["error"]
        usual = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error.status)
        code = error.code if error.code == "context_length_exceeded" else usual or "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": details["message"]}}
        flat = {key: details[key] for key in ("code", "message", "param")}
        return (
            opening
            + self("error", **flat, error=details)
            + self("response.failed", response=self.envelope | failed)
        )


class _Response(BlockAnswer):
    def __init__(
        self,
        task: Generation,
        streams: bool,
        must_call: bool,
        events: _Events,
        echo: Object,
        origins: dict[str, ToolOrigin],
    ) -> None:
        super().__init__(task, streams, must_call)
        self.last_words = events.failure
        self._event = events
        self._envelope = events.envelope | echo
        self._origins = origins

    def last_event(self) -> str:
        response = self._ended()
        return self._event(f"response.{response['status']}", response=response)

    def _whole(self) -> Iterator[str]:
        return pieces(self._ended())

    def _begin(self) -> Iterator[str]:
        yield self._event("response.created", response=self._envelope)
        yield self._ping()

    def _ping(self) -> str:
        return self._event("response.in_progress", response=self._envelope)

    def _open(self, block: ReplyBlock) -> Iterator[str]:
        item = self._item(block) | {"status": "in_progress"}
        parts = item.get("content", [])
        empty = item | {"content": []} if parts else item
        yield self._event("response.output_item.added", output_index=block.index, item=empty)
        for part in parts:
            yield self._about(block, "content_part.added", part=part)

    def _add(self, block: ReplyBlock, piece: str) -> Iterator[str]:
        if self._type(block) != "custom_tool_call":  # Its text is still inside JSON.
            yield self._about_text(block, "delta", delta=piece)

    def _close(self, block: ReplyBlock) -> Iterator[str]:
        item = self._item(block)
        if "input" in item:
            yield self._about_text(block, "delta", delta=item["input"])
            yield self._about_text(block, "done", input=item["input"])
        elif "arguments" in item:
            yield self._about_text(block, "done", name=item["name"], arguments=item["arguments"])
        for part in item.get("content", []):
            yield self._about_text(block, "done", text=part["text"])
            yield self._about(block, "content_part.done", part=part)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _about_text(self, block: ReplyBlock, stage: str, **fields: object) -> str:
        if block.kind == "content":
            fields["logprobs"] = []
        return self._about(block, f"{_EVENTS[self._type(block)]}.{stage}", **fields)

    def _about(self, block: ReplyBlock, kind: str, **fields: object) -> str:
        if block.kind != "call":
            fields["content_index"] = 0
        place = {"item_id": self._id(block), "output_index": block.index}
        return self._event(f"response.{kind}", **place, **fields)

    def _type(self, block: ReplyBlock) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._origin(block).is_custom else "function_call"
        return "message" if block.kind == "content" else "reasoning"

    def _origin(self, block: ReplyBlock) -> ToolOrigin:
        return self._origins.get(block.name) or ToolOrigin(block.name, None, False)

    def _id(self, block: ReplyBlock) -> str:
        prefix = {"reasoning": "rs", "content": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._event.key}{block.index}"

    def _item(self, block: ReplyBlock) -> Object:
        status, text = "completed" if block.is_whole else "incomplete", block.text
        item: Object = {"id": self._id(block), "type": self._type(block), "status": status}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if block.kind == "content":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        origin = self._origin(block)
        item |= {"call_id": block.call_id, "name": origin.name}
        if origin.namespace is not None:
            item["namespace"] = origin.namespace
        if not origin.is_custom:
            return item | {"arguments": text}
        given = read_arguments(text).get("input")
        return item | {"input": given if isinstance(given, str) else text}

    def _ended(self) -> Object:
        completion = self.completion
        is_cut, new = completion.finish_reason == "length", len(completion.token_ids)
        cached = {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0}
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": map(self._item, self.blocks),
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": new,
                "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
                "total_tokens": completion.prompt_tokens + new,
            },
        }
