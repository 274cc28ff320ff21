"""A reply as Anthropic's message, or as its events."""

import secrets
from collections.abc import Iterator

from kvdecode.engine.generation import Generation
from kvdecode.params import as_texts
from kvdecode.server.api.anthropic.request import conversation_of
from kvdecode.server.api.anthropic.schemas import CountTokensBody, MessagesBody
from kvdecode.server.api.blocks import BlockAnswer, ReplyBlock
from kvdecode.server.api.fields import Object
from kvdecode.server.api.history import read_arguments
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError
from kvdecode.server.json_output import named_event, pieces

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "dW5zaWduZWQ="
"""The word "unsigned". Clients drop a thinking block that has no signature."""


def create_message(order: Order, body: MessagesBody) -> BlockAnswer:
    conversation = conversation_of(body)
    (task,) = conversation.tasks(order, body)
    return _Message(order, body, task, conversation.must_call)


def count_tokens(order: Order, body: CountTokensBody) -> Iterator[str]:
    return pieces({"input_tokens": len(conversation_of(body).tokens(order))})


class _Message(BlockAnswer):
    def __init__(self, order: Order, body: MessagesBody, task: Generation, must_call: bool) -> None:
        super().__init__(task, bool(body.stream), must_call)
        self.last_words = _failure
        self._tokenizer = order.llm.engine.prompts.tokenizer
        self._stops = as_texts(body.stop)
        self._prompt_tokens = len(task.sequence.tokens)
        self._room = order.llm.engine.prompts.max_length - self._prompt_tokens
        self._max_tokens = body.max_tokens
        self._envelope = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": order.model,
        }

    def last_event(self) -> str:
        change = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_event(change) + named_event({"type": "message_stop"})

    def _whole(self) -> Iterator[str]:
        content = {"content": map(_content, self.blocks)}
        return pieces(self._envelope | content | self._ending() | {"usage": self._usage()})

    def _begin(self) -> Iterator[str]:
        empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._envelope | empty | {"usage": self._prompt_usage() | {"output_tokens": 0}}
        yield named_event({"type": "message_start", "message": message})

    def _open(self, block: ReplyBlock) -> Iterator[str]:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield _event("start", block, content_block=empty)

    def _add(self, block: ReplyBlock, piece: str) -> Iterator[str]:
        kind, key = _DELTAS[block.kind]
        yield _event("delta", block, delta={"type": kind, key: piece})

    def _close(self, block: ReplyBlock) -> Iterator[str]:
        if block.kind == "reasoning":
            yield _event("delta", block, delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield _event("stop", block)

    def _ping(self) -> str:
        return named_event({"type": "ping"})

    def _ending(self) -> Object:
        completion, stop = self.completion, None
        if completion.finish_reason == "length":
            is_full = len(completion.token_ids) == self._room < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif completion.tool_calls:
            reason = "tool_use"
        else:
            stop = self._stop_met()
            reason = "end_turn" if stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _stop_met(self) -> str | None:
        """Of the stop sequences that end in the last token, the one that starts first."""
        ids, tokenizer = self.completion.token_ids, self._tokenizer
        if not (self._stops and ids):
            return None
        *before, last = ids[-max(len(stop.encode()) for stop in self._stops) - 1 :]
        starts = {}
        for stop in self._stops:
            stream = tokenizer.stream(tokenizer.encode("a"), [stop])
            kept = [stream.push(token, False) for token in before] + [stream.push(last)]
            if stream.stopped:
                starts[stop] = len("".join(kept))
        return min(starts, key=starts.__getitem__, default=None)

    def _prompt_usage(self) -> Object:
        """In this protocol, `input_tokens` leaves out those that were cached."""
        cached = self.task.cached_tokens or 0
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
        }

    def _usage(self) -> Object:
        return self._prompt_usage() | {
            "output_tokens": len(self.completion.token_ids),
            "output_tokens_details": {"thinking_tokens": self.completion.reasoning_tokens},
        }


def _content(block: ReplyBlock) -> Object:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = read_arguments(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _event(kind: str, block: ReplyBlock, **fields: object) -> str:
    return named_event({"type": f"content_block_{kind}", "index": block.index, **fields})


def _failure(error: ApiError) -> str:
    return named_event(error.anthropic_body())
