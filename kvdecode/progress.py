"""Progress on stderr. Bars are shown only on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

LOG_SECONDS = 60.0

_listener: ContextVar[Callable[[int], None] | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(listener: Callable[[int], None]) -> Iterator[None]:
    """This thread's progress goes to the listener, and shows no bar."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(
    label: str, total: int | None, *, counts: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by an amount."""
    if (listener := _listener.get()) or sys.stderr is None or not sys.stderr.isatty():
        yield listener or (lambda _amount: None)
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *([bars.MofNCompleteColumn()] if counts else []),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600 if counts else 30,  # Rows end in bursts, and may take minutes.
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def row_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """For a job that may run for hours: where there is no terminal, a log gets a line at times."""
    if sys.stderr is None or sys.stderr.isatty():
        with progress(label, total, counts=True) as advance:
            yield advance
        return
    done, started = 0, time.monotonic()
    logged = started

    def log(amount: int) -> None:
        nonlocal done, logged
        done += amount
        if (now := time.monotonic()) - logged >= LOG_SECONDS:
            logged, line = now, f"{done} rows"
            if total is not None:
                left = timedelta(seconds=round((now - started) * max(total - done, 0) / done))
                line = f"{done} of {total} rows, {left} left"
            print(f"{label}: {line}.", file=sys.stderr)

    yield log
