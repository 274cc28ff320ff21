"""The `paged` runner, for the graphs that kvdecode builds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.errors import ModelError
from kvdecode.manifest import Manifest
from kvdecode.runtime import library
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import PAGE_TOKENS, Limits, Runner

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
        plane = PAGE_TOKENS * -(-manifest.head_size // 16) * 16
        page_bytes = manifest.layers * manifest.kv_heads * 2 * plane * self._dtype.itemsize
        threads = options.thread_count()
        limits = _limits(manifest, options, page_bytes, threads)

        cell, shape = _core.Type[self._dtype.name], (manifest.kv_heads, 2, plane)
        try:
            native = _core.PagedRunner(
                _core.SessionSettings(folder / manifest.graphs[kv_dtype], threads),
                [
                    _core.CacheSpec(f"past.{i}", f"present.{i}", cell, shape)
                    for i in range(manifest.layers)
                ],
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
            token_bytes=page_bytes // PAGE_TOKENS,
            caches=manifest.layers,
            limits=limits,
            native=native,
        )

    def _page_views(self, page: int) -> Iterator[tuple[str, NDArray[Any]]]:
        """As [tokens, KV heads, head size]. csrc/kernels/attention.h gives the layout."""
        heads, size = self._manifest.kv_heads, self._manifest.head_size
        for layer in range(self.caches):
            planes = self.native.page(layer, page).view(self._dtype).reshape(heads, 2, -1)
            keys = planes[:, 0].reshape(heads, -1, PAGE_TOKENS).transpose(2, 0, 1)
            values = planes[:, 1].reshape(heads, PAGE_TOKENS, -1).transpose(1, 0, 2)
            yield f"key.{layer}", keys[:, :, :size]
            yield f"value.{layer}", values[:, :, :size]


def _limits(manifest: Manifest, options: Options, page_bytes: int, threads: int) -> Limits:
    length = options.wanted_length(manifest.max_length)
    max_batch = int(options.max_batch or _DEFAULT_BATCH)
    # Contexts and the prefix cache need pages too, however small the batch.
    sequences = max(max_batch, _DEFAULT_BATCH)
    pages = options.kv_budget(-(-length // PAGE_TOKENS) * page_bytes, sequences) // page_bytes
    chunk = min(max(int(_STEP_WORK * threads / manifest.parameters), 16), 512)
    return Limits(
        max_length=options.cut_length(length, pages * PAGE_TOKENS, page_bytes),
        max_batch=max_batch,
        pages=pages,
        page_tokens=PAGE_TOKENS,
        step_tokens=chunk,
        step_results=max_batch + _PROMPT_RESULTS,
    )
