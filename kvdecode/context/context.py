"""The public calls on one sequence."""

import functools
import inspect
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvdecode.after_fork import on_fork, refuse_forked
from kvdecode.context.conversation import Conversation
from kvdecode.context.embeddings import as_embeddings, stacked
from kvdecode.context.loops import Home, Loops
from kvdecode.context.saved import Arrays, Saved
from kvdecode.engine import calls
from kvdecode.engine.generation import Generation
from kvdecode.engine.long_chats import common_length
from kvdecode.engine.pages import Namespace, TokenSequence
from kvdecode.engine.prompts import is_chat
from kvdecode.engine.task import Forward
from kvdecode.errors import RequestError
from kvdecode.params import Message, Prompt, SamplingParams, combine, is_whole
from kvdecode.results import Completion, Delta

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class _Reply:
    """The latest generation. Tokens that it leaves in its outbox never reached the caller."""

    task: Generation
    outbox: deque[Delta]
    stream: weakref.ref[Generator[Delta, None, None]] | None = None

    @property
    def is_open(self) -> bool:
        stream = None if self.stream is None else self.stream()
        if stream is None or inspect.getgeneratorstate(stream) == inspect.GEN_CLOSED:
            return False
        return self.task.finish_reason is None or bool(self.outbox)


def _all_or_nothing(
    method: Callable[Concatenate["Context", P], T],
) -> Callable[Concatenate["Context", P], T]:
    """One call at a time on a context, undone if it raises."""

    @functools.wraps(method)
    def call(self: "Context", /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._check_caller()
        with self._lock:
            if not self._release.alive:
                raise RequestError("This context is closed.")
            tokens, conversation = self.token_ids, self._conversation
            if self._reply is not None:
                raise RequestError("This context is streaming. Finish or close that stream first.")
            if not tokens:
                self._move(self._loops.main)
            try:
                return method(self, *args, **kwargs)
            except BaseException:
                self._cancel_reply()
                self._become(tokens)
                self._conversation, self._reply = conversation, None
                raise

    return call


class Context:
    """Tokens with their KV cache, from `LLM.context` or `LLM.restore`.

    A call that fails or is interrupted leaves the tokens as they were, and a stream that is
    closed early leaves just those that it gave. When pages run out, an idle context may lose its
    KV and recompute it later; its results do not change.
    """

    def __init__(
        self, loops: Loops, home: Home, sequence: TokenSequence, conversation: Conversation
    ) -> None:
        self._loops = loops
        self._loop, self._prompts = home
        self._sequence = sequence
        self._conversation = conversation
        self._reply: _Reply | None = None
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, self._loop.release, sequence)
        self._is_lost = False
        on_fork(self, Context._note_if_busy)

    @property
    def token_ids(self) -> list[int]:
        self._check_caller()
        with self._lock:
            self._absorb_reply()
            return self._sequence.tokens.copy()

    @_all_or_nothing
    def append(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Message] | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        overflow: Literal["stop", "shift"] | None = None,
    ) -> None:
        """Add text, ids or messages, and compute their KV.

        Messages continue the conversation: what was generated since the last ones becomes the
        assistant's message. `tools` and `template_args` are remembered for later turns.
        With `overflow="shift"`, the oldest turns make room. The default is the last reply's.
        """
        shifts = self._conversation.shifts
        if overflow is not None:
            shifts = SamplingParams(overflow=overflow).overflow == "shift"
        tokens = self._sequence.tokens
        template = tools, template_args, continue_final_message
        if is_chat(prompt):
            self._conversation, ids = self._conversation.extended(
                self._prompts, tokens, cast(Sequence[Message], prompt), *template, shifts
            )
        else:
            added = self._prompts.encode(prompt, *template, continues=bool(tokens))
            ids = tokens + added
        self._prompts.check_length(len(ids))
        self._become(ids)
        self._catch_up()

    @_all_or_nothing
    def append_embeddings(self, array: ArrayLike) -> NDArray[np.float32]:
        """Feed [rows, hidden size] to a graph that takes hidden states, and return its output.

        Each row counts as one token, whose id is -1.
        """
        start = len(self._sequence.tokens)
        if start == 0:
            self._move(self._loops.for_embeddings())
        rows = as_embeddings(array, self._loop.runner.hidden_size)
        self._prompts.check_length(start + len(rows))
        self._become(self._sequence.tokens + rows)
        return calls.logits(self._loop, self._sequence, start)

    @_all_or_nothing
    def logits(self) -> NDArray[np.float32]:
        """The logits for the next token, as [vocabulary]."""
        sequence = self._sequence
        if not sequence.tokens:
            sequence = TokenSequence(self._prompts.started([]), sequence.namespace)
        return calls.logits(self._loop, sequence, len(sequence.tokens) - 1).ravel()

    @_all_or_nothing
    def generate(self, /, params: SamplingParams | None = None, **settings: Any) -> Completion:
        """Continue the sequence. The new tokens, the last one too, become part of it."""
        reply = self._begin_reply(combine(params, settings), streaming=False)
        completion = calls.generate(self._loop, reply.task)
        reply.outbox.clear()
        return completion

    @_all_or_nothing
    def stream(
        self, /, params: SamplingParams | None = None, **settings: Any
    ) -> Generator[Delta, None, None]:
        """Like `generate`, a token at a time. Finish or close it before the next call."""
        reply = self._begin_reply(combine(params, settings), streaming=True)
        stream = calls.deltas(self._loop, [reply.task], reply.outbox)
        reply.stream = weakref.ref(stream)
        return stream

    @_all_or_nothing
    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        tokens = self._sequence.tokens
        if not is_whole(length) or not 0 <= length <= len(tokens):
            raise RequestError(f"length must be from 0 to {len(tokens)}, not {length!r}.")
        self._become(tokens[:length])
        self._conversation = self._conversation.rewound(self._prompts, tokens)

    @_all_or_nothing
    def fork(self) -> "Context":
        """An independent copy. The two share each page until one of them writes to it."""
        loop = self._loop
        sequence = loop.edit(lambda: loop.scheduler.keep(loop.pool.fork(self._sequence)))
        return Context(self._loops, Home(loop, self._prompts), sequence, self._conversation)

    @_all_or_nothing
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, the conversation and the KV to a file, atomically."""
        runner, sequence = self._loop.runner, self._sequence
        length, kv = self._kv_before_reply() or self._kv()
        saved = Saved(
            runner.fingerprint,
            runner.precision,
            sequence.tokens,
            self._conversation,
            length,
            kv,
            stacked(sequence.tokens),
            sequence.namespace.adapter,
        )
        saved.write(Path(path))

    def close(self) -> None:
        """Free its pages. A context that is garbage collected does this by itself."""
        self._cancel_reply()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _note_if_busy(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._is_lost = True

    def _check_caller(self) -> None:
        self._loop.check_caller()
        if self._is_lost:
            refuse_forked("this context")

    def _move(self, home: Home) -> None:
        """Take an empty context to another loop."""
        loop, old = home.loop, self._release
        if loop is not self._loop:
            sequence = TokenSequence([], Namespace(self._sequence.namespace.salt))
            release = weakref.finalize(self, loop.release, sequence)
            loop.edit(lambda: loop.scheduler.keep(sequence))
            self._loop, self._prompts, self._sequence, self._release = (*home, sequence, release)
            old()

    def _kv_before_reply(self) -> tuple[int, Arrays] | None:
        """A template may rewrite the last reply, and some states cannot be taken back before it."""
        loop, marks = self._loop, self._conversation.marks
        if not marks:
            return None

        def read() -> tuple[int, Arrays] | None:
            held = loop.pool.held_before_reply(self._sequence, marks[-1][0])
            return held and (held.position, loop.runner.read_kv(held))

        self._catch_up()
        return loop.edit(read)

    def _kv(self) -> tuple[int, Arrays]:
        runner, pool, sequence = self._loop.runner, self._loop.pool, self._sequence
        if runner.limits.slots:  # The next call feeds the last token, so it needs the state before.
            self._loop.edit(lambda: pool.uncache(sequence, max(len(sequence.tokens) - 1, 0)))
        self._catch_up()
        return self._loop.edit(lambda: (sequence.cached, runner.read_kv(pool.held(sequence))))

    def _become(self, ids: list[int]) -> None:
        """Hold these tokens, keeping the KV of those that do not change."""
        sequence = self._sequence

        def change() -> None:
            kept = common_length(sequence.tokens, ids)
            self._loop.pool.invalidate(sequence, kept)
            sequence.tokens[kept:] = ids[kept:]
            self._loop.pool.classify(sequence)

        self._loop.edit(change, even_closed=True)

    def _catch_up(self) -> None:
        """Compute all but the last token, which goes with the next call that wants its logits."""
        end = len(self._sequence.tokens) - 1
        if self._sequence.cached < end:
            calls.read(self._loop, [Forward(self._sequence, end, end)])

    def _begin_reply(self, params: SamplingParams, streaming: bool) -> _Reply:
        self._prompts.check_takes_ids()
        if params.cache_salt not in (None, self._sequence.namespace.salt):
            raise RequestError(
                "A context has one cache_salt from its start, because appending fills the cache. "
                "Give it to llm.context or llm.restore."
            )
        own = self._sequence.namespace.adapter
        if params.adapter is not None and self._prompts.namespace(params).adapter != own:
            raise RequestError(
                f"A context has one adapter from its start, and {params.adapter!r} is not this "
                "one's. Give it to llm.context."
            )
        if not self._sequence.tokens:
            self._become(self._prompts.started([]))
        head = self._make_room(params) if self._conversation.marks else 0
        outbox: deque[Delta] = deque()
        task = Generation(
            self._prompts,
            self._sequence,
            params,
            outbox,
            streaming=streaming,
            chat=self._conversation.replying(self._prompts),
            head=head,
        )
        self._reply = _Reply(task, outbox)
        return self._reply

    def _make_room(self, params: SamplingParams) -> int:
        """Ready a conversation for a reply. Returns how many first tokens a shift should keep."""
        self._conversation = replace(self._conversation, shifts=params.overflow == "shift")
        if not self._conversation.shifts:
            return 0
        self._conversation, ids = self._conversation.with_room(
            self._prompts, self._sequence.tokens.copy(), params.max_tokens
        )
        self._become(ids)
        return self._conversation.chat(self._prompts, ids).head_length(ids)

    def _cancel_reply(self) -> None:
        if (reply := self._reply) is not None:
            self._loop.cancel([reply.task])

    def _absorb_reply(self) -> None:
        """Once the caller is done with a reply, hold just the tokens that it was given."""
        if (reply := self._reply) is None or reply.is_open:
            return
        self._cancel_reply()
        whole, held = self._loop.edit(
            lambda: reply.task.tokens_before(sum(len(delta.token_ids) for delta in reply.outbox)),
            even_closed=True,
        )
        self._become(held)
        conversation = self._conversation
        if len(held) != len(whole):
            conversation = conversation.shifted(self._prompts, whole, held)
        self._conversation, self._reply = conversation, None
