"""From a request's prompts to a task for each of its choices, within its memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvdecode.engine.async_driver import AsyncDriver
from kvdecode.engine.generation import Generation
from kvdecode.engine.samples import reseeded
from kvdecode.errors import RequestError
from kvdecode.llm import LLM
from kvdecode.params import Prompt, SamplingParams
from kvdecode.server.limits.memory import Claim
from kvdecode.server.limits.request_size import RequestSize


@dataclass(frozen=True)
class Order:
    """What the server knows of a request, beside its body."""

    llm: LLM
    driver: AsyncDriver
    model: str
    adapter: str | None
    caller: bytes
    claim: Claim

    def tasks(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        settings: Mapping[str, Any],
        n: int,
        streams: bool,
        held: int = 0,
    ) -> list[Generation]:
        """`n` for each prompt. Each is counted before the next is read, and all before any copy."""
        size, firsts = RequestSize(params, n, streams, self.claim.most), []
        size.fixed += held
        for number, prompt in enumerate(prompts):
            try:
                firsts.append(self.driver.request(prompt, params, settings, streams))
            except RequestError as error:
                place = f"Prompt {number}: " if len(prompts) > 1 else ""
                error.args = (f"{place}{error}",)
                raise
            size.add(firsts[-1])
            self.claim.hold(size.fixed)
        if (max_tokens := size.max_tokens()) is not None:
            params = replace(params, max_tokens=max_tokens)
            firsts = [first.sibling(params) for first in firsts]
        others = reseeded(params, n - 1)
        tasks = [task for first in firsts for task in (first, *map(first.sibling, others))]
        self.claim.measure = partial(size.measure, tasks)
        return tasks
