"""Writes an answer, whole or as a stream."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvdecode.engine.async_driver import Feed
from kvdecode.results import Delta
from kvdecode.server.api.answer import Answer, failure_of, scored_prompt
from kvdecode.server.exchange import Client
from kvdecode.server.json_output import BATCH

HEARTBEAT = 10.0
"""Seconds of silence, in the queue, over a long prompt or a long call, before a sign of life."""
_WRITE = 64 * 1024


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


async def send_whole(client: Client, answer: Answer, feed: Feed) -> None:
    deltas = []
    while feed.unfinished:
        for delta in await feed.take():
            if error := failure_of(delta):
                raise error
            deltas.append(delta)
    await send_pieces(client, answer.whole(deltas), heavy=_heavy(deltas))


async def send_stream(client: Client, answer: Answer, feed: Feed, pace: Pace) -> None:
    """One write for all that is ready. While a write waits, the feed goes on filling."""
    await client.start_stream(answer.last_words)
    quiet_until, clock = 0.0, feed.events.time
    deltas = await _first(client, answer, feed)
    wrote_at = clock()
    while True:
        if quiet_until and len(deltas) > 1:
            deltas = _merged(deltas)
        if error := next(filter(None, map(failure_of, deltas)), None):
            deltas = [delta for delta in deltas if not failure_of(delta)]
        if await send_pieces(client, answer.events(deltas), heavy=_heavy(deltas), ends=False):
            quiet_until = pace.next_write(wrote_at := clock())
        elif clock() - wrote_at > HEARTBEAT:
            await _beat(client, answer)
            wrote_at = clock()
        if error:
            raise error
        if not feed.unfinished:
            break
        deltas = await feed.take(quiet_until)
    await client.write(answer.last_event().encode(), more=False)


async def _first(client: Client, answer: Answer, feed: Feed) -> list[Delta]:
    """Only this wait has a timer, so that later tokens do not pay for one."""
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT):
                return await feed.take()
        await _beat(client, answer)


async def _beat(client: Client, answer: Answer) -> None:
    if text := answer.heartbeat():
        await client.write(text.encode())


async def send_pieces(
    client: Client, pieces: Iterator[str], *, heavy: bool = False, ends: bool = True
) -> bool:
    """Make text only as fast as the client reads it. Returns whether there was any."""
    more, wrote = True, False
    while more:
        data, more = await asyncio.to_thread(_gather, pieces) if heavy or wrote else _gather(pieces)
        if data or ends:
            await client.write(data, more or not ends)
            wrote = True
    return wrote


def _gather(pieces: Iterator[str]) -> tuple[bytes, bool]:
    """Enough for a write, and whether more may follow."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _WRITE:
            break
    return "".join(taken).encode(), size >= _WRITE


def _merged(deltas: list[Delta]) -> list[Delta]:
    """One for each request, because a chunk costs a client far more than it costs us.

    Last deltas stay apart, so that an error takes no text with it. Logprobs go in batches, so
    that a write ends with an event, and an error can follow it.
    """
    runs: dict[int, list[Delta]] = {}
    for delta in deltas:
        if delta.completion is None:
            runs.setdefault(delta.request_id, []).append(delta)
    merged = []
    for run in runs.values():
        size = BATCH if run[0].logprobs else len(run)
        merged += [_joined(run[start : start + size]) for start in range(0, len(run), size)]
    return merged + [delta for delta in deltas if delta.completion is not None]


def _joined(run: list[Delta]) -> Delta:
    return Delta(
        run[0].request_id,
        "".join([delta.text for delta in run]),
        [token for delta in run for token in delta.token_ids],
        run[0].logprobs and [entry for delta in run for entry in delta.logprobs or ()],
        content="".join([delta.content for delta in run]),
        reasoning="".join([delta.reasoning for delta in run]),
        tool_calls=tuple(call for delta in run for call in delta.tool_calls),
    )


def _heavy(deltas: list[Delta]) -> bool:
    """Whether writing them would keep the event loop from other streams."""
    return sum([len(delta.token_ids) + scored_prompt(delta) for delta in deltas]) > 256
