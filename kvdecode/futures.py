"""Waiting for another thread in a way that Ctrl-C can end."""

from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def result_of(future: Future[T]) -> T:
    """On Windows, a signal is handled only once a wait for a lock is over."""
    while not wait([future], timeout=0.1).done:
        pass
    return future.result()
