"""Many requests at once, each of which succeeds or fails alone."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

from kvdecode.engine import calls
from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.llm import LLM
from kvdecode.params import Prompt, SamplingParams
from kvdecode.results import Completion, Delta


def complete(
    llm: LLM,
    params: SamplingParams | None,
    requests: Iterable[tuple[int, Prompt, Mapping[str, Any]]],
) -> Generator[tuple[int, Completion | Exception], None, None]:
    """Given a key, a prompt and settings for each, yield the keys with their results.

    Invalid requests come first, before any work, and then the others as they finish.
    """
    outbox: deque[Delta] = deque()
    tasks, keys = [], {}
    for key, prompt, settings in requests:
        try:
            task = calls.request(llm._prompts, prompt, params, settings, outbox, streaming=False)
        except KVDecodeError as error:
            yield key, error
        else:
            tasks.append(task)
            keys[task.id] = key
    with closing(calls.deltas(llm._loop, tasks, outbox, raises=False)) as deltas:
        for delta in deltas:
            if delta.finish_reason == "cancelled":
                raise RequestError(calls.CANCELLED)
            if (done := delta.completion) is not None:
                yield keys[delta.request_id], done.error or done
