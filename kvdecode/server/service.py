"""A request's way through the server: read, admitted, prepared and run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from starlette.responses import Response

from kvdecode.async_llm import AsyncLLM
from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.llm import LLM
from kvdecode.server import bodies
from kvdecode.server.admission import Admission
from kvdecode.server.answer import Answer
from kvdecode.server.credentials import Credentials
from kvdecode.server.errors import ApiError, closed
from kvdecode.server.exchange import Client, Exchange
from kvdecode.server.memory import Claim, Memory
from kvdecode.server.metrics import Metrics
from kvdecode.server.protocol import Body, Sampled
from kvdecode.server.replies import Pace, send_pieces, send_stream, send_whole
from kvdecode.server.tasks import Order
from kvdecode.server.workers import Workers

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_LARGE_BODY = 256 * 1024


class Service:
    def __init__(
        self, llm: LLM, name: str | None, max_body: int, max_queue: int, max_memory: int
    ) -> None:
        self._engine = AsyncLLM(llm)
        self.metrics = Metrics(llm)
        self.name = name or "kvdecode"
        self._any_name = name is None
        self._llm = llm
        self._max_body = max_body
        self._admission = Admission(llm.stats().max_batch + max_queue, self.metrics.refused.inc)
        self._memory = Memory(max_memory, self.metrics.refused.inc)
        self._credentials = Credentials()
        self._pace = Pace()
        # Large prompts take turns: they hold up no small one, and only one takes up memory.
        self._large = Workers(1, "kvdecode-large")
        self._small = Workers(8, "kvdecode-small")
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

    def compute(self, shape: type[B], work: Callable[[LLM, B, Claim], Iterator[str]]) -> Response:
        """Answer with the JSON that `work` makes of the body."""

        async def reply(client: Client) -> None:
            caller = self._credentials.identify(client.request)
            pieces = await self._read(
                client, caller, shape, lambda body: work(self._llm, body, client.claim)
            )
            await send_pieces(client, pieces)

        return Exchange(self._memory, reply)

    def generate(self, shape: type[B], prepare: Callable[[Order, B], Answer]) -> Response:
        async def reply(client: Client) -> None:
            caller = self._credentials.identify(client.request)
            order = Order(self._engine, self.name, caller, client.claim)
            answer = await self._read(client, caller, shape, partial(prepare, order))
            client.measure = answer.measure
            try:
                await self._run(client, answer)
            except RequestError:
                self.check_open()  # Another thread may have closed it since it was admitted.
                raise

        return Exchange(self._memory, reply)

    async def _run(self, client: Client, answer: Answer) -> None:
        with (
            self._admission.running(answer.tasks),
            self._engine._submitted(answer.tasks, self.metrics.record) as feed,
        ):
            if answer.streams:
                with self._pace.joined():
                    await send_stream(client, answer, feed, self._pace)
            else:
                await send_whole(client, answer, feed)

    async def _read(
        self, client: Client, caller: bytes, shape: type[B], work: Callable[[B], T]
    ) -> T:
        """What `work` makes of the body, which is not kept beyond this."""
        raw = await client.read(self._max_body)
        self.check_open()
        with self._admission.preparing(generates=issubclass(shape, Sampled)):
            return await self._prepare(raw, caller, shape, work)

    async def _prepare(
        self, raw: bytes, caller: bytes, shape: type[B], work: Callable[[B], T]
    ) -> T:
        """Parsing, tokenizing and compiling a grammar all stay off the event loop."""

        def run() -> T:
            body = bodies.parse(raw, shape)
            self.check_name(body.model)
            return work(body)

        # By route too, so that a slow template leaves threads even to its own caller's prompts.
        threads = self._large if len(raw) > _LARGE_BODY else self._small
        return await threads.run((caller, shape), run)


def _warm_up(llm: LLM) -> None:
    """Build now what is built on first use and with the GIL, which would pause every stream."""
    with suppress(KVDecodeError):
        llm.tokenize([{"role": "user", "content": llm.detokenize(llm._prompts.eos_ids)}])
    with suppress(KVDecodeError):
        _ = llm._prompts.grammars
