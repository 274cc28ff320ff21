"""What a route that generates gives, and the envelope that choices go out in."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

from kvdecode.engine.generation import Generation
from kvdecode.results import Completion, Delta
from kvdecode.server.api.schemas import Choosing
from kvdecode.server.errors import ApiError, closed
from kvdecode.server.json_output import BATCH, DONE, encode, event, pieces


class Answer(ABC):
    """Writes the deltas of a request's tasks in one protocol."""

    last_words: Callable[[ApiError], str]
    """The end of a stream that fails. It is called once the request is freed, so holds no task."""

    def __init__(self, tasks: list[Generation], streams: bool) -> None:
        self.tasks = tasks
        self.streams = streams

    @abstractmethod
    def whole(self, deltas: Iterable[Delta]) -> Iterator[str]:
        """The pieces of its JSON, from each task's only delta."""

    @abstractmethod
    def events(self, deltas: Iterable[Delta]) -> Iterator[str]:
        """What to stream for the next deltas."""

    @abstractmethod
    def last_event(self) -> str: ...

    def heartbeat(self) -> str:
        """What tells a client that a silent stream is alive, if the protocol has such an event."""
        return ""


class Choice(Protocol):
    task: Generation

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        """What to stream for the task's next delta."""

    def whole(self, delta: Delta) -> dict[str, Any]:
        """The choice, from the only delta of a task that does not stream."""


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


class Choices(Answer):
    def __init__(self, kind: Kind, body: Choosing, model: str, choices: Sequence[Choice]) -> None:
        super().__init__([choice.task for choice in choices], bool(body.stream))
        self.last_words = _failure
        self._choices = {choice.task.id: choice for choice in choices}
        self._n = body.n or 1
        self._counts = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk if self.streams else kind.whole,
            "created": int(time.time()),
            "model": model,
        }
        # All of a chunk but its choice is written once.
        self._opening = f'{encode(self._envelope)[:-1]},"choices":['
        self._closing = '],"usage":null}\n\n' if self._counts else "]}\n\n"

    def whole(self, deltas: Iterable[Delta]) -> Iterator[str]:
        """In pieces, because logprobs take far more room as JSON, and more again on their way."""
        last = {delta.request_id: delta for delta in deltas}
        for i, task in enumerate(self.tasks):
            yield "," if i else self._opening
            yield from pieces(self._choices[task.id].whole(last[task.id]))
        yield f'],"usage":{encode(self._usage())}}}'

    def events(self, deltas: Iterable[Delta]) -> Iterator[str]:
        """Each in one piece, unless it has the logprobs of many tokens."""
        for delta in deltas:
            is_long = len(delta.logprobs or ()) + scored_prompt(delta) > BATCH
            for chunk in self._choices[delta.request_id].chunks(delta):
                if is_long:
                    yield f"data: {self._opening}"
                    yield from pieces(chunk)
                    yield self._closing
                else:
                    yield f"data: {self._opening}{encode(chunk)}{self._closing}"

    def last_event(self) -> str:
        if not self._counts:
            return DONE
        return event(self._envelope | {"choices": [], "usage": self._usage()}) + DONE

    def _usage(self) -> dict[str, Any]:
        completions = [cast(Completion, task.completion) for task in self.tasks]
        one_a_prompt = completions[:: self._n]
        prompt = sum(completion.prompt_tokens for completion in one_a_prompt)
        cached = sum(completion.cached_tokens for completion in one_a_prompt)
        new = sum(len(completion.token_ids) for completion in completions)
        reasoning = sum(completion.reasoning_tokens for completion in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _failure(error: ApiError) -> str:
    return event(error.body()) + DONE


def failure_of(delta: Delta) -> Exception | None:
    if delta.completion is None:
        return None
    return closed() if delta.finish_reason == "cancelled" else delta.completion.error


def scored_prompt(delta: Delta) -> int:
    """How many of the prompt's tokens it has logprobs for."""
    return 0 if delta.completion is None else len(delta.completion.prompt_logprobs or ())
