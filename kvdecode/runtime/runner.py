"""What the engine sees of any runner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.graphs.signature import Signature
from kvdecode.runtime.array_sampler import cupy_sampler
from kvdecode.runtime.mapped import MappedFiles
from kvdecode.runtime.options import Options
from kvdecode.runtime.sampler import Sampler
from kvdecode.runtime.session import Session

PAGE_TOKENS = _core.PAGE_TOKENS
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
        device = session.device
        self.device = device.name
        self._draw = None
        if device.gpu is not None and device.is_cuda:
            self._draw = cupy_sampler(int(device.name.partition(":")[2]), device.gpu.stream)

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
            self._draw = None  # it borrows the device's stream
            del self.native, self.logits, self.session, self.mapped

    def first_bad_cache(self, pages: list[int], length: int) -> str | None:
        """The name of the first cache that holds a NaN or an infinity for this sequence."""
        kv = self.read_kv(pages, length)
        return next((name for name, cells in kv.items() if not np.isfinite(cells).all()), None)

    def step(self, rows: Sequence[Row]) -> list[int]:
        """Each row's token, `NO_TOKEN` or `UNSOUND`. The results are left in `logits`,
        unless nobody reads them and the device can draw the tokens itself.
        """
        with self.mapped:
            return self._step(rows)

    def _step(self, rows: Sequence[Row]) -> list[int]:
        if (draw := self._draw) is not None:
            drawing = [i for i, row in enumerate(rows) if row.results]
            samplers = [
                row.sampler
                for row in rows
                if row.results == 1 and row.sampler is not None and not row.sampler.reads_logits
            ]
            if samplers and len(samplers) == len(drawing):

                def tokens(address: int) -> list[int]:
                    drawn = dict(
                        zip(drawing, draw(address, self.vocab_size, samplers), strict=True)
                    )
                    return [drawn.get(i, _core.NO_TOKEN) for i in range(len(rows))]

                return self.native.step(rows, tokens)
        return self.native.step(rows)

    def copy_page(self, source: int, target: int) -> None:
        self.native.copy_page(source, target)

    def read_kv(self, pages: list[int], length: int) -> dict[str, NDArray[Any]]:
        """A sequence's first `length` tokens of KV, tokens first, whatever the kernels' layout."""
        kv = {}
        for page, tokens in self._spans(pages, length):
            for name, cells in self._views(self._page(page)):
                if name not in kv:
                    kv[name] = np.empty((length, *cells.shape[1:]), cells.dtype)
                kv[name][tokens] = cells[: tokens.stop - tokens.start]
        return kv

    def write_kv(self, pages: list[int], length: int, kv: Mapping[str, NDArray[Any]]) -> bool:
        """The reverse of `read_kv`. False if `kv` has another layout or dtype."""
        blank = [np.zeros_like(cache) for cache in self._page(0)]
        views = dict(self._views(blank))
        layout = {name: ((length, *cells.shape[1:]), cells.dtype) for name, cells in views.items()}
        if {name: (array.shape, array.dtype) for name, array in kv.items()} != layout:
            return False
        for page, tokens in self._spans(pages, length):
            for name, cells in views.items():
                cells[: tokens.stop - tokens.start] = kv[name][tokens]
            for cache, cells in enumerate(blank):
                self.native.write_page(cache, page, cells)
        return True

    def _spans(self, pages: list[int], length: int) -> Iterator[tuple[int, slice]]:
        size = self.limits.page_tokens
        for page, start in zip(pages, range(0, length, size), strict=False):
            yield page, slice(start, min(start + size, length))

    def _page(self, number: int) -> list[NDArray[np.uint8]]:
        return [self.native.page(cache, number) for cache in range(self.native.caches)]

    @abstractmethod
    def _views(self, page: Sequence[NDArray[np.uint8]]) -> Iterator[tuple[str, NDArray[Any]]]:
        """From the bytes of a page in each cache, named views of them with the tokens first."""


def kv_dtype_of(signature: Signature) -> str:
    names = {_SHORT_NAMES.get(cache.dtype, cache.dtype) for cache in signature.caches}
    return "+".join(sorted(names)) or "none"
