"""The int4 build that drafts for a wider one."""

import math
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvdecode.errors import KVDecodeError, ModelError
from kvdecode.files import Source, cached, notes, recall, remember
from kvdecode.futures import result_of
from kvdecode.graphs import entry_key, manifest
from kvdecode.progress import reported_to
from kvdecode.weights.built_record import RECORD_FILE
from kvdecode.weights.formats import HELD_BITS, INT4

if TYPE_CHECKING:
    from kvdecode.weights.interface import Weights

_LEAST_BYTES = 1 << 29
"""Of weights. A smaller model waits less for them, and its copy errs more often."""
_MEMORY_SHARE = 0.75
_SPARE_DISK = 2 << 30


class LowBitCopy:
    def __init__(self, source: Source, precision: str, parameters: int, is_dense: bool) -> None:
        self._source, self._is_dense = source, is_dense
        self._bits = HELD_BITS[precision]
        self._original_size = parameters * self._bits / 8
        self._size = parameters * (INT4.stored_bits + 0.5) / 8  # with a wider embedding

    def obstacle(self) -> str | None:
        """Why there can be none."""
        if self._bits <= INT4.stored_bits:
            return "the model's weights are no wider than that"
        if self._bits < 16 and RECORD_FILE in self._source.files():
            return "this built folder is already quantised"
        return None

    def pays(self, memory: int, kv_bytes: int = 0) -> bool:
        """With experts, the tokens of a draft share few weights, and so cost nearly a step each."""
        fits = self._original_size + self._size + kv_bytes <= _MEMORY_SHARE * memory
        return fits and self._bits >= 16 and self._is_dense and self._original_size >= _LEAST_BYTES

    def make(self) -> Path:
        return self._cached(self._write)

    def try_to_make(self) -> Path | None:
        """None if there is no room for it, or if int4 cannot hold the weights."""
        origin, root = self._source.origin(), notes.location()
        failure = {"no copy of": origin.model, "version": manifest.VERSION}

        def write(entry: Path) -> None:
            # The original may be taking its room at the same time.
            needed = self._size + self._original_size + _SPARE_DISK
            if origin.version in recall(failure) or shutil.disk_usage(root).free < needed:
                raise CancelledError
            try:
                self._write(entry)
            except ModelError as error:
                if error.__cause__ is None:  # The weights are at fault, not the disk or the hub.
                    remember(failure, {origin.version: str(error)}, origin.model)
                raise

        with suppress(KVDecodeError, CancelledError, MemoryError, OSError):
            return self._cached(write)
        return None

    def _cached(self, write: Callable[[Path], None]) -> Path:
        key = entry_key(self._source, "auto") | {"copy": "int4"}
        return cached(self._source.origin(), key, write, "int4 copy")

    def _write(self, entry: Path) -> None:
        from kvdecode.graphs import cpu
        from kvdecode.weights import readers
        from kvdecode.weights.requantised import Requantised

        cpu.write(Requantised(readers.open_weights(self._source, "auto")[0]), entry)


@contextmanager
def made_meanwhile(source: Source, memory: int, original: "Weights") -> Iterator[None]:
    """Packing the original leaves other cores idle, so a copy that pays is made on one of them."""
    parameters = sum(map(math.prod, original.shapes.values()))
    is_dense = all(getattr(m, "experts", 1) == 1 for m in original.spec.modules.values())
    copy, is_given_up = (
        LowBitCopy(source, original.precision, parameters, is_dense),
        threading.Event(),
    )

    def check(_amount: int) -> None:
        if is_given_up.is_set():
            raise CancelledError

    def make() -> None:
        with reported_to(check):
            copy.try_to_make()

    with ThreadPoolExecutor(1, "kvdecode-copy") as pool:
        try:
            making = pool.submit(make) if copy.pays(memory) else None
            yield
            if making is not None:
                result_of(making)
        finally:
            is_given_up.set()
