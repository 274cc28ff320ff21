"""Writes an answer for as long as its client is there."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvdecode.async_llm import Feed
from kvdecode.results import Delta
from kvdecode.server.answer import Answer, check
from kvdecode.server.errors import as_api_error
from kvdecode.server.wire import event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Pace:
    """Spaces out the writes of concurrent streams, since each takes a core from the model.

    Time is cut into periods that grow with the number of streams, and a stream writes once in
    each. So all write together, and what they cost does not grow with the model's speed.
    """

    SECONDS_A_STREAM = 0.002
    LONGEST = 0.05

    def __init__(self) -> None:
        self.streams = 0

    @contextmanager
    def joined(self) -> Iterator[None]:
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1

    def next_write(self, now: float) -> float:
        """0 for a stream that is alone."""
        period = min((self.streams - 1) * self.SECONDS_A_STREAM, self.LONGEST)
        return period and (now // period + 1) * period


class WhileConnected(Response):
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


async def send_json(send: Send, text: str) -> None:
    body = text.encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_whole(send: Send, answer: Answer, feed: Feed) -> None:
    deltas = []
    while feed.unfinished:
        for delta in await feed.take():
            check(delta)
            deltas.append(delta)
    text = await asyncio.to_thread(answer.whole, deltas) if _heavy(deltas) else answer.whole(deltas)
    await send_json(send, text)


async def send_stream(send: Send, answer: Answer, feed: Feed, pace: Pace) -> None:
    """One write for all that is ready. While a write waits, the feed goes on filling."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS.copy()})
    more, quiet_until = True, 0.0
    while more:
        parts: list[str] = []
        try:
            deltas = await feed.take(quiet_until)
            if quiet_until and len(deltas) > 1:
                deltas = _merged(deltas)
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
            quiet_until = pace.next_write(feed.events.time())


def _merged(deltas: list[Delta]) -> list[Delta]:
    """One for each request, because a chunk costs a client far more than it costs us.

    Last deltas stay apart, so that an error takes no text with it.
    """
    runs: dict[int, list[Delta]] = {}
    for delta in deltas:
        if delta.completion is None:
            runs.setdefault(delta.request_id, []).append(delta)
    merged = [
        Delta(
            request_id,
            "".join([delta.text for delta in run]),
            [token for delta in run for token in delta.token_ids],
            run[0].logprobs and [entry for delta in run for entry in delta.logprobs or ()],
        )
        for request_id, run in runs.items()
    ]
    return merged + [delta for delta in deltas if delta.completion is not None]


def _heavy(deltas: list[Delta]) -> bool:
    """Whether writing them would keep the event loop from other streams."""
    tokens = 0
    for delta in deltas:
        tokens += len(delta.token_ids)
        if delta.completion is not None:
            tokens += len(delta.completion.prompt_logprobs or ())
    return tokens > 256
