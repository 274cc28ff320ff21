"""An `LLM` for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, cast

from kvdecode.llm import LLM, engine_of
from kvdecode.params import Prompt, SamplingParams
from kvdecode.results import Completion, Delta


class AsyncLLM:
    """Concurrent calls share batches. Cancelling a task, or closing a stream, frees its request.

    A thread runs the model while there are requests, so a slow reader holds up nobody.
    """

    def __init__(self, llm: LLM) -> None:
        self._driver = engine_of(llm).async_driver()
        self.llm = llm

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> Completion:
        """As `LLM.generate`."""
        async with aclosing(self._deltas(prompt, params, settings, streaming=False)) as deltas:
            (last,) = [delta async for delta in deltas]
        return cast(Completion, last.completion)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> AsyncGenerator[Delta, None]:
        """As `LLM.stream`. The request is checked and submitted when iteration starts."""
        return self._deltas(prompt, params, settings, streaming=True)

    async def _deltas(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        settings: Mapping[str, Any],
        streaming: bool,
    ) -> AsyncGenerator[Delta, None]:
        # Tokenizing a long prompt would block the event loop.
        task = await asyncio.to_thread(self._driver.request, prompt, params, settings, streaming)
        with self._driver.running([task]) as feed:
            while feed.unfinished:
                for delta in await feed.take():
                    yield delta
        if task.error is not None:
            raise task.error
