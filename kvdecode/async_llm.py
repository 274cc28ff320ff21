"""An `LLM` for asyncio."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from typing import Any, cast

from kvdecode.engine import calls
from kvdecode.engine.generation import Generation
from kvdecode.errors import RequestError
from kvdecode.forks import on_fork
from kvdecode.llm import LLM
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


class AsyncLLM:
    """Concurrent calls share batches. Cancelling a task, or closing a stream, frees its request.

    A thread runs the model while there are requests, so a slow reader holds up nobody.
    """

    def __init__(self, llm: LLM) -> None:
        if not isinstance(llm, LLM):
            raise RequestError(f"llm must be an LLM, not {type(llm).__name__}. Pass LLM(model).")
        self.llm = llm
        self._outbox: deque[Delta] = deque()
        self._feeds: dict[int, Feed] = {}
        self._lock = threading.Lock()
        self._driving = False
        self._inherited: list[Generation] = []
        on_fork(self, AsyncLLM._leave_parent)

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> Completion:
        """As `LLM.generate`."""
        async with aclosing(self._deltas(prompt, params, settings, streaming=False)) as deltas:
            (last,) = [delta async for delta in deltas]
        return cast(Completion, last.completion)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> AsyncGenerator[Delta, None]:
        """As `LLM.stream`. The request is checked and submitted when iteration starts."""
        return self._deltas(prompt, params, settings, streaming=True)

    async def _deltas(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        settings: Mapping[str, Any],
        streaming: bool,
    ) -> AsyncGenerator[Delta, None]:
        # Tokenizing a long prompt would block the event loop.
        task = await asyncio.to_thread(self._request, prompt, params, settings, streaming)
        with self._submitted([task]) as feed:
            while feed.unfinished:
                for delta in await feed.take():
                    yield delta
        if task.error is not None:
            raise task.error

    def _request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        settings: Mapping[str, Any],
        streaming: bool,
    ) -> Generation:
        prompts = self.llm._prompts
        return calls.request(prompts, prompt, params, settings, self._outbox, streaming=streaming)

    @contextmanager
    def _submitted(
        self, tasks: list[Generation], observe: Observer | None = None
    ) -> Iterator[Feed]:
        """Run tasks from `_request`. Leaving cancels those that have not ended.

        `observe` sees every completion on the event loop, even one that nobody reads.
        """
        feed = Feed(tasks, observe)
        with self._lock:
            if self._inherited:
                self.llm._loop.cancel(self._inherited)
                self._inherited = []
            # Outside the `try`: cancelling a refused task would post a delta that has no feed.
            self.llm._loop.add(tasks)
            self._feeds.update((task.id, feed) for task in tasks)
        try:
            with self._lock:
                if not self._driving:
                    threading.Thread(target=self._drive, name="kvdecode", daemon=True).start()
                    self._driving = True
            yield feed
        finally:
            self.llm._loop.cancel(tasks)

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
                self.llm._loop.step_unless(self._outbox.__len__)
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
                self.llm._loop.cancel(task for feed, _ in share for task in feed.tasks)


def _deliver(post: _Post) -> None:
    for feed, item in post:
        feed.put(item)
