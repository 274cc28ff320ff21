"""Beam search, by transformers' rules. A beam is a sequence that forks, as a context does."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kvdecode import runtime
from kvdecode.engine import calls
from kvdecode.engine.generation import NOTHING_TO_DRAW, Generation
from kvdecode.engine.loop import Loop
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.prompts import Prompts
from kvdecode.engine.task import Forward, Logits
from kvdecode.errors import NumericsError, RequestError
from kvdecode.params import Prompt, SamplingParams, is_whole
from kvdecode.results import Completion

_WIDEST = 1024
_HEEDED = (
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("repetition_penalty", "logit_bias", "bad_words", "no_repeat_ngram_size"),
    *("cache_salt", "adapter"),
)


class _Beam(NamedTuple):
    logprob: float
    tokens: list[int]
    """The new ones."""
    sequence: TokenSequence
    """Its own, or until it has one its parent's."""


def beam_search(
    loop: Loop,
    prompts: Prompts,
    prompt: Prompt,
    width: int,
    length_penalty: float,
    params: SamplingParams,
    chat: Mapping[str, Any],
) -> list[Completion]:
    _check(width, length_penalty, params, chat)
    start = time.perf_counter()
    request = calls.request(prompts, prompt, params, chat, deque(), streaming=False)
    search = _Search(loop, prompts, request, params, int(width))
    try:
        best = search.run(float(length_penalty))
    finally:
        search.release()
    cached, seconds = search.cached_tokens, time.perf_counter() - start
    return [
        replace(
            request.sibling(params).finish_with(tokens),
            score=score,
            cached_tokens=cached,
            total_time=seconds,
        )
        for score, tokens in best
    ]


class _Search:
    def __init__(
        self, loop: Loop, prompts: Prompts, request: Generation, params: SamplingParams, width: int
    ) -> None:
        self._loop, self._request, self._params, self._width = loop, request, params, width
        self._ending = request.ending
        self._candidates = max(2, 1 + len(self._ending.stop_ids)) * width
        """So many hold `width` that go on, even if every beam may stop."""
        penalty = params.repetition_penalty or prompts.config.sampling.get("repetition_penalty")
        self._penalty = np.float32(penalty or 1)
        bans, length = prompts.bans, len(request.sequence.tokens)
        self._rules = bans.asked(params) + bans.inherited(params, length)
        self._bias = {int(token): float(bias) for token, bias in (params.logit_bias or {}).items()}
        self._held = {request.sequence}
        self.cached_tokens = 0

    def run(self, length_penalty: float) -> list[tuple[float, list[int]]]:
        root = self._request.sequence
        self._loop.edit(partial(self._loop.scheduler.keep, root))
        beams, ended = [_Beam(0.0, [], root)], list[tuple[float, list[int]]]()
        while beams:
            candidates, beams = self._continued(beams), []
            divisor = len(candidates[0].tokens) ** length_penalty if candidates else 1
            for place, beam in enumerate(candidates):
                if not self._ends(beam.tokens):
                    beams.append(beam)
                elif place < self._width:
                    ended.append((beam.logprob / divisor, beam.tokens))
            ended = sorted(ended, key=lambda each: -each[0])[: self._width]
            if beams and len(ended) == self._width and beams[0].logprob / divisor <= ended[-1][0]:
                break
            beams = self._loop.edit(partial(self._branch, beams[: self._width]))
        if not ended:
            raise NumericsError(NOTHING_TO_DRAW)
        return ended

    def release(self) -> None:
        for sequence in self._held:
            self._loop.release(sequence)

    def _continued(self, beams: list[_Beam]) -> list[_Beam]:
        """The likeliest ways to add a token to any of them, best first."""
        found: list[list[tuple[int, float]]] = [[] for _ in beams]

        def take(number: int, _position: int, logits: Logits) -> None:
            found[number] = self._best_tokens(beams[number], logits)

        ends = [len(beam.sequence.tokens) for beam in beams]
        tasks = [
            Forward(beam.sequence, end - 1, end, partial(take, number))
            for number, (beam, end) in enumerate(zip(beams, ends, strict=True))
        ]
        calls.read(self._loop, tasks)
        if not beams[0].tokens:
            self.cached_tokens = tasks[0].cached_tokens or 0
        ways = [
            (beam.logprob + logprob, token, beam)
            for beam, best in zip(beams, found, strict=True)
            for token, logprob in best
            if logprob > -math.inf
        ]
        ways.sort(key=lambda way: -way[0])
        return [
            _Beam(total, [*beam.tokens, token], beam.sequence)
            for total, token, beam in ways[: self._candidates]
        ]

    def _best_tokens(self, beam: _Beam, logits: Logits) -> list[tuple[int, float]]:
        """Biases and penalties apply to log-probabilities, which are not normalised again."""
        if (forced := self._ending.forced.get(len(beam.tokens))) is not None:
            return [(forced, 0.0)]
        count = min(self._candidates, len(logits))
        _, best = runtime.logprobs(logits, 0, count)
        biases = self._biases(beam, len(logits))
        if self._penalty == 1 and not biases:
            return best
        edited = logits - (logits[best[0][0]] - np.float32(best[0][1]))
        edited[[*biases]] += np.array([*biases.values()], np.float32)
        seen = edited[beam.sequence.tokens]
        edited[beam.sequence.tokens] = np.where(
            seen > 0, seen / self._penalty, seen * self._penalty
        )
        return [(int(i), float(edited[i])) for i in np.argpartition(-edited, count - 1)[:count]]

    def _biases(self, beam: _Beam, vocab_size: int) -> dict[int, float]:
        is_short = len(beam.tokens) < self._ending.min_tokens
        biases = dict.fromkeys(self._ending.withheld if is_short else (), -math.inf)
        if not (self._rules or self._bias):
            return biases
        sampler = runtime.Sampler(
            beam.sequence.tokens, 0, 0, 1, 0, 1, 0, 0, self._bias, 0, [], 0, self._rules
        )
        return sampler.biases(vocab_size) | biases

    def _ends(self, tokens: list[int]) -> bool:
        ending = self._ending
        if tokens[-1] in ending.stop_ids or len(tokens) == ending.max_tokens:
            return True
        return (
            bool(ending.stop)
            and self._request.sibling(self._params).finish_with(tokens).finish_reason == "stop"
        )

    def _branch(self, beams: list[_Beam]) -> list[_Beam]:
        """A parent's first child takes over its sequence, and the others fork it."""
        loop, taken, owners = self._loop, set[TokenSequence](), []
        for beam in beams:
            sequence = beam.sequence
            if sequence in taken:
                self._held.add(sequence := loop.scheduler.keep(loop.pool.fork(sequence)))
            taken.add(sequence)
            owners.append(beam._replace(sequence=sequence))
        for sequence in self._held - taken:
            loop.pool.uncache(sequence)
            del loop.scheduler.kept[sequence]
            self._held.remove(sequence)
        for beam in owners:
            beam.sequence.tokens.append(beam.tokens[-1])
        return owners


def _check(
    width: int, length_penalty: float, params: SamplingParams, chat: Mapping[str, Any]
) -> None:
    if not (is_whole(width) and 1 <= width <= _WIDEST):
        raise RequestError(f"width must be a whole number from 1 to {_WIDEST}, not {width!r:.60}.")
    if not (isinstance(length_penalty, Real) and -20 <= length_penalty <= 20):
        raise RequestError(f"length_penalty must be from -20 to 20, not {length_penalty!r:.60}.")
    if params.max_tokens == 0:
        raise RequestError("beam_search needs max_tokens of at least 1.")
    unheeded = [
        field.name
        for field in fields(params)
        if field.name not in _HEEDED and getattr(params, field.name) != field.default
    ]
    if params.temperature == 0:
        unheeded.remove("temperature")
    if chat.get("tool_choice") not in (None, "auto", "none"):
        unheeded.append("tool_choice")
    if unheeded:
        raise RequestError(
            f"beam_search does not take {unheeded[0]}. It takes: {', '.join(_HEEDED)}."
        )
