"""Models with few pages, a cold reference, and an audit of the page books."""

import random
from collections import Counter
from functools import cache

from drafting import eager

from kvdecode import LLM
from kvdecode.engine.draft_model import DraftModel
from kvdecode.engine.snapshots import SnapshotPool

PAGE = 32
PAGE_BYTES = 16 << 10  # of the tiny Llama
SAMPLED = {"temperature": 1.1, "seed": 5, "frequency_penalty": 0.3, "ignore_eos": True}
REPETITIVE = SAMPLED | {"logit_bias": {7: 60, 8: 59}}


def ids(count, seed=0):
    return random.Random(seed).choices(range(3, 311), k=count)


def small(folder, pages, step_tokens=512, **options):
    options = {"max_length": min(pages * PAGE, 512), "threads": 1, "speculate": None} | options
    llm = LLM(folder, kv_memory=pages * PAGE_BYTES, **options)
    assert llm.stats().pages == pages
    return _tuned(llm, step_tokens)


def cramped(folder, pages, step_tokens=512, *, max_length, **options):
    """For a model with slots or windows, of which it then has few too."""
    llm = LLM(folder, **{"threads": 1, "speculate": None} | options)
    limits, pool = llm._loop.runner.limits, llm._loop.pool
    assert limits.slots or limits.window_pages
    limits.max_length = llm._prompts.max_length = max_length
    pool.ceiling, pool.pages.count = lambda _: max_length, pages
    pool.slots.count = min(pool.slots.count, 2 * pages - 5)
    pool.windows.count = min(pool.windows.count, pages)
    return _tuned(llm, step_tokens)


def _tuned(llm, step_tokens):
    llm._loop.scheduler.limits.step_tokens = step_tokens
    return eager(llm)


@cache
def cold(folder, max_length=None):
    """Runs each request alone, and reuses nothing."""
    options = {"max_batch": 1, "prefix_cache": False, "threads": 1, "speculate": None}
    return LLM(folder, max_length=max_length, **options)


def finish(engine):
    """Step until nothing is pending, and return the completions by id."""
    done = {}
    while engine.pending:
        done |= {delta.request_id: delta.completion for delta in engine.step() if delta.completion}
    return done


def audit_books(books, holdings):
    assert Counter(number for held in holdings for number in held if number >= 0) == books.holders
    assert sorted([*books.holders, *books._free, *books.idle]) == list(range(books._untouched))
    assert books._untouched <= books.count
    assert {number: key for key, number in books.by_key.items()} == books.key_of
    assert set(books.idle) == set(books.key_of) - set(books.holders)


def audit(llm):
    pool, scheduler = llm._loop.pool, llm._loop.scheduler
    tasks = [*scheduler.running, *scheduler.waiting]
    assert len(set(tasks)) == len(tasks)
    assert set(tasks) == llm._loop._unfinished
    sequences = {*scheduler.kept, *(task.sequence for task in tasks)}
    audit_books(pool.pages, [sequence.pages for sequence in sequences])
    if isinstance(pool, SnapshotPool):
        passing = pool._passing.values()
        assert pool._passing.keys() <= sequences
        audit_books(pool.windows, [own.window_pages for own in passing])
        audit_books(pool.slots, [[own.slot, *own.before, *own.spares] for own in passing])
    prefixes = {}
    for sequence in sequences:
        assert sequence.cached <= len(sequence.tokens) <= scheduler.limits.max_length
        assert sequence.cached <= len(sequence.pages) * PAGE < len(sequence.tokens) + PAGE
        for index, page in enumerate(sequence.pages[: sequence.cached // PAGE]):
            prefix = sequence.tokens[: (index + 1) * PAGE]
            assert prefixes.setdefault(page, prefix) == prefix
    speculator = llm._loop.speculator
    if speculator and isinstance(model := speculator.drafter, DraftModel) and not speculator._torn:
        assert model._shadows.keys() <= set(speculator._requests.values())
        held = Counter(page for shadow in model._shadows.values() for page in shadow.sequence.pages)
        assert held == model.pool.pages.holders


def assert_idle(llm):
    audit(llm)
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)
