"""Which sequence holds which KV pages, and which pages hold a known prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import NamedTuple

from kvdecode.runtime import Row, Runner, Sampler


class Namespace(NamedTuple):
    """All that makes equal tokens give other KV, or must keep them apart. It seeds page digests."""

    salt: str | None = None
    position_offset: int = 0
    """`PagePool.classify` keeps it true to the sequence's length."""


@dataclass(slots=True, eq=False)
class TokenSequence:
    tokens: list[int]
    namespace: Namespace = Namespace()  # noqa: RUF009 (a tuple)
    cached: int = 0
    """How many of the tokens have their KV in `pages`."""
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """For full pages: a hash of the page's tokens and of all before them. Filled on demand."""
    private: bool = False
    """Its KV came from a file, so other requests must not find it."""

    def row(self, end: int, results: int, sampler: Sampler | None) -> Row:
        """The row that feeds it from what is cached up to `end`."""
        start, offset = self.cached, self.namespace.position_offset
        return Row(self.tokens[start:end], start, self.pages, results, sampler, offset)


class PagePool:
    """Pages are shared until written. A full page stays findable until its memory is needed."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.count = runner.limits.pages
        self.page_tokens = runner.limits.page_tokens
        self.ceiling = runner.signature.ceiling
        self._position_offset = runner.signature.position_offset
        self._copy = runner.copy_page
        self._prefix_cache = prefix_cache
        self._holders: dict[int, int] = {}
        self._untouched = 0
        """The first page that was never used. Those before it are preferred: they are resident."""
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Indexed pages that nobody holds, the least recently used first."""
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def classify(self, sequence: TokenSequence) -> None:
        """Drop the KV of a sequence whose length has changed its namespace, before a feed."""
        offset = self._position_offset(len(sequence.tokens))
        if offset != sequence.namespace.position_offset:
            self.invalidate(sequence, 0)
            sequence.namespace = sequence.namespace._replace(position_offset=offset)

    def reuse(self, sequence: TokenSequence, limit: int) -> None:
        """Take over indexed pages that continue the sequence, up to `limit` tokens."""
        index = sequence.cached // self.page_tokens
        while digest := self._digest_within(sequence, index, limit):
            if (page := self._page_of.get(digest)) is None:
                return
            self._hold(page)
            self._drop_from(sequence, index)
            sequence.pages.append(page)
            index += 1
            sequence.cached = index * self.page_tokens

    def will_provide(self, other: TokenSequence, sequence: TokenSequence, limit: int) -> bool:
        """Whether `other` is about to compute the page that `sequence` needs next."""
        index = sequence.cached // self.page_tokens
        if other.private or other.cached // self.page_tokens > index:
            return False
        digest = self._digest_within(sequence, index, limit)
        return bool(digest) and digest == self._digest_within(other, index, len(other.tokens))

    def reserve(self, sequence: TokenSequence, length: int) -> bool:
        """Make the sequence writable from its cached length to `length`, or change nothing."""
        pages = sequence.pages
        index = sequence.cached // self.page_tokens
        missing = -(-length // self.page_tokens) - len(pages)
        written = pages[index] if index < len(pages) else None
        shared = written is not None and self._holders[written] > 1
        if missing + shared > self.count - len(self._holders):
            return False
        if written is not None and shared:
            target = self._allocate()
            self._copy(written, target)
            pages[index] = target
            self._drop(written)
        elif written in self._digest_of:
            self._forget(written)
        for _ in range(missing):
            pages.append(self._allocate())
        return True

    def advance(self, sequence: TokenSequence, count: int) -> None:
        """Record that `count` more tokens are cached, and index the pages that they filled."""
        first = sequence.cached // self.page_tokens
        sequence.cached += count
        if not self._prefix_cache or sequence.private:
            return
        for index in range(first, sequence.cached // self.page_tokens):
            digest = self._digest_within(sequence, index, sequence.cached)
            page = sequence.pages[index]
            if (twin := self._page_of.setdefault(digest, page)) == page:
                self._digest_of[page] = digest
            else:
                self._hold(twin)
                sequence.pages[index] = twin
                self._drop(page)

    def fork(self, sequence: TokenSequence) -> TokenSequence:
        pages = sequence.pages[: -(-sequence.cached // self.page_tokens)]
        for page in pages:
            self._hold(page)
        return replace(sequence, tokens=sequence.tokens.copy(), pages=pages, digests=[])

    def uncache(self, sequence: TokenSequence, length: int = 0) -> None:
        """Give up the KV beyond `length` tokens. The tokens stay."""
        sequence.cached = min(sequence.cached, length)
        sequence.private &= sequence.cached > 0
        self._drop_from(sequence, -(-sequence.cached // self.page_tokens))

    def trim(self, sequence: TokenSequence, length: int) -> None:
        """Give up what was reserved beyond `length` tokens, none of which is cached."""
        self._drop_from(sequence, -(-length // self.page_tokens))

    def invalidate(self, sequence: TokenSequence, length: int) -> None:
        """Prepare for the tokens beyond `length` to change."""
        self.uncache(sequence, length)
        del sequence.digests[length // self.page_tokens :]

    def reset(self, sequences: Iterable[TokenSequence]) -> None:
        """Start again from nothing cached, when an interrupt has left the books half written."""
        for sequence in sequences:
            sequence.cached, sequence.private = 0, False
            sequence.pages.clear()
            sequence.digests.clear()
        for book in (self._holders, self._free, self._idle, self._page_of, self._digest_of):
            book.clear()
        self._untouched = 0

    def _digest_within(self, sequence: TokenSequence, index: int, limit: int) -> bytes:
        """The digest of a page that is full within `limit` tokens, else empty."""
        size, digests = self.page_tokens, sequence.digests
        if not self._prefix_cache or (index + 1) * size > limit:
            return b""
        for start in range(len(digests) * size, (index + 1) * size, size):
            tokens = array("i", sequence.tokens[start : start + size]).tobytes()
            before = digests[-1] if digests else _digest(ascii(sequence.namespace).encode())
            digests.append(_digest(before + tokens))
        return digests[index]

    def _allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.count:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._holders[page] = 1
        return page

    def _forget(self, page: int) -> None:
        del self._page_of[self._digest_of.pop(page)]

    def _hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def _drop_from(self, sequence: TokenSequence, index: int) -> None:
        # Last first, so that a prefix outlives its continuations.
        while len(sequence.pages) > index:
            self._drop(sequence.pages.pop())


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=32).digest()
