"""The `paged` runner, for the graphs that kvdecode builds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.errors import ModelError
from kvdecode.manifest import Manifest
from kvdecode.runtime import library
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import Limits, Runner

_PAGE = _core.PAGE_TOKENS
_DTYPES = {"fp32": "float32", "fp16": "float16"}
_DEFAULT_BATCH = 64
_PROMPT_RESULTS = 64
# Multiply-adds for one thread in one step: about half a second. It bounds how long a prompt can
# hold up running streams, or a Ctrl-C.
_STEP_WORK = 20e9


class PagedRunner(Runner):
    def __init__(self, folder: Path, options: Options) -> None:
        library.start()
        manifest = self._manifest = Manifest.read(folder)
        kv_dtype = next(iter(manifest.graphs)) if options.kv_dtype == "auto" else options.kv_dtype
        self._dtype = np.dtype(_DTYPES[kv_dtype])
        plane = _PAGE * -(-manifest.head_size // 16) * 16
        page_bytes = manifest.layers * manifest.kv_heads * 2 * plane * self._dtype.itemsize
        threads = options.thread_count()
        limits = _limits(manifest, options, page_bytes, threads)

        cell, shape = _core.Type[self._dtype.name], (manifest.kv_heads, 2, plane)
        try:
            native = _core.PagedRunner(
                _core.SessionSettings(folder / manifest.graphs[kv_dtype], threads),
                [_core.CacheSpec(f"past.{i}", f"present.{i}", cell, shape) for i in self._layers],
                limits.pages,
                manifest.vocab_size,
                limits.step_results,
            )
        except ModelError as error:
            raise ModelError(
                f"The built model cannot be loaded ({error}). Delete {folder} to build it again."
            ) from None
        super().__init__(
            name="paged",
            device="cpu",
            precision=manifest.precision,
            kv_dtype=kv_dtype,
            threads=threads,
            fingerprint=manifest.fingerprint,
            vocab_size=manifest.vocab_size,
            limits=limits,
            native=native,
        )

    @property
    def _layers(self) -> range:
        return range(self._manifest.layers)

    def copy_page(self, source: int, target: int) -> None:
        for layer in self._layers:
            self.native.page(layer, target)[:] = self.native.page(layer, source)

    def read_kv(self, pages: list[int], length: int) -> dict[str, NDArray[Any]]:
        kv = {name: np.empty(self._shape(length), self._dtype) for name in self._names()}
        for name, tokens, cells in self._cells(pages, length):
            kv[name][tokens] = cells
        return kv

    def write_kv(self, pages: list[int], length: int, kv: Mapping[str, NDArray[Any]]) -> bool:
        layout = dict.fromkeys(self._names(), (self._shape(length), self._dtype))
        if {name: (array.shape, array.dtype) for name, array in kv.items()} != layout:
            return False
        for name, tokens, cells in self._cells(pages, length):
            cells[:] = kv[name][tokens]
        return True

    def _names(self) -> list[str]:
        return [f"{kind}.{layer}" for layer in self._layers for kind in ("key", "value")]

    def _shape(self, length: int) -> tuple[int, int, int]:
        return length, self._manifest.kv_heads, self._manifest.head_size

    def _cells(self, pages: list[int], length: int) -> Iterator[tuple[str, slice, NDArray[Any]]]:
        """Views of each page as [tokens, KV heads, head size]. See csrc/kernels/attention.h."""
        _, heads, size = self._shape(length)
        for layer in self._layers:
            for start, page in zip(range(0, length, _PAGE), pages, strict=False):
                count = min(_PAGE, length - start)
                planes = self.native.page(layer, page).view(self._dtype).reshape(heads, 2, -1)
                keys = planes[:, 0].reshape(heads, -1, _PAGE).transpose(2, 0, 1)
                values = planes[:, 1].reshape(heads, _PAGE, -1).transpose(1, 0, 2)
                yield f"key.{layer}", slice(start, start + count), keys[:count, :, :size]
                yield f"value.{layer}", slice(start, start + count), values[:count, :, :size]


def _limits(manifest: Manifest, options: Options, page_bytes: int, threads: int) -> Limits:
    length = options.wanted_length(manifest.max_length)
    max_batch = int(options.max_batch or _DEFAULT_BATCH)
    # Contexts and the prefix cache need pages too, however small the batch.
    sequences = max(max_batch, _DEFAULT_BATCH)
    pages = options.kv_budget(-(-length // _PAGE) * page_bytes, sequences) // page_bytes
    chunk = min(max(int(_STEP_WORK * threads / manifest.parameters), 16), 512)
    return Limits(
        max_length=options.cut_length(length, pages * _PAGE, page_bytes),
        max_batch=max_batch,
        pages=pages,
        page_tokens=_PAGE,
        step_tokens=chunk,
        step_results=max_batch + _PROMPT_RESULTS,
    )
