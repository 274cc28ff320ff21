"""The loop has no thread of its own: the threads that wait for results take turns to run it."""

import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from kvdecode.after_fork import on_fork, refuse_forked
from kvdecode.errors import RequestError

T = TypeVar("T")


class StepLock:
    """Each turn is left inside its `try`: a Ctrl-C at the start of a `finally` would keep it."""

    def __init__(self) -> None:
        # Reentrant, because a finaliser that cancels a request can run at any point.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._holder: int | None = None
        self._waiting = 0
        self._queue: list[int] = []
        """Threads in `take`. They go first, or a thread that keeps stepping would starve them."""
        self.is_lost = False
        """The process was forked during another thread's turn, which will never end."""
        on_fork(self, StepLock._forget_other_threads)

    def take(self, work: Callable[[], T]) -> T:
        """Do `work` alone."""
        me = self.identify()
        try:
            with self._lock:
                self._queue.append(me)
                while self._holder is not None or self._queue[0] != me:
                    self._wait()
                self._holder = me
                del self._queue[0]
            result = work()
            self._leave(me)
        except BaseException:
            with self._lock:
                if me in self._queue:
                    self._queue.remove(me)
            self._leave(me)
            raise
        return result

    def take_unless(self, ready: Callable[[], object], work: Callable[[], object]) -> None:
        """Do `work` alone, unless another thread's turn makes `ready` true first."""
        me = self.identify()
        try:
            with self._lock:
                while not ready():
                    if self._holder is None and not self._queue:
                        self._holder = me
                        break
                    self._wait()
                else:
                    return
            work()
            self._leave(me)
        except BaseException:
            self._leave(me)
            raise

    def take_if_free(self, work: Callable[[], object]) -> None:
        """Do `work` alone, unless a turn is under way or is about to begin. It never waits."""
        # At exit, a daemon thread may have been stopped while it held the lock.
        if self._holder is None and not (self.is_lost or sys.is_finalizing()):
            self.take_unless(lambda: self._holder is not None or self._queue, work)

    def identify(self) -> int:
        """The calling thread, which must not be inside a turn: it would wait for itself."""
        if self.is_lost:
            refuse_forked("this LLM")
        me = threading.get_ident()
        if self._holder == me:
            raise RequestError("A logits processor cannot call the model that is running it.")
        return me

    def _forget_other_threads(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting, self._queue = 0, []
        self.is_lost |= self._holder not in (None, threading.get_ident())

    def _wait(self) -> None:
        self._waiting += 1
        try:
            self._changed.wait()
        finally:
            self._waiting -= 1

    def _leave(self, me: int) -> None:
        with self._lock:
            if self._holder == me:
                self._holder = None
            if self._waiting and self._holder is None:
                self._changed.notify_all()
