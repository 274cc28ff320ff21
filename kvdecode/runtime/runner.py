"""What the engine sees of any runner."""

import math
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.graphs.signature import FixedState, Signature
from kvdecode.runtime.mapped import MappedFiles
from kvdecode.runtime.options import Options
from kvdecode.runtime.sampler import Sampler
from kvdecode.runtime.session import Session
from kvdecode.weights.formats import dtype_named

PAGE_TOKENS = _core.PAGE_TOKENS
SLOTS_EACH = 4
"""For each sequence: one that a step reads, one that it writes, and a snapshot each of the prompt
and of the reply."""
_SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class Row(NamedTuple):
    """One sequence's part in a step. csrc/runner/runner.h has the same fields."""

    tokens: list[int]
    position: int
    """Of the first of those tokens."""
    pages: list[int]
    results: int
    """Logits are wanted for so many of the last tokens."""
    sampler: Sampler | None = None
    """Draws from the last result."""
    position_offset: int = 0
    """As `Signature.position_offset` gives it. It moves nothing in the cache."""
    window_pages: Sequence[int] = ()
    """If caches with a window have pages of their own. Those that were given back are -1."""
    slot: int = -1
    """It has the fixed-size state at `position`. -1 stands for zeros."""
    saves: Sequence[tuple[int, int]] = ()
    """Lengths in order, each with another slot that gets the state at that length."""
    adapter: int = 0
    """1 for the first of `Signature.adapters`, and so on. 0 for none."""


class Identity(NamedTuple):
    """What a saved context must have in common with a model."""

    precision: str
    fingerprint: str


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
    window: int = 0
    window_pages: int = 0
    """If not 0, caches that read only a `window` of tokens have so many pages of their own."""
    slots: int = 0


class Runner(ABC):
    def __init__(
        self,
        signature: Signature,
        session: Session,
        options: Options,
        identity: Identity,
        limits: Limits,
        native: _core.NativeRunner,
    ) -> None:
        self.signature = replace(signature, max_length=limits.max_length)
        self.session, self.limits, self.native = session, limits, native
        self.name, self.threads = signature.runner, options.thread_count()
        self.precision, self.fingerprint = identity
        self.kv_dtype = kv_dtype_of(signature)
        self.vocab_size = signature.width
        """The width of the output, which for some exports is not logits but hidden states."""
        self.hidden_size = signature.hidden_size
        self.mapped = MappedFiles()
        """The files that the session reads at each step."""
        self.logits = native.logits()
        self.kv_bytes = native.kv_bytes
        self.slot_bytes = slot_bytes(signature)
        device = session.device
        self.device = device.name
        self._captures = session.captures
        # A process must not end while the GPU is running ahead.
        self._wait = device.gpu and weakref.finalize(self, device.gpu.wait)

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """The KV of one token."""

    @property
    def kv_allocations(self) -> int:
        return self.native.kv_allocations if self.kv_bytes else 0

    def close(self) -> None:
        if hasattr(self, "native"):
            self.kv_bytes = 0
            if self._wait:
                self._wait()
            del self.native, self.logits, self.session, self.mapped

    def first_bad_cache(self, row: Row) -> str | None:
        """The name of the first cache that holds a NaN or an infinity after this row."""
        slot = row.saves[-1][1] if row.saves else -1
        kv = self.read_kv(row._replace(position=row.position + len(row.tokens), slot=slot))
        return next((name for name, cells in kv.items() if not np.isfinite(cells).all()), None)

    def step(self, rows: Sequence[Row]) -> list[int]:
        """Each row's token, `NO_TOKEN` or `UNSOUND`. The results are left in `logits`,
        unless nobody reads them and the device can draw the tokens itself.
        """
        return self._watched_step(rows, ahead=False)

    def step_ahead(self, rows: Sequence[Row]) -> list[int]:
        """The same, but a GPU may go straight on to feed each row its token, if the row has a page
        for that. It then `is_ahead`, and a next step of only such rows has merely to draw.
        """
        return self._watched_step(rows, ahead=True)

    def _watched_step(self, rows: Sequence[Row], ahead: bool) -> list[int]:
        with self.mapped:
            tokens = self._step(rows, ahead)
        if self._captures and not self.session.captures:
            self._captures, cause = False, " ".join(self.session.capture_fault.split())
            message = f"{self.device} could not capture a step, so decoding is slower: {cause:.300}"
            warnings.warn(message, stacklevel=2)
        return tokens

    @property
    def is_ahead(self) -> bool:
        return self.native.is_ahead

    def _step(self, rows: Sequence[Row], ahead: bool) -> list[int]:
        return self.native.step(rows, ahead)

    def copy_page(self, source: int, target: int, of_windows: bool) -> None:
        self.native.copy_page(source, target, of_windows)

    def read_kv(self, held: Row) -> dict[str, NDArray[Any]]:
        """The state before a row. KV has its tokens first, whatever the kernels' layout, and only
        the last of them if the others' pages were given back.
        """
        kv = {}
        for cache, spans in self._spans(held):
            for page, tokens in spans:
                for name, cells in self._views(cache, self._read_page(cache, page)):
                    if name not in kv:
                        kv[name] = np.empty((spans[-1][1].stop, *cells.shape[1:]), cells.dtype)
                    kv[name][tokens] = cells[: tokens.stop - tokens.start]
        for cache, name, state in self._states(held):
            cells = self.native.page(cache, held.slot).view(dtype_named(state.dtype))
            kv[name] = cells.reshape(state.shape).copy()
        return kv

    def write_kv(self, held: Row, kv: Mapping[str, NDArray[Any]]) -> bool:
        """The reverse of `read_kv`. False if `kv` lacks a part, or has another layout or dtype."""
        for cache, spans in self._spans(held):
            blank = np.zeros_like(self.native.page(cache, 0))
            needed = spans[-1][1].stop if spans else 0
            views = dict(self._views(cache, blank))
            for name, cells in views.items():
                given = kv.get(name, cells[:0])
                if (given.ndim, given.shape[1:], given.dtype) != (
                    cells.ndim,
                    cells.shape[1:],
                    cells.dtype,
                ):
                    return False
                if not needed <= len(given) <= held.position:
                    return False
            for page, tokens in spans:
                for name, cells in views.items():
                    cells[: tokens.stop - tokens.start] = kv[name][-needed:][tokens]
                self._write_page(cache, page, blank)
        for cache, name, state in self._states(held):
            if name not in kv or (kv[name].shape, kv[name].dtype.name) != (
                state.shape,
                state.dtype,
            ):
                return False
            self.native.write_page(cache, held.slot, kv[name].reshape(-1).view(np.uint8))
        return True

    def _read_page(self, cache: int, number: int) -> NDArray[np.uint8]:
        """In the order that `_views` takes."""
        return self.native.page(cache, number)

    def _write_page(self, cache: int, number: int, page: NDArray[np.uint8]) -> None:
        self.native.write_page(cache, number, page)

    def _spans(self, held: Row) -> Iterator[tuple[int, list[tuple[int, slice]]]]:
        """For each cache, its pages with their tokens, counted from the first that it still has."""
        size, caches = self.limits.page_tokens, self.signature.caches
        for cache in range(self.native.caches - len(self.signature.states)):
            slides = self.limits.window_pages and caches[cache].window
            pages = [page for page in held.window_pages if page >= 0] if slides else held.pages
            count = held.position - size * held.window_pages.count(-1) * bool(slides)
            starts = zip(pages, range(0, count, size), strict=False)
            yield cache, [(page, slice(start, min(start + size, count))) for page, start in starts]

    def _states(self, held: Row) -> Iterator[tuple[int, str, FixedState]]:
        states = self.signature.states if held.slot >= 0 else ()
        for cache, state in enumerate(states, self.native.caches - len(states)):
            yield cache, f"state.{state.past.removeprefix('past.')}", state

    @abstractmethod
    def _views(self, cache: int, page: NDArray[np.uint8]) -> Iterator[tuple[str, NDArray[Any]]]:
        """From the bytes of one cache's page, named views of them with the tokens first."""


def slot_bytes(signature: Signature) -> int:
    return sum(math.prod(s.shape) * dtype_named(s.dtype).itemsize for s in signature.states)


def kv_dtype_of(signature: Signature) -> str:
    names = {_SHORT_NAMES.get(cache.dtype, cache.dtype) for cache in signature.caches}
    return "+".join(sorted(names)) or "none"
