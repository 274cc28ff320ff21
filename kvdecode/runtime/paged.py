"""The `paged` runner, for the graphs that kvdecode builds."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.graphs.manifest import WEIGHTS_FILE, GpuTarget, Manifest, plane_cells
from kvdecode.runtime.device import Device
from kvdecode.runtime.mapped import MappedFiles
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import DTYPES, PAGE_TOKENS, Limits, Runner, dtype_named
from kvdecode.runtime.session import Session, explaining_memory

_DEFAULT_BATCH = 64
_PROMPT_RESULTS = 64
# Multiply-adds for one thread in one step: about half a second. It bounds how long a prompt can
# hold up running streams, or a Ctrl-C.
_STEP_WORK = 20e9
_CUDA_PAGE_TOKENS = 256  # the one size that every CUDA release of PagedAttention takes
_CUDA_BATCH = 256  # some releases add up the rows' lengths in one block of so many threads


class PagedRunner(Runner):
    def __init__(
        self,
        folder: Path,
        options: Options,
        device: Device | None = None,
        target: GpuTarget | None = None,
    ) -> None:
        device = device or Device()
        manifest = self._manifest = Manifest.read(folder)
        kv_dtype = options.choose_kv_dtype(list(manifest.graphs))
        self._dtype = dtype_named(DTYPES[kv_dtype])
        threads = options.thread_count()
        capturable = target is not None and target.bounds
        session = Session.built(folder / manifest.graphs[kv_dtype], options, device, capturable)

        page_tokens = _CUDA_PAGE_TOKENS if device.is_cuda else PAGE_TOKENS
        heads, size = manifest.kv_heads, manifest.head_size
        if target is None:
            kinds, shape = [""], (heads, 2, plane_cells(size, kv_dtype))
        else:
            kinds, shape = [".key", ".value"], (page_tokens, heads, size)
        names = [f"{layer}{kind}" for layer in range(manifest.layers) for kind in kinds]
        page_bytes = len(names) * math.prod(shape) * self._dtype.itemsize
        limits = _limits(manifest, options, session, page_tokens, page_bytes, len(names))

        cell = self._dtype.name
        caches = [_core.CacheSpec(f"past.{name}", f"present.{name}", cell, shape) for name in names]
        paging = None
        if target is not None:
            paging = _core.GpuPaging(
                page_tokens, limits.max_length, limits.max_batch, target.bounds
            )
        with explaining_memory(device):
            native = _core.NativePagedRunner(
                session, caches, limits.pages, manifest.vocab_size, limits.step_results, paging
            )
        super().__init__(
            name="paged",
            session=session,
            precision=manifest.precision,
            kv_dtype=kv_dtype,
            threads=threads,
            fingerprint=manifest.fingerprint,
            vocab_size=manifest.vocab_size,
            token_bytes=page_bytes // page_tokens,
            caches=len(caches),
            limits=limits,
            native=native,
            mapped=MappedFiles([] if device.gpu else [folder / WEIGHTS_FILE]),
        )

    def _views(self, page: Sequence[NDArray[np.uint8]]) -> Iterator[tuple[str, NDArray[Any]]]:
        """As [tokens, KV heads, head size]. csrc/kernels/attention.h gives the CPU's layout."""
        heads, size = self._manifest.kv_heads, self._manifest.head_size
        cells = [cache.view(self._dtype) for cache in page]
        for layer in range(self._manifest.layers):
            if self.device == "cpu":
                planes = cells[layer].reshape(heads, 2, -1)
                if self._dtype == np.int8:
                    planes, scales = np.split(planes, [-4 * PAGE_TOKENS], axis=2)
                    yield f"key_scale.{layer}", scales[:, 0].view(np.float32).T
                    yield f"value_scale.{layer}", scales[:, 1].view(np.float32).T
                keys = planes[:, 0].reshape(heads, -1, PAGE_TOKENS).transpose(2, 0, 1)
                values = planes[:, 1].reshape(heads, PAGE_TOKENS, -1).transpose(1, 0, 2)
            else:
                keys, values = (cells[2 * layer + i].reshape(-1, heads, size) for i in (0, 1))
            yield f"key.{layer}", keys[:, :, :size]
            yield f"value.{layer}", values[:, :, :size]


def _limits(
    manifest: Manifest,
    options: Options,
    session: Session,
    page_tokens: int,
    page_bytes: int,
    caches: int,
) -> Limits:
    device = session.device
    length = options.wanted_length(manifest.max_length)
    max_batch = int(options.max_batch or _DEFAULT_BATCH)
    if device.is_cuda:
        max_batch = min(max_batch, _CUDA_BATCH)
    # Contexts and the prefix cache need pages too, however small the batch.
    sequences = max(max_batch, _DEFAULT_BATCH)
    padding = int(session.captures)  # a page for the rows that fill up a captured batch
    sequence_bytes = (-(-length // page_tokens) + padding) * page_bytes
    pages = options.kv_budget(device, sequence_bytes, sequences) // page_bytes
    pages = min(pages, device.most_in_buffer(page_bytes // caches)) - padding
    if device.gpu is None:
        chunk = min(max(int(_STEP_WORK * options.thread_count() / manifest.parameters), 16), 512)
    else:
        chunk = 2048 if device.is_cuda else 256
    return Limits(
        max_length=options.cut_length(length, pages * page_tokens, (1 + padding) * page_bytes),
        max_batch=max_batch,
        pages=pages,
        page_tokens=page_tokens,
        step_tokens=chunk,
        step_results=max_batch + _PROMPT_RESULTS,
        short_length=manifest.short_length,
    )
