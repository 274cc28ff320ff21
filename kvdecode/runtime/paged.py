"""The `paged` runner, for the graphs that kvdecode builds."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.graphs.signature import Signature
from kvdecode.runtime import cpu_pages
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import (
    PAGE_TOKENS,
    SLOTS_EACH,
    Identity,
    Limits,
    Row,
    Runner,
    slot_bytes,
)
from kvdecode.runtime.session import Session, explaining_memory
from kvdecode.weights.formats import dtype_named

_DEFAULT_BATCH = 64
_PROMPT_RESULTS = 64
# Multiply-adds for one thread in one step: about half a second. It bounds how long a prompt can
# hold up running streams, or a Ctrl-C.
_STEP_WORK = 20e9
_LEAST_CHUNK = 96  # Fewer tokens would not repay reading the weights.
_CUDA_PAGE_TOKENS = 256  # the one size that every CUDA release of PagedAttention takes
_CUDA_BATCH = 256  # some releases add up the rows' lengths in one block of so many threads


class PagedRunner(Runner):
    def __init__(
        self,
        signature: Signature,
        session: Session,
        options: Options,
        identity: Identity,
        work: int,
        owner: Runner | None = None,
    ) -> None:
        """With an `owner`, it has that runner's limits and works on its KV."""
        page_tokens = _CUDA_PAGE_TOKENS if session.device.is_cuda else PAGE_TOKENS
        pages = [replace(cache, shape=cache.page_shape(page_tokens)) for cache in signature.caches]
        self._page_sizes = [math.prod(p.shape) * dtype_named(p.dtype).itemsize for p in pages]
        if owner is None:
            limits = _limits(signature, session, options, page_tokens, self._page_sizes, work)
        else:
            limits = owner.limits
        laid_out = replace(signature, caches=tuple(pages), max_length=limits.max_length)
        with explaining_memory(session.device):
            native = _core.NativePagedRunner(
                laid_out,
                session,
                limits.pages,
                page_tokens,
                limits.max_batch,
                limits.step_results,
                limits.window_pages,
                limits.slots,
                None if owner is None else owner.native,
            )
        super().__init__(signature, session, options, identity, limits, native)

    @property
    def token_bytes(self) -> int:
        return sum(self._page_sizes) // self.limits.page_tokens

    def read_kv(self, held: Row) -> dict[str, NDArray[Any]]:
        return super().read_kv(held) | cpu_pages.gains(self.signature.caches)

    def write_kv(self, held: Row, kv: Mapping[str, NDArray[Any]]) -> bool:
        adapted = cpu_pages.adapted(self.signature.caches, kv) if self.device == "cpu" else kv
        return super().write_kv(held, adapted)

    def _views(self, cache: int, page: NDArray[np.uint8]) -> Iterator[tuple[str, NDArray[Any]]]:
        """As [tokens, KV heads, head size]."""
        declared = self.signature.caches[cache]
        (_, layer, *kind), (*_, heads, size) = declared.past.split("."), declared.shape
        if kind:
            yield f"{kind[0]}.{layer}", page.view(declared.dtype).reshape(-1, heads, size)
        else:
            yield from cpu_pages.views(declared, page)

    def _read_page(self, cache: int, number: int) -> NDArray[np.uint8]:
        page = super()._read_page(cache, number)
        return cpu_pages.paired(self.signature.caches[cache], page, undo=True)

    def _write_page(self, cache: int, number: int, page: NDArray[np.uint8]) -> None:
        super()._write_page(cache, number, cpu_pages.paired(self.signature.caches[cache], page))


def _limits(
    signature: Signature,
    session: Session,
    options: Options,
    page_tokens: int,
    page_sizes: list[int],
    work: int,
) -> Limits:
    """`page_sizes` has the bytes of a page in each cache."""
    device, length = session.device, options.wanted_length(signature.max_length)
    max_batch = int(options.max_batch or _DEFAULT_BATCH)
    if device.is_cuda:
        max_batch = min(max_batch, _CUDA_BATCH)
    if device.gpu is None:
        chunk = min(max(int(_STEP_WORK * options.thread_count() / work), _LEAST_CHUNK), 512)
    else:
        chunk = 2048 if device.is_cuda else 256
    # Contexts and the prefix cache need pages too, however small the batch.
    sequences = max(max_batch, _DEFAULT_BATCH)
    padding = int(session.captures)  # a page for the rows that fill up a captured batch
    pages_each = -(-length // page_tokens) + padding

    # Windows get pages of their own, if a sequence can grow beyond those that it would hold.
    window = max((cache.window or 0 for cache in signature.caches), default=0)
    window_each = (window + chunk) // page_tokens + 3
    whole = options.kv_budget(device, pages_each * sum(page_sizes), sequences)
    has_table = any(given.role == "window_table" for given in signature.call.inputs)
    if not has_table or window_each >= min(pages_each, whole // sum(page_sizes)):
        window = window_each = 0
    sized = zip(signature.caches, page_sizes, strict=True)
    sliding = sum(size for cache, size in sized if window and cache.window)
    page_bytes = sum(page_sizes) - sliding

    fixed = window_each * sliding + SLOTS_EACH * slot_bytes(signature)
    budget, shares = options.divide_budget(device, pages_each * page_bytes, fixed, sequences)
    if page_bytes:
        pages = min(budget // page_bytes, device.most_in_buffer(max(page_sizes))) - padding
    else:
        pages = sequences * pages_each * (budget >= 0)
    least = (1 + padding) * page_bytes + fixed
    return Limits(
        max_length=options.cut_length(length, pages * page_tokens, least),
        max_batch=max_batch,
        pages=pages,
        page_tokens=page_tokens,
        step_tokens=chunk,
        step_results=max_batch + _PROMPT_RESULTS,
        window=window,
        window_pages=int(shares * window_each),
        slots=int(shares * SLOTS_EACH) if signature.states else 0,
    )
