"""Threads that cannot change a result.

BLAS orders its sums by its thread count. So it gets one thread, and the work is shared out here,
in pieces whose bounds depend only on the data's size.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

Run = Callable[[Callable[[slice], None], Iterable[slice]], None]
"""Calls a function on each piece, and waits for them all."""

_BLAS = Lock()
"""The limit is the whole process's, so one calibration's end must not lift it under another."""


def pieces(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


@contextmanager
def workers(threads: int) -> Iterator[Run]:
    def start() -> None:
        threadpool_limits(1, "blas")  # OpenMP builds of BLAS keep a limit for each thread.
        np.seterr(all="ignore")  # Overflow is found in the results, and reported once.

    with (
        _BLAS,
        threadpool_limits(1, "blas"),
        ThreadPoolExecutor(threads, initializer=start) as pool,
    ):

        def run(work: Callable[[slice], None], parts: Iterable[slice]) -> None:
            list(pool.map(work, parts))

        yield run
