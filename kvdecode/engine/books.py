"""Who holds each of a pool's pages or slots, and which can be found by what they hold."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")


class Books(Generic[K]):
    """One that is indexed stays findable when nobody holds it, until its memory is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        """Those that are indexed and that nobody holds, the least recently used first."""
        self.by_key: dict[K, int] = {}
        self.key_of: dict[int, K] = {}
        self._untouched = 0
        """The first that was never used. Those before it are preferred: they are resident."""
        self._free: list[int] = []

    @property
    def room(self) -> int:
        return self.count - len(self.holders)

    def allocate(self) -> int:
        if self._free:
            number = self._free.pop()
        elif self._untouched < self.count:
            number = self._untouched
            self._untouched += 1
        else:
            number, _ = self.idle.popitem(last=False)
            self.forget(number)
        self.holders[number] = 1
        return number

    def index(self, key: K, number: int) -> int:
        """Returns the one that has this key, which is another if one had it already."""
        if (twin := self.by_key.setdefault(key, number)) == number:
            self.key_of[number] = key
        return twin

    def forget(self, number: int) -> None:
        del self.by_key[self.key_of.pop(number)]

    def discard(self, key: K) -> None:
        """Make it no longer findable, so that its memory is used again before any new."""
        if (number := self.by_key.get(key)) is not None:
            self.forget(number)
            if number in self.idle:
                del self.idle[number]
                self._free.append(number)

    def refresh(self, key: K | None) -> None:
        """Make it the last to lose its memory."""
        if key is not None and (number := self.by_key.get(key, -1)) in self.idle:
            self.idle.move_to_end(number)

    def hold(self, number: int) -> int:
        self.idle.pop(number, None)
        self.holders[number] = self.holders.get(number, 0) + 1
        return number

    def drop(self, number: int) -> None:
        self.holders[number] -= 1
        if self.holders[number] == 0:
            del self.holders[number]
            if number in self.key_of:
                self.idle[number] = None
            else:
                self._free.append(number)

    def drop_from(self, numbers: list[int], index: int) -> None:
        # Last first, so that a prefix outlives its continuations.
        while len(numbers) > index:
            if (number := numbers.pop()) >= 0:
                self.drop(number)

    def reset(self) -> None:
        for book in (self.holders, self._free, self.idle, self.by_key, self.key_of):
            book.clear()
        self._untouched = 0
