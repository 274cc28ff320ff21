"""What the engine sees of any runner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core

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

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read_kv(self, pages: list[int], length: int) -> dict[str, NDArray[Any]]:
        """A sequence's first `length` tokens of KV, in a layout that no kernel depends on."""

    @abstractmethod
    def write_kv(self, pages: list[int], length: int, kv: Mapping[str, NDArray[Any]]) -> bool:
        """The reverse of `read_kv`. False if `kv` has another layout or dtype."""
