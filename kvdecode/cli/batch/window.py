"""Run any number of rows through the engine, holding only a window of them."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvdecode.cli.batch.rows import Defaults, InputRow
from kvdecode.errors import KVDecodeError
from kvdecode.results import Completion

if TYPE_CHECKING:
    from kvdecode.llm import LLM

WINDOW_BATCHES = 16
"""How far the work may run ahead of a slow row. It bounds memory, and what a kill can lose."""


def complete(
    llm: "LLM", rows: Iterator[InputRow], defaults: Defaults
) -> Iterator[tuple[InputRow, Completion | Exception]]:
    """Yield each row with its result, in order, as soon as those before it are done."""
    engine, max_batch = llm.engine, llm.stats().max_batch
    window: deque[InputRow] = deque()
    indices: dict[int, int] = {}
    results: dict[int, Completion | Exception] = {}
    while True:
        while window and window[0].index in results:
            yield window[0], results.pop(window.popleft().index)

        has_room = engine.pending < max_batch and len(window) < WINDOW_BATCHES * max_batch
        if has_room and (row := next(rows, None)) is not None:
            window.append(row)
            try:
                prompt, params, template = row.request(defaults)
                indices[engine.submit(prompt, params, **template)] = row.index
            except KVDecodeError as error:
                results[row.index] = error
        elif window:
            for delta in engine.step():
                if (done := delta.completion) is not None:
                    results[indices.pop(delta.request_id)] = done.error or done
        else:
            return
