"""Threads that callers share fairly."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from kvdecode.after_fork import on_fork

T = TypeVar("T")


class FairThreadPool:
    """Owners take turns, and none has more than half of the threads.

    Work waits here and not in the executor, which would keep it even after it was cancelled.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._threads = threads
        self._name = name
        self._reset()
        on_fork(self, FairThreadPool._reset)

    async def run(self, owner: Hashable, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        try:
            with self._lock:
                self._lines.setdefault(owner, {})[outcome] = work
                self._start_next()
            return await asyncio.wrap_future(outcome)
        finally:
            with self._lock:
                if (line := self._lines.get(owner)) and line.pop(outcome, None) and not line:
                    del self._lines[owner]

    def _start_next(self) -> None:
        share = (self._threads + 1) // 2
        owner = next((owner for owner in self._lines if self._running[owner] < share), None)
        if owner is None or self._running.total() == self._threads:
            return
        line = self._lines.pop(owner)
        outcome = next(iter(line))
        work = line.pop(outcome)
        if line:
            self._lines[owner] = line
        self._executor.submit(self._work, owner, [(outcome, work)])
        self._running[owner] += 1

    def _work(self, owner: Hashable, job: list[tuple[Future[Any], Callable[[], Any]]]) -> None:
        """The job comes in a list that is emptied, so that no traceback leads back to it."""
        outcome, work = job.pop()
        try:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            del outcome
            with self._lock:
                self._running -= Counter([owner])
                self._start_next()

    def _reset(self) -> None:
        self._executor = ThreadPoolExecutor(self._threads, self._name)
        self._lines: dict[Hashable, dict[Future[Any], Callable[[], Any]]] = {}
        self._running: Counter[Hashable] = Counter()
        self._lock = threading.RLock()
