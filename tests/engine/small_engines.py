"""Models with few pages, a cold reference, and an audit of the page books."""

import random
from collections import Counter
from functools import cache

from kvdecode import LLM

PAGE = 32
PAGE_BYTES = 16 << 10  # of the tiny Llama
SAMPLED = {"temperature": 1.1, "seed": 5, "frequency_penalty": 0.3, "ignore_eos": True}
REPETITIVE = SAMPLED | {"logit_bias": {7: 60, 8: 59}}


def ids(count, seed=0):
    return random.Random(seed).choices(range(3, 311), k=count)


def small(folder, pages, step_tokens=512, **options):
    options = {"max_length": min(pages * PAGE, 512), "threads": 1} | options
    llm = LLM(folder, kv_memory=pages * PAGE_BYTES, **options)
    assert llm.stats().pages == pages
    llm._loop.scheduler.limits.step_tokens = step_tokens
    if speculator := llm._loop.speculator:  # Draft in any batch, and whatever the clock said.
        speculator.cheap_rows = 64
        if speculator.model:
            speculator.model.price = 0.01
    return llm


@cache
def cold(folder, max_length=None):
    """Runs each request alone, and reuses nothing."""
    return LLM(folder, max_batch=1, prefix_cache=False, threads=1, max_length=max_length)


def finish(engine):
    """Step until nothing is pending, and return the completions by id."""
    done = {}
    while engine.pending:
        done |= {delta.request_id: delta.completion for delta in engine.step() if delta.completion}
    return done


def audit(llm):
    pool, scheduler = llm._loop.pool, llm._loop.scheduler
    tasks = [*scheduler.running, *scheduler.waiting]
    assert len(set(tasks)) == len(tasks)
    assert set(tasks) == llm._loop._unfinished
    sequences = {*scheduler.kept, *(task.sequence for task in tasks)}
    assert Counter(page for sequence in sequences for page in sequence.pages) == pool._holders
    assert sorted([*pool._holders, *pool._free, *pool._idle]) == list(range(pool._untouched))
    assert pool._untouched <= pool.count
    assert {page: digest for digest, page in pool._page_of.items()} == pool._digest_of
    assert set(pool._idle) == set(pool._digest_of) - set(pool._holders)
    prefixes = {}
    for sequence in sequences:
        assert sequence.cached <= len(sequence.tokens) <= scheduler.limits.max_length
        assert sequence.cached <= len(sequence.pages) * PAGE < len(sequence.tokens) + PAGE
        for index, page in enumerate(sequence.pages[: sequence.cached // PAGE]):
            prefix = sequence.tokens[: (index + 1) * PAGE]
            assert prefixes.setdefault(page, prefix) == prefix
    speculator = llm._loop.speculator
    if speculator and speculator.model and not speculator._torn:
        shadows = [request.shadow.sequence for request in speculator._requests.values()]
        held = Counter(page for sequence in shadows for page in sequence.pages)
        assert held == speculator.model.pool._holders


def assert_idle(llm):
    audit(llm)
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)
