"""A chat that has outgrown the context drops its oldest turns.

It is cut only at places over a third of a context apart, which are counted from its start. Later
messages do not move them, so a client that sends the whole chat each time keeps its prefix.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise, takewhile
from typing import Any, cast

from kvdecode.engine.prompts import Prompts, is_chat
from kvdecode.errors import PromptTooLongError, RequestError
from kvdecode.params import Message, Prompt, SamplingParams
from kvdecode.text.chat.messages import REASONING_KEYS, plain

_SYSTEM = ("system", "developer")
_RESULTS = ("tool", "ipython", "function")
_SAMPLE = 2048
"""A message's length in tokens is estimated from so many characters."""
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "?"}


@dataclass(frozen=True)
class LongChat:
    prompts: Prompts
    messages: Sequence[Message]
    encode: Callable[[Sequence[Message]], list[int]]

    def fitted(self, max_tokens: int | None) -> tuple[Sequence[Message], list[int]]:
        """The messages that stay, and their ids. If they can, they leave room for a reply."""
        capacity = self.prompts.max_length

        @cache
        def ids_of(cut: tuple[int, int]) -> list[int] | None:
            with suppress(PromptTooLongError):
                return self.encode(self._kept(*cut))
            return None

        def fits(cut: tuple[int, int], free: int) -> bool:
            ids = ids_of(cut)
            return ids is not None and len(ids) + reply_room(free, max_tokens) <= capacity

        cut = (0, 0)
        if not fits(cut, capacity):  # The messages are now known to be well formed.
            bare = len(self._trial(_QUESTION))
            around = max(len(self._trial(_QUESTION, _ANSWER, _QUESTION)) - bare - 2, 0) // 2
            free = max(capacity - bare, 0)
            cuts = [cut, *self._cuts(free * 3 // 8, around)]
            cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: fits(at, free))]
        kept = self._kept(*cut)
        ids = ids_of(cut) or self.encode(kept)
        self.prompts.check_length(len(ids))
        return kept, ids

    def head_length(self, ids: list[int]) -> int:
        """How many of the chat's first `ids` are the system message and the tools."""
        return common_length(ids, self._trial(_QUESTION))

    def _trial(self, *messages: Message) -> list[int]:
        """The ids of these in place of the chat's turns, or none if the template refuses them."""
        with suppress(RequestError):
            return self.encode([*self.messages[: system_count(self.messages)], *messages])
        return []

    def _kept(self, turn: int, rest: int) -> Sequence[Message]:
        """From `turn` on. With `rest`, that turn keeps its question and goes on from there."""
        messages = self.messages
        if not (turn or rest):
            return messages
        head = messages[: system_count(messages)]
        if not rest:
            return [*head, *messages[turn:]]
        return [*head, *takewhile(_asks, messages[turn:]), *messages[rest:]]

    def _cuts(self, step: int, around: int) -> list[tuple[int, int]]:
        """Ever shorter. An agent's one turn can outgrow a context, so it loses calls at last."""
        messages, first = self.messages, system_count(self.messages)
        turns = self._spaced([first, *_turn_starts(messages)], step, around)
        last = turns[-1] if turns else first
        rounds = [
            index
            for index in range(last + 1, len(messages))
            if messages[index]["role"] == "assistant" and messages[index - 1]["role"] in _RESULTS
        ]
        within = self._spaced([last, *rounds], step, around, REASONING_KEYS)
        return [(turn, 0) for turn in turns] + [(last, rest) for rest in within]

    def _spaced(
        self, places: list[int], step: int, around: int, reasoning: Sequence[str] = ()
    ) -> list[int]:
        """Those that are `step` tokens after the one chosen before, and the last.

        The template writes `around` tokens for each message. Most show `reasoning` only in the
        last turn.
        """
        chosen, size = [], 0
        for start, end in pairwise(places):
            for message in self.messages[start:end]:
                size += around + sum(map(self._tokens, map(message.get, ("content", "tool_calls"))))
                size += self._tokens(next(filter(None, map(message.get, reasoning)), None))
            if size >= step or end == places[-1]:
                chosen.append(end)
                size = 0
        return chosen

    def _tokens(self, value: object) -> int:
        if not value:
            return 0
        text = value if isinstance(value, str) else str(plain(value, "messages", str))
        sample = text[:_SAMPLE]
        return len(self.prompts.tokenizer.encode(sample, False)) * len(text) // len(sample)


def encode_to_fit(
    prompts: Prompts, prompt: Prompt, params: SamplingParams, *template: Any
) -> tuple[list[int], int]:
    """A request's ids, and how many of the first a shift should keep.

    `template` is the rest of the arguments of `Prompts.encode`.
    """

    def encode(prompt: Prompt) -> list[int]:
        return prompts.started(prompts.encode(prompt, *template))

    if params.overflow != "shift" or not is_chat(prompt):
        return encode(prompt), 0
    chat = LongChat(prompts, cast(Sequence[Message], prompt), encode)
    _, ids = chat.fitted(params.max_tokens)
    return ids, chat.head_length(ids)


def reply_room(free: int, max_tokens: int | None) -> int:
    """A longer reply shifts tokens out as it goes."""
    return free // 4 if max_tokens is None else min(free // 4, max_tokens)


def system_count(messages: Sequence[Message]) -> int:
    return sum(1 for _ in takewhile(lambda message: message["role"] in _SYSTEM, messages))


def common_length(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(i for i in range(shorter) if first[i] != second[i])


def _asks(message: Message) -> bool:
    return message["role"] in ("user", *_SYSTEM)


def _turn_starts(messages: Sequence[Message]) -> Iterable[int]:
    """Where the user speaks again, unless that is between a call and its results."""
    for asks, run in groupby(range(len(messages)), lambda index: _asks(messages[index])):
        start, *_ = indices = list(run)
        roles = {message["role"] for message in messages[start : indices[-1] + 2]}
        is_waiting = messages[start - 1].get("tool_calls") or not roles.isdisjoint(_RESULTS)
        if asks and start and "user" in roles and not is_waiting:
            yield start
