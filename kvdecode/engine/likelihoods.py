"""The likelihood of continuations. Those of one context compute it once, to its last token."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from kvdecode import runtime
from kvdecode.engine.calls import read
from kvdecode.engine.loop import Loop
from kvdecode.engine.pages import Namespace, TokenSequence
from kvdecode.engine.task import Forward, Logits

Pair: TypeAlias = tuple[list[int], list[int]]
"""A context and its continuation."""


@dataclass
class _Continuation:
    index: int
    start: int
    """The position whose logits predict the first of `tokens`."""
    tokens: list[int]
    scores: dict[int, tuple[float, bool]] = field(default_factory=dict)

    def take(self, position: int, logits: Logits) -> None:
        token = self.tokens[position - self.start]
        logprob, [(best, _)] = runtime.logprobs(logits, token, 1)
        self.scores[position] = logprob, token == best


@dataclass
class _Question:
    context: TokenSequence
    choices: list[_Continuation]

    def take(self, position: int, logits: Logits) -> None:
        for choice in self.choices:
            choice.take(position, logits)

    def pages(self, page_tokens: int) -> int:
        """The most that it holds. Each choice has its own copy of the context's last page."""
        whole, rest = divmod(len(self.context.tokens), page_tokens)
        own = (-(-(rest + len(choice.tokens) - 1) // page_tokens) for choice in self.choices)
        return whole + 1 + sum(own)


def score(
    loop: Loop, pairs: Sequence[Pair], namespace: Namespace
) -> Iterator[tuple[int, float, bool]]:
    """Yield each pair's index, its log-probability, and whether greedy decoding would give it."""
    choices: defaultdict[tuple[int, ...], list[_Continuation]] = defaultdict(list)
    for index, (context, tokens) in enumerate(pairs):
        if tokens:
            choices[tuple(context)].append(_Continuation(index, len(context) - 1, tokens))
        else:
            yield index, 0.0, True
    # In this order, contexts that start alike find each other in the prefix cache.
    questions = (
        _Question(TokenSequence(list(ids), namespace), choices.pop(ids)) for ids in sorted(choices)
    )
    for wave in _waves(questions, loop.runner.limits):
        _answer(loop, wave)
        for choice in (choice for question in wave for choice in question.choices):
            logprobs, greedy = zip(*choice.scores.values(), strict=True)
            yield choice.index, sum(logprobs), all(greedy)


def _waves(questions: Iterator[_Question], limits: runtime.Limits) -> Iterator[list[_Question]]:
    """Runs of questions that fit the cache together, so that no context is evicted and redone."""
    wave: list[_Question] = []
    held = 0
    for question in questions:
        pages = question.pages(limits.page_tokens)
        if wave and (held + pages > limits.pages or len(wave) == limits.max_batch):
            yield wave
            wave, held = [], 0
        wave.append(question)
        held += pages
    if wave:
        yield wave


def _answer(loop: Loop, wave: list[_Question]) -> None:
    """Read the contexts in one batch, and then a fork for each choice of several tokens."""
    kept: list[TokenSequence] = []

    def keep(sequence: TokenSequence) -> TokenSequence:
        kept.append(sequence)
        return loop.scheduler.keep(sequence)

    def read_context(question: _Question) -> Forward:
        end = len(question.context.tokens)
        return Forward(keep(question.context), end - 1, end, question.take)

    def read_choice(question: _Question, choice: _Continuation) -> Forward:
        fork = keep(loop.pool.fork(question.context))
        fork.tokens += choice.tokens[:-1]
        return Forward(fork, choice.start + 1, len(fork.tokens), choice.take)

    longer = [(q, choice) for q in wave for choice in q.choices if len(choice.tokens) > 1]
    try:
        read(loop, loop.edit(lambda: [read_context(question) for question in wave]))
        read(loop, loop.edit(lambda: [read_choice(*pair) for pair in longer]))
    finally:
        for sequence in kept:
            loop.release(sequence)
