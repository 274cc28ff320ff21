"""What a runner on CUDA does at load, so that no request pays for it or is stopped by it."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeVar

from kvdecode.errors import RequestError
from kvdecode.runtime.device import Device
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import Row, Runner
from kvdecode.runtime.session import explaining_memory

R = TypeVar("R", bound=Runner)

_TRIAL_BYTES = 1 << 30
_WHOLE_PROMPT = 512
_SHORTEST_RANGE = 512  # as in csrc/runner/paged.cpp
_SHARED_ROUNDS = 3  # one to learn the output's shape, and one for each bank


def warmed_up(make: Callable[[Options], R], options: Options, device: Device) -> R:
    """`make` gives runners over one session, which keeps the memory that its largest step took.

    So a small runner takes that step first, and the cache is sized by what is then free.
    """
    if not device.is_cuda:
        return make(options)
    if options.kv_memory is None:
        size = min(device.kv_room()[0] // 2, _TRIAL_BYTES)
        small = replace(options, kv_memory=size, max_length=None)
        # It may be too small. Of any other fault, the next call says what is wrong.
        with suppress(RequestError), closing(make(small)) as trial:
            _run(trial, _largest_steps(trial))
    runner = make(options)
    _run(runner, _largest_steps(runner))
    _run(runner, _captured_steps(runner))
    return runner


def _run(runner: Runner, steps: Iterator[list[Row]]) -> None:
    with explaining_memory(runner.session.device):
        for rows in steps if runner.hidden_size is None else ():
            runner.step(rows)


def _row(runner: Runner, count: int, length: int, results: int = 1, page: int = 0) -> Row:
    """Nobody reads what it writes, so one page can stand for all of them."""
    pages = [page % runner.limits.pages] * -(-length // runner.limits.page_tokens)
    saves = [(length, 0)] if runner.limits.slots else []
    return Row([0] * count, length - count, pages, min(results, count), saves=saves)


def _largest_steps(runner: Runner) -> Iterator[list[Row]]:
    """A prompt beside a full batch, which asks for all the logits that there is room for."""
    limits, signature = runner.limits, runner.signature
    if signature.layout == "none" or limits.max_length < 2:
        return
    count = min(limits.step_tokens, limits.max_length)
    if not signature.continues_with_many:  # It has no chunks, and its longest prompt may not fit.
        count = min(count, _WHOLE_PROMPT)
    others = limits.max_batch - 1
    takes_a_run_each = (signature.start or signature.call).last_only
    prompt = _row(runner, count, count, 1 if takes_a_run_each else limits.step_results - others)
    yield [*[_row(runner, 1, 2)] * others, prompt]


def _captured_steps(runner: Runner) -> Iterator[list[Row]]:
    """Each size of batch, at each range of lengths or in each bank."""
    limits = runner.limits
    if not runner.session.captures or limits.max_length < 2:
        return
    lengths = [2] * _SHARED_ROUNDS
    if runner.name == "paged":
        halves = (limits.max_length >> i for i in range(limits.max_length.bit_length()))
        lengths = [*(length for length in halves if length > _SHORTEST_RANGE), 2]
    for power in reversed(range((limits.max_batch - 1).bit_length() + 1)):
        others = min(1 << power, limits.max_batch) - 1
        for page, length in enumerate(lengths):
            yield [_row(runner, 1, n, page=page) for n in (length, *[2] * others)]
