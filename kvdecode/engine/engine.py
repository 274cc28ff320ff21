"""`llm.engine`: a loaded model, as servers and frameworks drive it."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from kvdecode.engine import calls, likelihoods
from kvdecode.engine.generation import Generation
from kvdecode.engine.loop import Loop
from kvdecode.engine.prompts import Prompts
from kvdecode.errors import KVDecodeError
from kvdecode.params import Prompt, SamplingParams
from kvdecode.results import Completion, Delta

if TYPE_CHECKING:
    from kvdecode.engine.async_driver import AsyncDriver


class Engine:
    """Any thread may call any method. Requests share batches with the LLM's other calls.

    `submit`, `step`, `cancel` and `pending` are public, and every submitted request ends in exactly
    one delta that has a `finish_reason`. The rest is for kvdecode's own ways in, and may change.
    """

    def __init__(self, loop: Loop, prompts: Prompts) -> None:
        self.prompts = prompts
        self._loop = loop
        self._outbox: deque[Delta] = deque()
        self._tasks: dict[int, Generation] = {}

    @property
    def pending(self) -> int:
        """How many requests have not had their last delta returned by `step`."""
        return len(self._tasks)

    def submit(self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any) -> int:
        """Queue a request and return its id. One that is invalid, or can never fit, raises."""
        task = calls.request(self.prompts, prompt, params, settings, self._outbox, streaming=True)
        self._tasks[task.id] = task
        try:
            self._loop.add([task])
        except BaseException:
            self._tasks.pop(task.id, None)
            raise
        return task.id

    def step(self) -> list[Delta]:
        """Run one step if there is work, and return the deltas since the last call.

        The list is empty after a step that only read part of a prompt.
        """
        self._loop.step_unless(lambda: self._outbox or not self._tasks)
        deltas: list[Delta] = []
        ended: dict[int, Generation] = {}
        try:
            calls.drain(self._outbox, deltas)
            for delta in deltas:
                if delta.finish_reason is not None and delta.request_id in self._tasks:
                    ended[delta.request_id] = self._tasks[delta.request_id]
                    del self._tasks[delta.request_id]
            return deltas
        except BaseException:  # A Ctrl-C. The next call returns them.
            self._tasks |= ended
            self._outbox.extendleft(deltas[::-1])
            raise

    def cancel(self, request_id: int) -> None:
        """End a request with a "cancelled" delta. One that has already ended is left alone."""
        if (task := self._tasks.get(request_id)) is not None:
            self._loop.cancel([task])

    @property
    def closed(self) -> bool:
        return self._loop.closed

    def complete(
        self, requests: Iterable[tuple[Prompt, SamplingParams | None, Mapping[str, Any]]]
    ) -> Generator[tuple[int, Completion | KVDecodeError], None, None]:
        """Yield each request's index and result. Closing it cancels those that have not ended.

        The errors of invalid requests come before any work, and then completions as they end.
        """
        outbox: deque[Delta] = deque()
        tasks, indices = [], {}
        for index, request in enumerate(requests):
            try:
                task = calls.request(self.prompts, *request, outbox, streaming=False)
            except KVDecodeError as error:
                yield index, error
            else:
                tasks.append(task)
                indices[task.id] = index
        tasks = calls.by_beginning(tasks, self._loop.pool.page_tokens)
        with closing(calls.deltas(self._loop, tasks, outbox, raises=False)) as deltas:
            for delta in deltas:
                if delta.completion is not None:
                    yield indices[delta.request_id], delta.completion

    def score(self, pairs: Sequence[likelihoods.Pair]) -> Iterator[tuple[int, float, bool]]:
        return likelihoods.score(self._loop, pairs, self.prompts.namespace(SamplingParams()))

    def async_driver(self) -> "AsyncDriver":
        from kvdecode.engine.async_driver import AsyncDriver  # Other programs need no asyncio.

        return AsyncDriver(self._loop, self.prompts)

    def identity(self) -> list[object]:
        """All that shapes the logits, beside the device."""
        runner = self._loop.runner
        # An export's windows come from the config, and so are not in the graph's fingerprint.
        windows = filter(None, (each.sliding_window for each in runner.signature.call.inputs))
        adapters = sorted((name or "", each) for name, each in self.prompts.adapters.items())
        model = [runner.fingerprint, runner.name, runner.precision, runner.kv_dtype]
        return [*model, *windows, *adapters]
