"""A request for new tokens, from its checked parameters to its one final event."""

import itertools
import secrets
import time
from collections import deque

from kvdecode import runtime
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.prompts import Prompts
from kvdecode.engine.task import Logits, Task, shifted_out
from kvdecode.errors import NumericsError, RequestError
from kvdecode.params import CONSTRAINTS, SamplingParams
from kvdecode.results import Completion, Delta, FinishReason, TokenLogprob
from kvdecode.text import GenerationConfig

_ids = itertools.count(1)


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
    ) -> None:
        """Raises if the request is invalid. Without `streaming`, only the last delta is posted."""
        prompt = sequence.tokens
        if any(getattr(params, name) is not None for name in CONSTRAINTS):
            raise RequestError("Structured output is not supported.")
        shifts = params.overflow == "shift" and params.max_tokens != 0
        prompts.check_length(len(prompt), room=int(not shifts and params.max_tokens != 0))
        prompts.check_ids(params.logit_bias or (), "logit_bias")
        prompts.check_ids(params.stop_token_ids or (), "stop_token_ids")
        super().__init__(sequence, len(prompt) - 1, len(prompt))
        if params.prompt_logprobs is not None:
            self.wanted = 0
        if shifts:
            self.kept_on_shift = min(len(prompt), prompts.max_length // 4)

        self.id = next(_ids)
        self.completion: Completion | None = None
        self._prompts = prompts
        self._params = params
        self._outbox = outbox
        self._streaming = streaming
        self._prompt = prompt.copy()
        self._min_tokens = params.min_tokens or 0
        self._max_tokens = params.max_tokens
        if not shifts:
            room = prompts.max_length - len(prompt)
            self._max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        self._stop_ids = frozenset(map(int, params.stop_token_ids or ()))
        if not params.ignore_eos:
            self._stop_ids |= prompts.eos_ids
        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64

        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: list[TokenLogprob] = []
        self._counted = 0
        """How many of the new tokens are from steps that count."""
        self._start()
        self._submitted = time.perf_counter()
        self._first_token: float | None = None

    @property
    def room(self) -> int:
        """The most tokens that it can still add, before it ends or has to shift."""
        room = self._prompts.max_length - self.end
        return room if self._max_tokens is None else min(room, self._max_tokens - self._counted)

    @property
    def shifted(self) -> int:
        """How many tokens shifts have taken out of the sequence."""
        return len(self._prompt) + self._counted - self.end

    def copy_sampler(self) -> runtime.Sampler:
        """One that draws as this request's will, so that like logits give the same tokens."""
        config = self._prompts.config
        sampler = _sampler(self._params, config, self._prompt, self._stop_ids, self._seed)
        for token in self._tokens:
            sampler.accept(token)
        return sampler

    def record(self, token: int, logits: Logits, first: int, count: int) -> FinishReason | None:
        params, sequence = self._params, self.sequence
        if params.prompt_logprobs is not None:
            for i, known in enumerate(sequence.tokens[self.wanted + 1 : self.wanted + 1 + count]):
                entry = _logprob(logits[first + i], known, params.prompt_logprobs)
                self._prompt_logprobs.append(entry)
        if sequence.cached < self.end:
            self.wanted += count
            return None
        if self._max_tokens == 0:
            return "length"
        if count > 1 and self.end == self._prompts.max_length:
            # A full prompt was read for its logprobs. It shifts before the first draw, like any.
            self.wanted = self.end - 1
            return None

        if params.logits_processor is not None:
            edited = logits[first + count - 1].copy()
            params.logits_processor(self._prompt + self._tokens, edited)
            token = self._sampler.draw(edited)
        if token == runtime.NO_TOKEN:
            raise NumericsError(
                "No token can be drawn: logit_bias, min_tokens or the logits processor ruled out "
                "every token, or left a NaN."
            )
        if params.logprobs is not None:
            self._logprobs.append(_logprob(logits[first + count - 1], token, params.logprobs))
        if not self._counted:
            self._first_token = time.perf_counter() - self._submitted
        sequence.tokens.append(token)
        if reason := self._accept(token):
            return reason

        delta = self._streaming and Delta(
            self.id, self._pieces[-1], [token], self._logprobs[-1:] or None
        )
        self.wanted, self.end, self._counted = self.end, self.end + 1, self._counted + 1
        if delta:
            self._outbox.append(delta)
        return None

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if self._text is not None:
            self._pieces.append(self._text.flush())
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
        self.completion, self.error, self.finish_reason = completion, error, reason
        self._outbox.append(delta)

    def repair(self) -> None:
        tokens = self._tokens[: self._counted]
        del self.sequence.tokens[self.end :], self._logprobs[self._counted :]
        if len(self._prompt) == self.end and not tokens:
            del self._prompt_logprobs[self.wanted :]
        self._tokens, self._pieces = [], []
        self._start()
        for token in tokens:
            self._accept(token)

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
        self._text = prompts.text_stream(self._prompt, params.stop)
        self._sampler = _sampler(params, prompts.config, self._prompt, self._stop_ids, self._seed)
        self.sampler = self._sampler if params.logits_processor is None else None

    def _accept(self, token: int) -> FinishReason | None:
        tokens, text = self._tokens, self._text
        tokens.append(token)
        self._sampler.accept(token)
        if token in self._stop_ids:
            return "stop"
        length = len(tokens)
        self._pieces.append("" if text is None else text.push(token, length >= self._min_tokens))
        if text is not None and text.stopped:
            return "stop"
        return "length" if length == self._max_tokens else None


def _logprob(logits: Logits, token: int, top: int) -> TokenLogprob:
    logprob, best = runtime.logprobs(logits, token, min(top, len(logits)))
    return TokenLogprob(token, logprob, dict(best))


def _sampler(
    params: SamplingParams,
    config: GenerationConfig,
    prompt: list[int],
    stop_ids: frozenset[int],
    seed: int,
) -> runtime.Sampler:
    def setting(name: str, neutral: float) -> float:
        value = getattr(params, name)
        return float(config.sampling.get(name, neutral) if value is None else value)

    asked = (params.temperature, params.top_k, params.top_p, params.min_p)
    samples = config.do_sample or any(value is not None for value in asked)
    top_k = config.sampling.get("top_k", 0) if params.top_k is None else params.top_k
    return runtime.Sampler(
        prompt,
        temperature=setting("temperature", 1) if samples else 0.0,
        top_k=int(min(top_k, 2**31)),
        top_p=setting("top_p", 1),
        min_p=setting("min_p", 0),
        repetition_penalty=setting("repetition_penalty", 1),
        presence_penalty=setting("presence_penalty", 0),
        frequency_penalty=setting("frequency_penalty", 0),
        logit_bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
        min_tokens=int(min(params.min_tokens or 0, 2**62)),
        stop_ids=list(stop_ids),
        seed=seed,
        reads_logits=params.logprobs is not None or params.prompt_logprobs is not None,
    )
