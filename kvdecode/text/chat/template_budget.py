"""How much time and memory one run of a chat template may use. Both grow with what it is given."""

import sys
from collections.abc import Mapping, Set, Sized, ValuesView
from contextvars import ContextVar
from time import monotonic, thread_time
from typing import Any, NoReturn, TypeVar

from jinja2.utils import Namespace

from kvdecode.errors import RequestError

T = TypeVar("T")

ITEM = 8
"""Sizes are in characters, and a place in a list counts as so many."""
INTEGER_BITS = 1 << 14

_LARGE = 256
"""A value this long is worth remembering."""


class RunawayError(RequestError):
    """A template has passed one of its bounds."""


class Budget:
    """The time is this thread's own on a CPU, so neither a busy machine nor a debugger uses it."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}
        self._made: dict[int, Any] = {}
        self._made_size = self._live_size = self._unseen_size = 0
        self._limit, self._next_look = sys.maxsize, float("inf")
        given = self.size_of(variables)
        self._limit = (4 << 20) + 8 * given
        count = len(variables.get("messages", ()))  # Some scan them all again for each one.
        self._seconds = min(0.5 + 2e-6 * given + 3e-4 * count + 5e-5 * count**2, 120)
        self._halves = 2
        self._start_half()

    def tick(self) -> None:
        if monotonic() < self._next_look:
            return
        if (left := self._half_ends - thread_time()) > 0:
            self._next_look = monotonic() + left
        elif self._halves:
            self._start_half()
        else:
            _overrun(f"ran for over {self._seconds:.1f} seconds")

    def allow(self, size: float) -> None:
        """Refuse a value of this size, before it is made."""
        if size > self._limit:
            _overrun(f"made over {self._limit} characters")

    def made(self, value: T) -> T:
        """Take note of a new value."""
        self.tick()
        if isinstance(value, (str, bytes, list, tuple, dict, set)):
            if len(value) >= _LARGE and id(value) not in self._made:
                self._hold(value)
        elif isinstance(value, int):
            self.allow_bits(value.bit_length())
        return value

    def made_unseen(self, size: int) -> None:
        """Take note of a value whose end cannot be watched for, and which so always counts."""
        self._unseen_size += size
        self.allow(self._unseen_size / 4)

    def allow_bits(self, bits: int) -> None:
        if bits > INTEGER_BITS:
            _overrun(f"made a number of over {INTEGER_BITS} bits")

    def size_of(self, value: object) -> int:
        """About how long it is when written out, which it must be able to be.

        A list that holds another twice is small in memory, but not to print, compare or hash.
        """
        if isinstance(value, str):
            return len(value)
        if known := self._sizes.get(id(value)):
            return known[1]
        size, visits, can_change, unvisited = 0, 0, False, [value]
        while unvisited:
            item, visits = unvisited.pop(), visits + 1
            if isinstance(item, (str, bytes)):
                size += len(item)
            elif isinstance(item, int):
                size += item.bit_length() // 3
            elif isinstance(item, dict):
                size += 2 * ITEM * len(item)
                unvisited += (*item, *item.values())
            elif isinstance(item, (list, tuple, range, Set, ValuesView)):
                size += ITEM * len(item)
                unvisited += item
            elif isinstance(item, Namespace):
                unvisited.append(item._Namespace__attrs)
                can_change = True
            if size > self._limit or not visits % _LARGE:
                self.allow(size)
                self.tick()
        if visits >= _LARGE and not can_change:  # A loop often searches one long list each time.
            if len(self._sizes) >= 16:
                self._sizes.clear()
            self._sizes[id(value)] = value, size
        return size

    def _start_half(self) -> None:
        """The time is given in halves, so that no one pause, as for garbage, can use it all."""
        self._halves -= 1
        self._half_ends = thread_time() + self._seconds / 2
        self._next_look = monotonic() + self._seconds / 2

    def _hold(self, value: Sized) -> None:
        """Only what the template still has counts: a text built piece by piece is copied often."""
        self.allow(size := shallow_size(value))
        self._made[id(value)] = value
        self._made_size += size
        if self._made_size > 2 * self._live_size + (1 << 16):
            counts = list(map(sys.getrefcount, self._made.values()))  # Two of each are ours.
            held = zip(self._made.items(), counts, strict=True)
            self._made = dict(entry for entry, count in held if count > 2)
            self._made_size = self._live_size = sum(map(shallow_size, self._made.values()))
            self.allow(self._live_size / 4)


budget: ContextVar[Budget] = ContextVar("budget")
"""That of the template which this thread is running."""


def shallow_size(value: Sized) -> int:
    return len(value) * (1 if isinstance(value, (str, bytes)) else ITEM)


def _overrun(what: str) -> NoReturn:
    raise RunawayError(
        f"The model's chat template {what} on these messages, far more than a sound one needs, "
        "and was stopped. Correct the template, or pass the prompt as a string."
    )
