"""The memory that a request's choices take. The sizes are in bytes, measured and rounded up."""

from kvdecode.engine.generation import Generation
from kvdecode.params import SamplingParams
from kvdecode.server.errors import ApiError
from kvdecode.text.grammar import source_of

_CHOICE = 8 * 1024
_GRAMMAR = 256 * 1024
_PROMPT_TOKEN = 48
_COPIED_TOKEN = 22
_NEW_TOKEN = 224
_UNREAD_DELTA = 192
_TABLE_ENTRY = 48
_BANNED_BYTE = 48
_LOGPROB = 384
_TOP_LOGPROB = 84

_AMPLE = 4096
"""A request without `max_tokens` is taken if each of its choices can have this many tokens."""


class RequestSize:
    def __init__(self, params: SamplingParams, n: int, streams: bool, most: int) -> None:
        self._params = params
        self._n = n
        self._most = most
        self._token = _NEW_TOKEN + streams * _UNREAD_DELTA + _scores(params.logprobs)
        self._rooms: list[int] = []
        self._prompt_tokens = 0
        self.fixed = _BANNED_BYTE * len("".join(params.bad_words or ()).encode())
        """What it takes before any new token."""

    def add(self, first: Generation) -> None:
        """Count the `n` choices of the prompt that `first` has. Raises if that is too much."""
        params, prompt = self._params, first.sequence.tokens
        choice = _CHOICE + len(prompt) * (_COPIED_TOKEN + _scores(params.prompt_logprobs))
        choice += _TABLE_ENTRY * (len(set(prompt)) + len(params.logit_bias or ()))
        choice += 10 * len("".join(params.stop or ()).encode())
        if (source := source_of(params, first.calling)) is not None:
            choice += _GRAMMAR + 16 * len(source[1])
        self.fixed += len(prompt) * _PROMPT_TOKEN + self._n * choice
        self._prompt_tokens += self._n * len(prompt)
        self._rooms.append(first.ending.max_tokens or 0)
        if self.fixed > self._most:
            raise self._refusal(self.fixed, "Send fewer or shorter prompts", "prompt")

    def max_tokens(self) -> int | None:
        """Where the choices have to stop, if not where they would. Raises if that is too soon."""
        worst = self.fixed + self._token * self._n * sum(self._rooms)
        if worst <= self._most:
            return None
        fitting = (self._most - self.fixed) // (self._token * self._n * len(self._rooms))
        if self._params.max_tokens is None and fitting >= max(_AMPLE, self._params.min_tokens or 0):
            return fitting
        raise self._refusal(worst, f"Set max_tokens to {fitting} or less", "max_tokens")

    def measure(self, tasks: list[Generation]) -> int:
        new = sum(len(task.sequence.tokens) for task in tasks) - self._prompt_tokens
        return self.fixed + self._token * new

    def _refusal(self, size: int, cure: str, param: str) -> ApiError:
        return ApiError(
            400,
            f"This request could take {-(-size >> 20)} MiB of memory or more, and the limit for "
            f"one is {self._most >> 20} MiB. {cure}, ask for fewer choices or logprobs, or raise "
            "--max-memory.",
            param=param,
            code="request_too_large",
        )


def _scores(top: int | None) -> int:
    return 0 if top is None else _LOGPROB + _TOP_LOGPROB * top
