"""A request for new tokens, from its checked parameters to its one final event."""

import itertools
import secrets
import time
from collections import deque
from typing import cast

from kvdecode import runtime
from kvdecode.engine.ending import Ending
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.prompts import Prompts
from kvdecode.engine.reply import Chat, Reply, ReplyStart, stop_ids
from kvdecode.engine.sampling import make_sampler
from kvdecode.engine.task import Logits, Task, shifted_out
from kvdecode.errors import NumericsError, RequestError
from kvdecode.params import SamplingParams
from kvdecode.results import Completion, Delta, FinishReason, TokenLogprob
from kvdecode.text import TextStream
from kvdecode.text.grammar import Guide, ReasoningGuide, source_of

_ids = itertools.count(1)

NOTHING_TO_DRAW = (
    "No token can be drawn: logit_bias, bad_words, no_repeat_ngram_size, min_tokens or the logits "
    "processor left a NaN, or ruled out every token that could come next."
)
"""The one `NumericsError` that is the request's fault, and not the model's."""


class Generation(Task):
    """A step counts once `wanted` moves, and `repair` undoes whatever came before that.

    Python handles signals only at calls and loops, so none can part that move from its delta.
    """

    def __init__(
        self,
        prompts: Prompts,
        sequence: TokenSequence,
        params: SamplingParams,
        outbox: deque[Delta],
        *,
        streaming: bool,
        chat: Chat | None = None,
        head: int = 0,
    ) -> None:
        """Raises if the request is invalid. Without `streaming`, only the last delta is posted."""
        prompt = sequence.tokens
        shifts = params.overflow == "shift" and params.max_tokens != 0
        prompts.check_length(len(prompt), room=int(not shifts and params.max_tokens != 0))
        prompts.check_ids(params.logit_bias or (), "logit_bias")
        prompts.check_ids(params.stop_token_ids or (), "stop_token_ids")
        super().__init__(sequence, len(prompt) - 1, len(prompt))
        if params.prompt_logprobs is not None:
            self.wanted = 0
        if shifts:
            quarter = prompts.max_length // 4  # More is kept for a chat's system message and tools.
            self.kept_on_shift = min(len(prompt), max(quarter, head), 3 * quarter)

        self.id = next(_ids)
        self.completion: Completion | None = None
        self._prompts = prompts
        self._params = params
        self._outbox = outbox
        self._streaming = streaming
        self._chat = chat
        self.calling = calling = None if chat is None else chat.calling
        self._prompt = prompt.copy()
        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        source = source_of(params, calling)
        self._grammar = (
            None if source is None else prompts.grammars.compile(source, sequence.namespace.salt)
        )
        stops = frozenset() if chat is None else stop_ids(prompts.tokenizer, chat)
        self._ending = Ending.of(
            params, prompts, len(prompt), stops, shifts=shifts, guided=bool(source)
        )
        self._reply_start = (
            None
            if chat is None
            else ReplyStart(prompts.tokenizer, chat, self._prompt, bool(source))
        )
        self._spells_reasoning = bool(
            self._reply_start
            and source
            and source.name in ("regex", "choices", "grammar")
            and self._reply_start.marks.sign in source.text
        )
        """Whether the caller's grammar is for the whole reply."""
        self._rules = prompts.bans.asked(params), prompts.bans.inherited(params, len(prompt))
        self._shown = frozenset(calling.tags.values() if calling else ())
        if params.skip_special_tokens is False and prompts.has_text:
            self._shown = prompts.tokenizer.special_ids

        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: list[TokenLogprob] = []
        self._counted = 0
        """How many of the new tokens are from steps that count."""
        self._guide: Guide | ReasoningGuide | None = None
        self._text: TextStream | None = None
        self._reply: Reply | None = None
        self._start()
        self._submitted = time.perf_counter()
        self._first_token: float | None = None

    @property
    def room(self) -> int:
        """The most tokens that it can still add, before it ends or has to shift."""
        room, most = self._prompts.max_length - self.end, self._ending.max_tokens
        return room if most is None else min(room, most - self._counted)

    @property
    def goes_on(self) -> bool:
        return self.room > 1

    @property
    def shifted(self) -> int:
        """How many tokens shifts have taken out of the sequence."""
        return len(self._prompt) + self._counted - self.end

    def sibling(self, params: SamplingParams) -> "Generation":
        """Another request with this prompt, which need not be rendered and tokenized again."""
        return Generation(
            self._prompts,
            TokenSequence(self._prompt.copy(), self._prompts.namespace(params)),
            params,
            self._outbox,
            streaming=self._streaming,
            chat=self._chat,
            head=self.kept_on_shift or 0,
        )

    def copy_sampler(self) -> runtime.Sampler:
        """One that draws as this request's will, so that like logits give the same tokens."""
        sampler = self._new_sampler(self._guide and self._guide.copy())
        sampler.reads_logits = True
        return sampler

    @property
    def ending(self) -> Ending:
        return self._ending

    def finish_with(self, tokens: list[int]) -> Completion:
        """For one that never runs: the completion that it would give if it drew these tokens."""
        *_, reason = map(self._accept, tokens)
        self.finish(reason or "length")
        return cast(Completion, self.completion)

    def stops_at(self, token: int) -> bool:
        return token in self._ending.stop_ids

    def record(self, token: int, logits: Logits, first: int, count: int) -> FinishReason | None:
        params, sequence = self._params, self.sequence
        if params.prompt_logprobs is not None:
            for i, known in enumerate(sequence.tokens[self.wanted + 1 : self.wanted + 1 + count]):
                entry = _logprob(logits[first + i], known, params.prompt_logprobs)
                self._prompt_logprobs.append(entry)
        if sequence.cached < self.end:
            self.wanted += count
            return None
        if self._ending.max_tokens == 0:
            return "length"
        if self._guide is not None and self._guide.is_complete:
            return "stop"  # Only the empty text matches.
        if count > 1 and self.end == self._prompts.max_length:
            # A full prompt was read for its logprobs. It shifts before the first draw, like any.
            self.wanted = self.end - 1
            return None

        if params.logits_processor is not None:
            edited = logits[first + count - 1].copy()
            params.logits_processor(self._prompt + self._tokens, edited)
            token = self._sampler.draw(edited)
        if self._counted in self._ending.forced:
            token = self._ending.forced[self._counted]
        if token == runtime.NO_TOKEN:
            raise NumericsError(NOTHING_TO_DRAW)
        if drawn := self._sampler.drawn_logprobs if params.logprobs is not None else None:
            self._logprobs.append(TokenLogprob(*drawn[0], dict(drawn[1:])))
        elif params.logprobs is not None:
            self._logprobs.append(_logprob(logits[first + count - 1], token, params.logprobs))
        if not self._counted:
            self._first_token = time.perf_counter() - self._submitted
        sequence.tokens.append(token)
        if reason := self._accept(token):
            return reason

        delta = self._streaming and Delta(
            self.id, self._pieces[-1], [token], self._logprobs[-1:] or None
        )
        if delta and self._reply is not None:
            self._reply.send(delta)
        elif delta:
            delta.content = delta.text
        self.wanted, self.end, self._counted = self.end, self.end + 1, self._counted + 1
        if delta:
            self._outbox.append(delta)
        return None

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if self._text is not None:
            self._pieces.append(self._text.flush())
        if self._reply is not None:
            self._reply.finish(self._pieces[-1])
        params, posted = self._params, self._counted if self._streaming else 0
        logprobs = None if params.logprobs is None else self._logprobs
        completion = Completion(
            text="".join(self._pieces),
            token_ids=self._tokens.copy(),
            finish_reason=reason,
            error=error,
            prompt_tokens=len(self._prompt),
            cached_tokens=self.cached_tokens or 0,
            logprobs=logprobs,
            prompt_logprobs=None if params.prompt_logprobs is None else self._prompt_logprobs,
            time_to_first_token=self._first_token,
            total_time=time.perf_counter() - self._submitted,
        )
        text, tokens = "".join(self._pieces[posted:]), self._tokens[posted:]
        logprobs = None if logprobs is None else logprobs[posted:]
        delta = Delta(self.id, text, tokens, logprobs, reason, completion)
        delta.content, completion.content = text, completion.text
        if self._reply is not None:
            self._reply.complete(completion)
            self._reply.send(delta)
        self.completion, self.error, self.finish_reason = completion, error, reason
        self._outbox.append(delta)
        if self._guide is not None:  # A grammar's state can take megabytes.
            self._guide = self.sampler = None
            del self._sampler

    def repair(self) -> None:
        tokens = self._tokens[: self._counted]
        del self.sequence.tokens[self.end :], self._logprobs[self._counted :]
        if len(self._prompt) == self.end and not tokens:
            del self._prompt_logprobs[self.wanted :]
        self._tokens, self._pieces = [], []
        self._start()
        for token in tokens:
            self._accept(token)
        if self._reply is not None and self._streaming:
            self._reply.send(None)

    def take_error(self) -> Exception | None:
        if self.completion is not None:
            self.completion.error = None
        return super().take_error()

    def tokens_before(self, unseen: int) -> tuple[list[int], list[int]]:
        """The sequence before its `unseen` last tokens: in full, and as shifts had left it."""
        new = self._tokens[: len(self._tokens) - unseen]
        held = self._prompt.copy()
        for token in new:
            if self.kept_on_shift is not None and len(held) >= self._prompts.max_length:
                del held[shifted_out(len(held), self.kept_on_shift)]
            held.append(token)
        return self._prompt + new, held

    def _start(self) -> None:
        params, prompts = self._params, self._prompts
        start, grammar, stops = self._reply_start, self._grammar, self._ending.stop_ids
        if start is None or self._spells_reasoning:
            self._guide = grammar and grammar.copy(stops)
        else:
            budget = params.max_reasoning_tokens
            self._guide = start.new_guide(grammar, budget, prompts.vocab_size, stops)
        # The text must be what the grammar matched, whatever state the prompt leaves a decoder in.
        before = self._prompt if grammar is None else prompts.tokenizer.encode("a")
        if prompts.has_text or self._ending.stop:
            self._text = prompts.tokenizer.stream(before, self._ending.stop, self._shown)
        if start is not None and self._chat is not None:
            salt = self._seed if self._chat.start is None else None
            several = self.calling is None or self.calling.several
            self._reply = Reply(prompts.tokenizer, start, before, self._shown, salt, several)
        self._sampler = self._new_sampler(self._guide)
        self.sampler = self._sampler if params.logits_processor is None else None

    def _new_sampler(self, guide: Guide | ReasoningGuide | None) -> runtime.Sampler:
        params, config, prompt = self._params, self._prompts.config, self._prompt
        return make_sampler(
            params, config, prompt, self._ending, self._rules, self._seed, guide, self._tokens
        )

    def _add(self, token: int | None, piece: str) -> None:
        self._pieces.append(piece)
        if self._reply is not None:
            self._reply.push(token, piece)

    def _accept(self, token: int) -> FinishReason | None:
        tokens, text, ending = self._tokens, self._text, self._ending
        tokens.append(token)
        self._sampler.accept(token)
        length = len(tokens)
        may_stop = length >= (self._params.min_tokens or 0)
        if token in ending.stop_ids:
            self._add(None, "" if text is None else text.push_unseen(token, may_stop))
            was_cut = length == ending.max_tokens and length - 1 in ending.forced
            return "length" if was_cut else "stop"
        self._add(token, "" if text is None else text.push(token, may_stop))
        if text is not None and text.stopped:
            return "stop"
        if (guide := self._guide) is not None and guide.is_complete:
            if guide.fault is not None:
                raise RequestError(
                    f"The constraint failed after {length} tokens: {guide.fault:.300}. Simplify it."
                )
            return "stop"
        return "length" if length == ending.max_tokens else None


def _logprob(logits: Logits, token: int, top: int) -> TokenLogprob:
    logprob, best = runtime.logprobs(logits, token, min(top, len(logits)))
    return TokenLogprob(token, logprob, dict(best))
