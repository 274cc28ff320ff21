"""An `LLM` for asyncio."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple, cast

from kvdecode.engine import calls
from kvdecode.engine.generation import Generation
from kvdecode.llm import LLM
from kvdecode.params import Prompt, SamplingParams
from kvdecode.results import Completion, Delta


class _Reader(NamedTuple):
    task: Generation
    events: asyncio.AbstractEventLoop
    queue: asyncio.Queue[Delta | BaseException]


class AsyncLLM:
    """Concurrent calls share batches. Cancelling a task, or closing a stream, frees its request.

    A thread runs the model while there are requests, so a slow reader holds up nobody.
    """

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._outbox: deque[Delta] = deque()
        self._readers: dict[int, _Reader] = {}
        self._lock = threading.Lock()
        self._driving = False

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
        task = await asyncio.to_thread(
            calls.request,
            self.llm._prompts,
            prompt,
            params,
            settings,
            self._outbox,
            streaming=streaming,
        )
        reader = _Reader(task, asyncio.get_running_loop(), asyncio.Queue())
        self._submit(reader)
        try:
            while True:
                delta = await reader.queue.get()
                if isinstance(delta, BaseException):
                    raise delta
                yield delta
                if delta.finish_reason is not None:
                    break
        finally:
            self.llm._loop.cancel([task])
        if task.error is not None:
            raise task.error

    def _submit(self, reader: _Reader) -> None:
        with self._lock:
            self.llm._loop.add([reader.task])
            self._readers[reader.task.id] = reader
            if not self._driving:
                threading.Thread(target=self._drive, name="kvdecode", daemon=True).start()
                self._driving = True

    def _drive(self) -> None:
        while True:
            try:
                self.llm._loop.step_unless(self._outbox.__len__)
            except BaseException as error:  # Nobody may be left waiting.
                for reader in list(self._readers.values()):
                    self._deliver(reader, error)
            with self._lock:
                for delta in calls.drain(self._outbox):
                    self._deliver(self._readers[delta.request_id], delta)
                    if delta.finish_reason is not None:
                        del self._readers[delta.request_id]
                if not self._readers:
                    self._driving = False
                    return

    def _deliver(self, reader: _Reader, item: Delta | BaseException) -> None:
        try:
            reader.events.call_soon_threadsafe(reader.queue.put_nowait, item)
        except RuntimeError:  # Its event loop has closed.
            self.llm._loop.cancel([reader.task])
