"""The places in the batch and its queue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvdecode.engine.generation import Generation
from kvdecode.server.errors import ApiError


class Admission:
    """Each unfinished choice holds a place, but no request takes more than half of those free.

    The rest of its choices wait uncounted, so it cannot fill the queue for others.
    """

    def __init__(self, capacity: int, on_refusal: Callable[[], None]) -> None:
        self._capacity = capacity
        self._on_refusal = on_refusal
        self._preparing: set[object] = set()
        self._running: dict[object, tuple[list[Generation], int]] = {}

    @contextmanager
    def preparing(self, generates: bool) -> Iterator[None]:
        """A place for a request whose size is not known yet."""
        self._require(1, self._capacity - len(self._preparing) - (generates and self._taken()))
        self._preparing.add(ticket := object())
        try:
            yield
        finally:
            self._preparing.remove(ticket)

    @contextmanager
    def running(self, tasks: list[Generation]) -> Iterator[None]:
        free = self._capacity - self._taken()
        self._require(min(len(tasks), self._capacity // 2 + 1), free)
        self._running[ticket := object()] = (tasks, (free + 1) // 2)
        try:
            yield
        finally:
            del self._running[ticket]

    def _taken(self) -> int:
        """A slow reader holds memory, but no place once its text is done."""
        return sum(
            min(most, sum(task.finish_reason is None for task in tasks))
            for tasks, most in list(self._running.values())
        )

    def _require(self, places: int, free: int) -> None:
        if places > free:
            self._on_refusal()
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
