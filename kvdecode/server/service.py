"""A request's way through the server: read, admitted, prepared and run."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from kvdecode.async_llm import AsyncLLM
from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.llm import LLM
from kvdecode.server import bodies
from kvdecode.server.answer import Answer
from kvdecode.server.errors import ApiError, closed
from kvdecode.server.metrics import Metrics
from kvdecode.server.protocol import Body
from kvdecode.server.replies import Pace, WhileConnected, send_json, send_stream, send_whole

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_LARGE_BODY = 256 * 1024


class Service:
    def __init__(self, llm: LLM, name: str | None, max_body: int, max_queue: int) -> None:
        self._engine = AsyncLLM(llm)
        self.metrics = Metrics(llm)
        self.name = name or "kvdecode"
        self._any_name = name is None
        self._llm = llm
        self._max_body = max_body
        self._capacity = llm.stats().max_batch + max_queue
        self._preparing = 0
        self._pace = Pace()
        # Large prompts take turns: they hold up no small one, and only one takes up memory.
        self._large = ThreadPoolExecutor(1, "kvdecode-large")
        self._small = ThreadPoolExecutor(8, "kvdecode-small")
        _warm_up(llm)

    def check_name(self, name: str | None) -> None:
        if not (self._any_name or name in (None, self.name)):
            raise ApiError(
                404,
                f"There is no model {name!r:.80} here. This server has {self.name!r}.",
                param="model",
                code="model_not_found",
            )

    def check_open(self) -> None:
        if self._llm._loop.closed:
            raise closed()

    async def compute(
        self, request: Request, shape: type[B], work: Callable[[LLM, B], str]
    ) -> Response:
        """Answer with the JSON that `work` makes of the body."""
        raw = await bodies.read(request, self._max_body)

        async def reply(send: Send) -> None:
            self._admit(1, self._preparing)
            await send_json(send, await self._prepare(raw, shape, partial(work, self._llm)))

        return WhileConnected(reply)

    async def generate(
        self, request: Request, shape: type[B], prepare: Callable[[AsyncLLM, B, str], Answer]
    ) -> Response:
        raw = await bodies.read(request, self._max_body)

        async def reply(send: Send) -> None:
            self._admit(1, self._preparing + self._in_engine())
            answer = await self._prepare(raw, shape, lambda b: prepare(self._engine, b, self.name))
            self._admit(len(answer.tasks), self._in_engine())
            try:
                await self._run(send, answer)
            except RequestError:
                self.check_open()  # Another thread may have closed it since it was admitted.
                raise

        return WhileConnected(reply)

    async def _run(self, send: Send, answer: Answer) -> None:
        with self._engine._submitted(answer.tasks, self.metrics.record) as feed:
            if answer.streams:
                with self._pace.joined():
                    await send_stream(send, answer, feed, self._pace)
            else:
                await send_whole(send, answer, feed)

    def _in_engine(self) -> int:
        """By the engine's own count, so a slow reader holds no place once its text is done."""
        stats = self._llm.stats()
        return stats.running + stats.waiting

    def _admit(self, sequences: int, ahead: int) -> None:
        """An idle server takes a request of any size, which could otherwise never run."""
        self.check_open()
        if ahead and ahead + sequences > self._capacity:
            self.metrics.refused.inc()
            raise ApiError(
                429,
                "The queue is full. Try again shortly.",
                code="queue_full",
                headers={"Retry-After": "1"},
            )

    async def _prepare(self, raw: bytes, shape: type[B], work: Callable[[B], T]) -> T:
        """Parsing, tokenizing and compiling a grammar all stay off the event loop."""

        def run() -> T:
            body = bodies.parse(raw, shape)
            self.check_name(body.model)
            return work(body)

        threads = self._large if len(raw) > _LARGE_BODY else self._small
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        finally:
            self._preparing -= 1


def _warm_up(llm: LLM) -> None:
    """Build now what is built on first use and with the GIL, which would pause every stream."""
    with suppress(KVDecodeError):
        llm.tokenize([{"role": "user", "content": llm.detokenize(llm._prompts.eos_ids)}])
    with suppress(KVDecodeError):
        _ = llm._prompts.grammars
