"""Steps the loop on a thread, and hands the deltas to readers on asyncio's event loops."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from kvdecode.after_fork import on_fork
from kvdecode.engine import calls
from kvdecode.engine.generation import Generation
from kvdecode.engine.loop import Loop
from kvdecode.engine.prompts import Prompts
from kvdecode.errors import RequestError
from kvdecode.params import Prompt, SamplingParams
from kvdecode.results import Completion, Delta

Observer = Callable[[Completion], None]

_FORKED = "This request belongs to the process that this one was forked from. Make it again here."


class Feed:
    """The deltas of some requests, on their way to one reader."""

    def __init__(self, tasks: list[Generation], observe: Observer | None) -> None:
        self.tasks = tasks
        self.events = asyncio.get_running_loop()
        self.unfinished = len(tasks)
        self._observe = observe
        self._deltas: list[Delta] = []
        self._error: BaseException | None = None
        self._filled = asyncio.Event()
        self._quiet_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    def put(self, item: Delta | BaseException) -> None:
        if not isinstance(item, Delta):
            self._error = item
        else:
            self._deltas.append(item)
            if item.completion is None:
                if self._alarm is None and self.events.time() < self._quiet_until:
                    self._alarm = self.events.call_at(self._quiet_until, self._filled.set)
                if self._alarm is not None:
                    return
            elif self._observe is not None:
                self._observe(item.completion)
        self._filled.set()

    async def take(self, quiet_until: float = 0.0) -> list[Delta]:
        """All that has come since the last call, so a reader that fell behind catches up.

        Before `quiet_until`, on the event loop's clock, only a request's end wakes the reader.
        """
        self._quiet_until = quiet_until
        await self._filled.wait()
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if self._error is not None:
            raise self._error
        self._filled.clear()
        deltas, self._deltas = self._deltas, []
        for delta in deltas:
            self.unfinished -= delta.finish_reason is not None
        return deltas


_Post = list[tuple[Feed, Delta | BaseException]]


class AsyncDriver:
    """Runs the requests of `AsyncLLM` or a server. Its thread lives while there are any."""

    def __init__(self, loop: Loop, prompts: Prompts) -> None:
        self._loop = loop
        self._prompts = prompts
        self._outbox: deque[Delta] = deque()
        self._feeds: dict[int, Feed] = {}
        self._lock = threading.Lock()
        self._driving = False
        self._inherited: list[Generation] = []
        on_fork(self, AsyncDriver._leave_parent)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        settings: Mapping[str, Any],
        streaming: bool,
    ) -> Generation:
        return calls.request(
            self._prompts, prompt, params, settings, self._outbox, streaming=streaming
        )

    @contextmanager
    def running(self, tasks: list[Generation], observe: Observer | None = None) -> Iterator[Feed]:
        """Run tasks from `request`. Leaving cancels those that have not ended.

        `observe` sees every completion on the event loop, even one that nobody reads.
        """
        feed = Feed(tasks, observe)
        with self._lock:
            if self._inherited:
                self._loop.cancel(self._inherited)
                self._inherited = []
            # Outside the `try`: cancelling a refused task would post a delta that has no feed.
            self._loop.add(tasks)
            self._feeds.update((task.id, feed) for task in tasks)
        try:
            with self._lock:
                if not self._driving:
                    threading.Thread(target=self._drive, name="kvdecode", daemon=True).start()
                    self._driving = True
            yield feed
        finally:
            self._loop.cancel(tasks)

    def _leave_parent(self) -> None:
        """A forked child has no thread that drives, and the requests in progress are not its own.

        They are cancelled on first use, because most children never touch the model.
        """
        feeds = dict.fromkeys(self._feeds.values())
        self._outbox, self._feeds = deque(), {}
        self._lock, self._driving = threading.Lock(), False
        for feed in feeds:
            self._inherited += feed.tasks
            with suppress(RuntimeError):  # Its event loop has closed.
                feed.put(RequestError(_FORKED))

    def _drive(self) -> None:
        while True:
            post: _Post = []
            try:
                self._loop.step_unless(self._outbox.__len__)
            except BaseException as error:  # Nobody may be left waiting.
                post += [(feed, error) for feed in list(self._feeds.values())]
            with self._lock:
                for delta in calls.drain(self._outbox):
                    post.append((self._feeds[delta.request_id], delta))
                    if delta.finish_reason is not None:
                        del self._feeds[delta.request_id]
                self._driving = driving = bool(self._feeds)
            self._send(post)
            if not driving:
                return

    def _send(self, post: _Post) -> None:
        """Wake each event loop once a step. Every wake-up takes a core from the model."""
        shares: defaultdict[asyncio.AbstractEventLoop, _Post] = defaultdict(list)
        for entry in post:
            shares[entry[0].events].append(entry)
        for events, share in shares.items():
            try:
                events.call_soon_threadsafe(_deliver, share)
            except RuntimeError:  # It has closed.
                self._loop.cancel(task for feed, _ in share for task in feed.tasks)


def _deliver(post: _Post) -> None:
    for feed, item in post:
        feed.put(item)
