"""From a request's prompts to a task for each of its choices, within its memory."""

import copy
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from kvdecode.async_llm import AsyncLLM
from kvdecode.engine.generation import Generation
from kvdecode.params import SamplingParams
from kvdecode.server.footprint import Footprint
from kvdecode.server.memory import Claim


@dataclass(frozen=True)
class Order:
    """What the server knows of a request, beside its body."""

    engine: AsyncLLM
    model: str
    caller: bytes
    claim: Claim


def make_tasks(
    firsts: Iterable[Generation], params: SamplingParams, n: int, streams: bool, claim: Claim
) -> tuple[list[Generation], Callable[[], int]]:
    """`n` tasks for each of the `firsts`, and a way to tell how much memory they have taken.

    Each prompt is counted before the next is taken, and all before any is copied.
    """
    footprint, counted = Footprint(params, n, streams, claim.most), []
    for first in firsts:
        footprint.add(first)
        claim.hold(footprint.fixed)
        counted.append(first)
    if (max_tokens := footprint.max_tokens()) is not None:
        params = replace(params, max_tokens=max_tokens)
        counted = [first.sibling(params) for first in counted]
    others = _reseeded(params, n - 1)
    tasks = [task for first in counted for task in (first, *map(first.sibling, others))]
    return tasks, partial(footprint.measure, tasks)


def _reseeded(params: SamplingParams, count: int) -> list[SamplingParams]:
    """For the choices after the first, which is what the library gives for the same seed."""
    if params.seed is None:
        return [params] * count
    seeds = random.Random(str(params.seed))
    copies = [copy.copy(params) for _ in range(count)]
    for each in copies:  # `replace` would copy and check the schema and the biases for each.
        object.__setattr__(each, "seed", seeds.getrandbits(64))
    return copies
