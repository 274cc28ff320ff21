"""One request's reading and writing, for as long as its client is there and keeps up."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvdecode.server.errors import ApiError, as_api_error
from kvdecode.server.limits.memory import Claim, Memory

_log = logging.getLogger("kvdecode.server")

SENDER_PATIENCE = 30.0
"""Seconds by which a sender may fall behind `LEAST_RATE`."""
LEAST_RATE = 64
"""Bytes a second."""
READER_PATIENCE = 300.0
"""Seconds that one write may wait. Sockets buffer megabytes, so a slow reader looks stalled."""
REVIEW = 1.0
"""Seconds between two looks at a request's size and its client. A token pays for neither."""

_BODY_COPIES = 4
_LARGEST_WRITE = 256 * 1024
"""The HTTP server keeps a write until it has been read, and no claim counts that."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Client:
    def __init__(self, request: Request, send: Send, claim: Claim) -> None:
        self.request = request
        self.claim = claim
        self.has_body = asyncio.Event()
        self._send = send
        self._patience = SENDER_PATIENCE
        self._started = False
        self._between_events = False
        self._last_words: Callable[[ApiError], str] | None = None

    async def read(self, limit: int) -> bytes:
        """The body. It is counted as it comes, because a chunked one declares no length."""
        declared = self.request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise _too_large(limit)
        body, more = bytearray(), True
        self.claim.hold(0)
        while more:
            self.claim.waiting_since = began = time.monotonic()
            message = await self.request.receive()
            waited = self._end_wait(began)
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            self._patience = min(self._patience - waited + len(chunk) / LEAST_RATE, SENDER_PATIENCE)
            body += chunk
            if len(body) > limit:
                raise _too_large(limit)
            self.claim.hold(_BODY_COPIES * len(body))
        self._patience = READER_PATIENCE
        self.has_body.set()
        return bytes(body)

    async def start_stream(self, last_words: Callable[[ApiError], str]) -> None:
        self._last_words = last_words
        await self._start(_STREAM_HEADERS.copy())
        self._between_events = True

    async def write(self, data: bytes, more: bool = True) -> None:
        """Unless a stream was started, the answer is JSON."""
        if not self._started:
            length = [] if more else [(b"content-length", b"%d" % len(data))]
            await self._start([(b"content-type", b"application/json"), *length])
        for start in range(0, len(data) or 1, _LARGEST_WRITE):
            body = data[start : start + _LARGEST_WRITE]
            goes_on = more or start + len(body) < len(data)
            await self._post({"type": "http.response.body", "body": body, "more_body": goes_on})
            self._between_events = body.endswith(b"\n\n")

    def review(self) -> None:
        """Raises if the request has to end."""
        since = self.claim.waiting_since
        if since is not None and time.monotonic() - since > self._patience:
            raise self._timeout()
        if self.claim.measure is not None:
            self.claim.hold(self.claim.measure())

    async def fail(self, error: ApiError) -> None:
        """Amid a JSON value nothing can be said, and the connection breaks."""
        if not self._started:
            scope = self.request.scope
            await error.response(scope)(scope, self.request.receive, self._post)
        elif self._between_events and self._last_words is not None:
            await self.write(self._last_words(error).encode(), more=False)
        else:
            _log.warning("An answer was cut off: %s.", error.code or error.status)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._post({"type": "http.response.start", "status": 200, "headers": headers})
        self._started = True

    async def _post(self, message: Message) -> None:
        self.claim.waiting_since = began = time.monotonic()
        try:
            await self._send(message)
        except ConnectionError:
            raise ClientDisconnect from None
        self._end_wait(began)

    def _end_wait(self, began: float) -> float:
        waited = time.monotonic() - began
        self.claim.waiting_since = None
        self.claim.waited += waited
        return waited

    def _timeout(self) -> ApiError:
        if self.has_body.is_set():
            message = f"The answer was not read for {READER_PATIENCE:g} s. Read it as it comes."
        else:
            message = (
                f"The body stopped for {SENDER_PATIENCE:g} s, or came at under {LEAST_RATE} bytes "
                "a second. Send it faster, and check its Content-Length."
            )
        return ApiError(408, message, code="request_timeout")


class Exchange(Response):
    """Runs a reply, and cancels it as soon as it has to end, whatever it is waiting for."""

    def __init__(self, memory: Memory, reply: Callable[[Client], Awaitable[None]]) -> None:
        super().__init__()
        self._memory = memory
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Client(Request(scope, receive), send, Claim(self._memory))
        try:
            failure = await self._supervise(client)
        finally:
            client.claim.release()
        if failure is not None:
            with suppress(ClientDisconnect, TimeoutError):
                await asyncio.wait_for(client.fail(failure), READER_PATIENCE)

    async def _supervise(self, client: Client) -> ApiError | None:
        replying = asyncio.create_task(self._attempt(client))
        leaving = asyncio.create_task(_disconnection(client))
        ends = (replying, leaving, client.claim.revoked)
        try:
            while not (await asyncio.wait(ends, timeout=REVIEW, return_when="FIRST_COMPLETED"))[0]:
                client.review()
            if replying.done():
                return replying.result()
            return None if leaving.done() else client.claim.refusal()
        except ApiError as error:
            return _detached(error)
        finally:
            replying.cancel()
            leaving.cancel()

    async def _attempt(self, client: Client) -> ApiError | None:
        try:
            await self._reply(client)
        except ClientDisconnect:
            pass
        except Exception as error:
            return _detached(error)
        return None


async def _disconnection(client: Client) -> None:
    await client.has_body.wait()
    while (await client.request.receive())["type"] != "http.disconnect":
        pass


def _detached(error: Exception) -> ApiError:
    """Without its traceback, whose frames would keep all of the request in memory."""
    failure = as_api_error(error)
    error.__traceback__ = error.__context__ = None
    return failure


def _too_large(limit: int) -> ApiError:
    message = f"The body is over the limit of {limit} bytes. Send less, or raise --max-body."
    return ApiError(413, message, code="request_too_large")
