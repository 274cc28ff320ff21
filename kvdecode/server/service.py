"""A request's way through the server: read, admitted, prepared and run."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeAlias, TypeVar

from starlette.responses import Response

from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.llm import LLM, engine_of
from kvdecode.server.api.answer import Answer
from kvdecode.server.api.parsing import parse
from kvdecode.server.api.schemas import Body, Sampled
from kvdecode.server.api.tasks import Order
from kvdecode.server.credentials import Credentials
from kvdecode.server.errors import ApiError, closed
from kvdecode.server.exchange import Client, Exchange
from kvdecode.server.limits.admission import Admission
from kvdecode.server.limits.memory import Memory
from kvdecode.server.limits.thread_pool import FairThreadPool
from kvdecode.server.metrics import Metrics
from kvdecode.server.sending import Pace, send_pieces, send_stream, send_whole

B = TypeVar("B", bound=Body)
Prepare: TypeAlias = Callable[[Order, B], Answer | Iterator[str]]
"""From a route's body to an answer that is yet to be generated, or to the pieces of its JSON."""

_LARGE_BODY = 256 * 1024


class Service:
    def __init__(
        self, llm: LLM, name: str | None, max_body: int, max_queue: int, max_memory: int
    ) -> None:
        self._driver = engine_of(llm).async_driver()
        self.metrics = Metrics(llm)
        self.name = name or "kvdecode"
        self.adapters = llm.adapters
        self._any_name = name is None and not self.adapters  # A typo must not get the base.
        if self.name in self.adapters:
            raise RequestError(
                f"The model and an adapter are both called {self.name!r}. Rename one."
            )
        self._llm = llm
        self._max_body = max_body
        self._admission = Admission(llm.stats().max_batch + max_queue, self.metrics.refused.inc)
        self._memory = Memory(max_memory, self.metrics.refused.inc)
        self._credentials = Credentials()
        self._pace = Pace()
        # Large prompts take turns: they hold up no small one, and only one takes up memory.
        self._large = FairThreadPool(1, "kvdecode-large")
        self._small = FairThreadPool(8, "kvdecode-small")
        _warm_up(llm)

    def check_name(self, name: str | None) -> None:
        if not (self._any_name or name in (None, self.name, *self.adapters)):
            names = ", ".join(map(repr, [self.name, *self.adapters]))
            raise ApiError(
                404,
                f"There is no model {name!r:.80} here. This server has {names}. Set that in the "
                "client, or start the server with --name.",
                param="model",
                code="model_not_found",
            )

    def check_open(self) -> None:
        if self._llm.engine.closed:
            raise closed()

    def endpoint(self, shape: type[B], prepare: Prepare[B]) -> Callable[[], Awaitable[Response]]:
        async def reply(client: Client) -> None:
            answer = await self._prepare(client, shape, prepare)
            try:
                await self._send(client, answer)
            except RequestError:
                self.check_open()  # Another thread may have closed it since it was admitted.
                raise

        async def endpoint() -> Response:
            return Exchange(self._memory, reply)

        return endpoint

    async def _prepare(
        self, client: Client, shape: type[B], prepare: Prepare[B]
    ) -> Answer | Iterator[str]:
        """Parse, tokenize and compile off the event loop. The body is not kept beyond this."""
        raw = await client.read(self._max_body)
        self.check_open()
        caller = self._credentials.identify(client.request)

        def work() -> Answer | Iterator[str]:
            body = parse(raw, shape)
            self.check_name(body.model)
            adapter = body.model if body.model in self.adapters else None
            name = adapter or self.name
            return prepare(
                Order(self._llm, self._driver, name, adapter, caller, client.claim), body
            )

        threads = self._large if len(raw) > _LARGE_BODY else self._small
        with self._admission.preparing(generates=issubclass(shape, Sampled)):
            # By route too, so that a slow template leaves threads even to its own caller's prompts.
            return await threads.run((caller, shape), work)

    async def _send(self, client: Client, answer: Answer | Iterator[str]) -> None:
        if not isinstance(answer, Answer):
            await send_pieces(client, answer)
            return
        with (
            self._admission.running(answer.tasks),
            self._driver.running(answer.tasks, self.metrics.record) as feed,
        ):
            if answer.streams:
                with self._pace.joined():
                    await send_stream(client, answer, feed, self._pace)
            else:
                await send_whole(client, answer, feed)


def _warm_up(llm: LLM) -> None:
    """Build now what is built on first use and with the GIL, which would pause every stream."""
    with suppress(KVDecodeError):
        llm.tokenize([{"role": "user", "content": llm.detokenize(llm.engine.prompts.eos_ids)}])
    with suppress(KVDecodeError):
        _ = llm.engine.prompts.grammars
