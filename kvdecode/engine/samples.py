"""Many samples of a prompt, from one reading of it."""

import copy
import random
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, cast

from kvdecode.engine import calls
from kvdecode.engine.generation import Generation
from kvdecode.engine.loop import Loop
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.prompts import Prompts
from kvdecode.engine.task import Forward, Task
from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.params import Prompt, SamplingParams, is_whole
from kvdecode.progress import progress
from kvdecode.results import Completion, Delta

_MOST = 100_000


def reseeded(params: SamplingParams, count: int) -> list[SamplingParams]:
    """For the samples after the first, which is what `generate` gives for the same seed."""
    if params.seed is None:
        return [params] * count
    seeds = random.Random(str(params.seed))
    copies = [copy.copy(params) for _ in range(count)]
    for each in copies:  # `replace` would copy and check the schema and the biases for each.
        object.__setattr__(each, "seed", seeds.getrandbits(64))
    return copies


def generate_many(
    loop: Loop,
    prompts: Prompts,
    given: Sequence[Prompt],
    n: int,
    params: SamplingParams,
    chat: Mapping[str, Any],
) -> list[list[Completion]]:
    """Each prompt but its last token is read once, and its samples fork from that."""
    params, outbox = _sampling(params, prompts, n), deque[Delta]()
    others, groups = reseeded(params, n - 1), []
    for number, prompt in enumerate(given):
        try:
            first = calls.request(prompts, prompt, params, chat, outbox, streaming=False)
        except KVDecodeError as error:
            if len(given) > 1:
                error.args = (f"Prompt {number}: {error}",)
            raise
        groups.append([first, *map(first.sibling, others)])

    by_first = {group[0]: group for group in groups}
    in_order = [by_first[it] for it in calls.by_beginning([*by_first], loop.pool.page_tokens)]
    tasks = _line_up(in_order, loop.runner.limits.step_tokens)
    try:
        loop.add(tasks)
        with progress("Generating", n * len(groups)) as advance:
            for group in in_order:
                for task in group:
                    loop.wait_for(task)
                    advance(1)
                if (reader := group[0].origin) is not None:
                    loop.release(reader.sequence)
                    cast(Completion, group[0].completion).cached_tokens = reader.cached_tokens or 0
    finally:
        loop.cancel(tasks)
        for sequence in (each.sequence for each in tasks if each.lends):
            loop.release(sequence)
    return [[cast(Completion, task.completion) for task in group] for group in groups]


def _sampling(params: SamplingParams, prompts: Prompts, n: int) -> SamplingParams:
    if not (is_whole(n) and 1 <= n <= _MOST):
        raise RequestError(f"n must be a whole number from 1 to {_MOST}, not {n!r:.60}.")
    if n > 1 and (params.temperature == 0 or params.top_k == 1):
        raise RequestError(
            f"Greedy decoding would give one completion {n} times. Raise temperature or top_k, or "
            "for the likeliest completions call beam_search."
        )
    if params.temperature is not None:
        return params
    return replace(params, temperature=prompts.config.sampling.get("temperature") or 1.0)


def _line_up(groups: list[list[Generation]], step_tokens: int) -> list[Task]:
    """Readings go about a step's tokens ahead of their samples, so that a step has several."""
    tasks: list[Task] = []
    behind, ahead = deque[list[Generation]](), 0
    for group in groups:
        while behind and ahead + group[0].wanted > step_tokens:
            ahead -= behind[0][0].wanted
            tasks += behind.popleft()
        tasks += _reader(group)
        behind.append(group)
        ahead += group[0].wanted
    return [*tasks, *chain.from_iterable(behind)]


def _reader(group: list[Generation]) -> list[Forward]:
    first = group[0]
    if len(group) == 1 or first.wanted == 0:
        return []
    sequence = TokenSequence(first.sequence.tokens.copy(), first.sequence.namespace)
    reader = Forward(sequence, first.wanted, first.wanted)
    reader.lends, first.cached_tokens = True, 0  # What the reader computes is the first's cost.
    for task in group:
        task.origin = reader
    return [reader]
