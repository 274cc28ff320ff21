"""What the engine sees of any runner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core

PAGE_TOKENS = _core.PAGE_TOKENS

Row: TypeAlias = tuple[list[int], int, list[int], int, _core.Sampler | None]
"""Feed these tokens at this position of these pages, give so many results, draw with this."""


@dataclass(kw_only=True)
class Limits:
    """What a runner can do. The scheduler keeps to it."""

    max_length: int
    max_batch: int
    pages: int
    page_tokens: int
    step_tokens: int
    """The most tokens in one step."""
    step_results: int
    """The most rows of logits in one step."""


@dataclass(kw_only=True, eq=False)
class Runner(ABC):
    name: str
    device: str
    precision: str
    kv_dtype: str
    threads: int
    fingerprint: str
    vocab_size: int
    """The width of the output, which for some exports is not logits but hidden states."""
    hidden_size: int | None = None
    """The width of the rows that the graph takes in place of ids."""
    token_bytes: int
    """The KV of one token."""
    caches: int
    limits: Limits
    native: _core.Runner

    def __post_init__(self) -> None:
        self.logits = self.native.logits()
        self.kv_bytes = self.native.kv_bytes

    @property
    def kv_allocations(self) -> int:
        return self.native.kv_allocations if self.kv_bytes else 0

    def close(self) -> None:
        if hasattr(self, "native"):
            self.kv_bytes = 0
            del self.native, self.logits

    def first_bad_cache(self, pages: list[int], length: int) -> str | None:
        """The name of the first cache that holds a NaN or an infinity for this sequence."""
        kv = self.read_kv(pages, length)
        return next((name for name, cells in kv.items() if not np.isfinite(cells).all()), None)

    def step(self, rows: Sequence[Row]) -> list[int]:
        """Each row's token, `NO_TOKEN` or `UNSOUND`. The results are left in `logits`."""
        return self.native.step(rows)

    def copy_page(self, source: int, target: int) -> None:
        for cache in range(self.caches):
            self.native.page(cache, target)[:] = self.native.page(cache, source)

    def read_kv(self, pages: list[int], length: int) -> dict[str, NDArray[Any]]:
        """A sequence's first `length` tokens of KV, tokens first, whatever the kernels' layout."""
        kv = {}
        for name, tokens, cells in self._cells(pages, length):
            if name not in kv:
                kv[name] = np.empty((length, *cells.shape[1:]), cells.dtype)
            kv[name][tokens] = cells
        return kv

    def write_kv(self, pages: list[int], length: int, kv: Mapping[str, NDArray[Any]]) -> bool:
        """The reverse of `read_kv`. False if `kv` has another layout or dtype."""
        first = self._cells(pages[:1], length)
        layout = {name: ((length, *cells.shape[1:]), cells.dtype) for name, _, cells in first}
        if {name: (array.shape, array.dtype) for name, array in kv.items()} != layout:
            return False
        for name, tokens, cells in self._cells(pages, length):
            cells[:] = kv[name][tokens]
        return True

    def _cells(self, pages: list[int], length: int) -> Iterator[tuple[str, slice, NDArray[Any]]]:
        for start, page in zip(range(0, length, PAGE_TOKENS), pages, strict=False):
            end = min(start + PAGE_TOKENS, length)
            for name, cells in self._page_views(page):
                yield name, slice(start, end), cells[: end - start]

    @abstractmethod
    def _page_views(self, page: int) -> Iterator[tuple[str, NDArray[Any]]]:
        """Each cache's name and a writable view of this page of it, tokens first."""
