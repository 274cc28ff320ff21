"""A request's way through the server: read, admitted, prepared, run and written."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvdecode.async_llm import AsyncLLM, Feed
from kvdecode.errors import RequestError
from kvdecode.llm import LLM
from kvdecode.results import Delta
from kvdecode.server import bodies
from kvdecode.server.answer import Answer, check
from kvdecode.server.errors import ApiError, as_api_error, closed
from kvdecode.server.metrics import Metrics
from kvdecode.server.protocol import Body
from kvdecode.server.wire import event

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_LARGE_BODY = 256 * 1024
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    def __init__(self, llm: LLM, name: str | None, max_body: int, max_queue: int) -> None:
        self.metrics = Metrics(llm)
        self.name = name or "kvdecode"
        self._any_name = name is None
        self._llm = llm
        self._engine = AsyncLLM(llm)
        self._max_body = max_body
        self._capacity = llm.stats().max_batch + max_queue
        self._preparing = 0
        # Large prompts take turns: they hold up no small one, and only one takes up memory.
        self._large = ThreadPoolExecutor(1, "kvdecode-large")
        self._small = ThreadPoolExecutor(8, "kvdecode-small")

    def check_name(self, name: str | None) -> None:
        if not (self._any_name or name in (None, self.name)):
            raise ApiError(
                404,
                f"There is no model {name!r:.80} here. This server has {self.name!r}.",
                param="model",
                code="model_not_found",
            )

    def check_open(self) -> None:
        try:
            self._llm._loop.add(())
        except RequestError:
            raise closed() from None

    async def compute(
        self, request: Request, shape: type[B], work: Callable[[LLM, B], str]
    ) -> Response:
        """Answer with the JSON that `work` makes of the body."""
        raw = await bodies.read(request, self._max_body)
        text = await self._prepare(raw, shape, partial(work, self._llm))
        return Response(text, media_type="application/json")

    async def generate(
        self, request: Request, shape: type[B], prepare: Callable[[AsyncLLM, B, str], Answer]
    ) -> Response:
        raw = await bodies.read(request, self._max_body)

        async def reply(send: Send) -> None:
            self._admit(1, self._preparing)
            answer = await self._prepare(raw, shape, lambda b: prepare(self._engine, b, self.name))
            self._admit(len(answer.tasks))
            with self._engine._submitted(answer.tasks, self.metrics.record) as feed:
                await (_stream if answer.streams else _send_whole)(answer, feed, send)

        return _WhileConnected(reply)

    def _admit(self, sequences: int, ahead: int = 0) -> None:
        """Only the engine's own count matters, so a slow reader holds no place once it is done."""
        self.check_open()
        stats = self._llm.stats()
        busy = stats.running + stats.waiting + ahead
        if busy and busy + sequences > self._capacity:
            self.metrics.refused.inc()
            raise ApiError(
                429,
                "The queue is full. Try again shortly.",
                code="queue_full",
                headers={"Retry-After": "1"},
            )

    async def _prepare(self, raw: bytes, shape: type[B], work: Callable[[B], T]) -> T:
        """Parsing, tokenizing and compiling a grammar all stay off the event loop."""

        def run() -> T:
            body = bodies.parse(raw, shape)
            self.check_name(body.model)
            return work(body)

        threads = self._large if len(raw) > _LARGE_BODY else self._small
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        finally:
            self._preparing -= 1


class _WhileConnected(Response):
    """Runs a reply, and cancels it as soon as the client leaves, whatever it is waiting for."""

    def __init__(self, reply: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        replying, watching = asyncio.ensure_future(self._reply(send)), asyncio.create_task(watch())
        try:
            await asyncio.wait((replying, watching), return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                with suppress(ConnectionError):
                    replying.result()
        finally:
            replying.cancel()
            watching.cancel()


async def _send_whole(answer: Answer, feed: Feed, send: Send) -> None:
    deltas = []
    while feed.unfinished:
        for delta in await feed.take():
            check(delta)
            deltas.append(delta)
    text = await asyncio.to_thread(answer.whole, deltas) if _heavy(deltas) else answer.whole(deltas)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": text.encode()})


async def _stream(answer: Answer, feed: Feed, send: Send) -> None:
    """One write for all that is ready. While a write waits, the feed goes on filling."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS.copy()})
    more = True
    while more:
        parts: list[str] = []
        try:
            deltas = await feed.take()
            if _heavy(deltas):
                await asyncio.to_thread(answer.events, deltas, parts)
            else:
                answer.events(deltas, parts)
            if not (more := feed.unfinished > 0):
                parts.append(answer.last_event())
        except Exception as error:  # The status has been sent, so the error has to be an event.
            parts.append(event(as_api_error(error).body()))
            more = False
        if not more:
            parts.append("data: [DONE]\n\n")
        if body := "".join(parts).encode():
            await send({"type": "http.response.body", "body": body, "more_body": more})


def _heavy(deltas: list[Delta]) -> bool:
    """Whether writing them would keep the event loop from other streams."""
    entries = len(deltas)
    for delta in deltas:
        if (completion := delta.completion) is not None:
            entries += len(completion.prompt_logprobs or ()) + len(delta.logprobs or ())
    return entries > 256
