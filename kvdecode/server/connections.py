"""Bounds the connections of `kvdecode serve`, and the time before a request reaches the app."""

import asyncio
import heapq
import time
from typing import cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from kvdecode import platforms
from kvdecode.server import exchange
from kvdecode.server.errors import ApiError
from kvdecode.server.json_output import encode

_USUAL_LIMIT = 1024


class Connection(H11Protocol):
    """With h11, because httptools does not limit the size of the headers."""

    limit = _USUAL_LIMIT

    active_at = 0.0
    _alarm: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.active_at = time.monotonic()
        self._alarm = self.loop.call_later(exchange.SENDER_PATIENCE, self._time_out)
        if len(self.connections) > self.limit:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        before = self.cycle
        super().data_received(data)
        self.active_at = time.monotonic()
        if self.cycle is not before:
            self._disarm()
        elif self._alarm is None and not self.has_request():  # uvicorn's own timer has stopped.
            self._alarm = self.loop.call_later(exchange.SENDER_PATIENCE, self._time_out)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.active_at = time.monotonic()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.active_at = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self._disarm()
        super().connection_lost(exc)

    def has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _make_room(self) -> None:
        """Close the connections whose clients have been silent for longest, a few at a time.

        They are idle ones or stalled ones, whichever there are more of. So a flood of one kind
        does not push out the honest clients among the other.
        """
        idle, stalled = [], []
        for other in cast(set[Connection], self.connections):
            if other.flow.write_paused or (other.has_request() and other.cycle.more_body):
                stalled.append(other)
            elif not other.has_request():
                idle.append(other)
        crowd = stalled if len(stalled) > len(idle) else idle
        message = f"The server has its limit of {self.limit} connections. Try again shortly."
        for closing in heapq.nsmallest(1 + len(crowd) // 32, crowd, lambda each: each.active_at):
            closing.refuse(ApiError(503, message, code="too_many_connections"))
            closing.transport.abort()
            self.connections.discard(closing)

    def _time_out(self) -> None:
        message = f"The headers took over {exchange.SENDER_PATIENCE:g} s. Send them faster."
        self.refuse(ApiError(408, message, code="request_timeout"))
        self.transport.close()

    def refuse(self, error: ApiError) -> None:
        """Say why it is closed, except amid an answer or where the client expects none."""
        if self.has_request():
            is_owed = not self.cycle.response_started
        else:
            is_owed = self.cycle is None or bool(self.conn.trailing_data[0])
        if is_owed:
            body = encode(error.body_for(self.cycle.scope) if self.has_request() else error.body())
            head = f"HTTP/1.1 {error.status} \r\nconnection: close\r\ncontent-length: {len(body)}"
            self.transport.write(f"{head}\r\ncontent-type: application/json\r\n\r\n{body}".encode())

    def _disarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None


def allow_connections(places: int) -> None:
    """Let there be two connections for each place in the queue, if the process can open so many."""
    limit = max(_USUAL_LIMIT, 2 * places)
    # asyncio accepts a whole backlog before any connection can be closed for it.
    Connection.limit = min(limit, platforms.allow_open_files(limit + 8192) * 3 // 4)
