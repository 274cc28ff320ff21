"""`llm.engine`: the loop, for a server that wants to drive it itself."""

from collections import deque
from typing import Any

from kvdecode.engine import calls
from kvdecode.engine.generation import Generation
from kvdecode.engine.loop import Loop
from kvdecode.engine.prompts import Prompts
from kvdecode.params import Prompt, SamplingParams
from kvdecode.results import Delta


class Engine:
    """Every submitted request ends in exactly one delta that has a `finish_reason`.

    Any thread may call any method. Requests share batches with the LLM's other calls.
    """

    def __init__(self, loop: Loop, prompts: Prompts) -> None:
        self._loop = loop
        self._prompts = prompts
        self._outbox: deque[Delta] = deque()
        self._tasks: dict[int, Generation] = {}

    @property
    def pending(self) -> int:
        """How many requests have not had their last delta returned by `step`."""
        return len(self._tasks)

    def submit(self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any) -> int:
        """Queue a request and return its id. One that is invalid, or can never fit, raises."""
        task = calls.request(self._prompts, prompt, params, settings, self._outbox, streaming=True)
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
