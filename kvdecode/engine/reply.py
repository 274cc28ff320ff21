"""A reply to messages: where it starts, what guides it, and its parts as its tokens come."""

import hashlib
import string
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvdecode.results import Completion, Delta, ToolCall, ToolCallDelta, as_message
from kvdecode.text import Tokenizer
from kvdecode.text.grammar import Calling, Guide, ReasoningGuide
from kvdecode.text.replies.formats import THINK
from kvdecode.text.replies.notations import as_object
from kvdecode.text.replies.parser import Event, ReplyParser, Thought

if TYPE_CHECKING:
    from kvdecode.text.replies.response_template import TemplateParser

_ID_CHARACTERS = string.ascii_letters + string.digits
_HEADER_TOKENS = 48
"""More than any template writes to start a reply."""


@dataclass(frozen=True)
class Chat:
    """What a request knows of the messages behind its prompt."""

    calling: Calling | None = None
    continued: str | None = None
    """The content of the last message, if the prompt ends within that."""
    start: int | None = None
    """In a context, how many tokens come before the reply, some of which may be written."""


class ReplyStart:
    """What the prompt has settled about a reply."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat, prompt: list[int], guided: bool) -> None:
        dialect, calling = tokenizer.dialect, chat.calling
        self._tokenizer, self._guided = tokenizer, guided
        self._calling = calling if calling and (calling.chosen or not guided) else None
        self.rendered = rendered = prompt[: chat.start]
        self.marks = marks = dialect.reasoning
        if marks.prompted and marks.open not in tokenizer.decode(rendered):
            self.marks = marks = THINK
        begun = chat.continued
        self._invites = dialect.reasons and marks is dialect.reasoning and begun is None
        """Whether the model may start to reason, though a grammar holds its answer."""
        self._formats = () if self._calling is None else dialect.readable
        if self._calling is not None and guided:
            self._formats = (self._calling.format,)
        self._template = dialect.template
        if self._template and (guided or (calling and not self._template.has_calls)):
            self._template = None

        texts = [marks.open, marks.close, *marks.marks, *(marks.around_answer or ())]
        reasoning = tokenizer.specials_in(texts)
        calls = tokenizer.specials_in([mark for format in self._formats for mark in format.marks])
        self._anywhere = bool(reasoning) and not guided
        self.specials = tokenizer.backend.specials if self._template else reasoning | calls
        """Those that the parser must see."""

        tail = rendered[-_HEADER_TOKENS:] if begun is None else rendered
        opened = self._opened(tail) if begun is None else self._continued(tail, begun)
        stream = tokenizer.stream(rendered, (), frozenset(self.specials))
        earlier = "".join(map(stream.push, prompt[len(rendered) :]))
        self._is_fresh = not (opened + earlier).strip()
        parser = ReplyParser(marks)
        parser.feed(opened + earlier)
        self._is_reasoning = parser.is_reasoning
        if self._template is not None:
            stated = self._template.after_anchor(tokenizer.decode(tail, skip_special=False))
            opened = opened if stated is None else stated
        self.written = (opened + earlier).rstrip()
        """The text that the parser starts with."""

    def new_parser(self) -> "ReplyParser | TemplateParser":
        functions = {} if self._calling is None else self._calling.functions
        if self._template is not None:
            return self._template.new_parser(functions)
        return ReplyParser(
            self.marks,
            self._formats,
            functions,
            enforced=self._calling is not None and self._calling.required,
            guided=self._guided,
            anywhere=self._anywhere,
        )

    def new_guide(
        self, grammar: Guide | None, budget: int | None, vocab_size: int, stop_ids: Collection[int]
    ) -> Guide | ReasoningGuide | None:
        """One that holds the answer to a compiled `grammar`, and the reasoning to its `budget`."""
        tokenizer, marks = self._tokenizer, self.marks
        is_undecided = self._is_fresh or self._is_reasoning
        if grammar is not None:
            # A grammar for calls has the header already.
            leads = marks.before_answer and is_undecided and self._calling is None
            lead = tuple(tokenizer.encode(marks.before_answer, False)) if leads else ()
            grammar = grammar.copy(stop_ids, lead)
        may_open = grammar is None or (self._invites and budget != 0)
        may_reason = self._is_reasoning or (self._is_fresh and may_open)
        if not may_reason or (grammar is None and budget is None):
            return grammar
        return ReasoningGuide(
            tokenizer,
            marks,
            grammar,
            vocab_size,
            stop_ids,
            budget=budget,
            is_open=self._is_reasoning,
        )

    def _opened(self, tail: list[int]) -> str:
        """Only the very end counts, since a user may have written a mark."""
        text, marks = self._tokenizer.decode(tail, skip_special=False).rstrip(), self.marks
        if text.endswith(marks.before_answer or marks.close):
            return marks.before_answer or marks.open + marks.close
        return marks.open if text.endswith(marks.open) else ""

    def _continued(self, prompt: list[int], content: str) -> str:
        """The last message from its opening mark on. A mark amid its `content` is only text."""
        backend, marks = self._tokenizer.backend, self.marks
        if content.strip():
            return content if content.lstrip().startswith(marks.open) else marks.before_answer
        # The prompt shows what comes before the content. The header has some other added token.
        own = marks.open + marks.close + "".join(marks.around_answer or ())
        start = len(prompt)
        while start and not (
            (name := backend.id_to_token(prompt[start - 1])) in backend.added
            and name is not None
            and name.startswith(("<", "["))
            and name not in own
            and "tool" not in name.lower()
        ):
            start -= 1
        text = self._tokenizer.decode(prompt[start:], skip_special=False)
        _, found, rest = text.rpartition(marks.sign if marks.channels else marks.open)
        return found + rest if found else ""


class Reply:
    """`before` and `shown` are those of the request's text, and `salt` goes into calls' ids."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        start: ReplyStart,
        before: Sequence[int] = (),
        shown: frozenset[int] = frozenset(),
        salt: int | None = None,
        several: bool = True,
    ) -> None:
        self._start, self._salt, self._several = start, salt, several
        self._parser = start.new_parser()
        written = self._parser.feed(start.written)
        self._first_call = len({e.index for e in written if not isinstance(e, str | Thought)})
        self._events: list[str | Thought | ToolCallDelta] = []
        self._sent = 0
        self._reasoning_tokens = self._unsure_tokens = 0

        self._specials = start.specials
        self._shown = shown
        self._hides = not shown.issuperset(start.specials)
        self._uncut = tokenizer.stream(before, (), shown)
        """The text is held back for stop strings, so this finds where a hidden mark belongs."""
        self._written = self._given = 0
        self._waiting: deque[tuple[int, str]] = deque()

    def push(self, token: int | None, piece: str) -> None:
        """Take a token with what it added to the text. A stop token is None."""
        parser = self._parser
        self._unsure_tokens += parser.is_reasoning and token is not None
        self._record(parser.feed(self._with_marks(token, piece) if self._hides else piece))
        if not parser.is_reasoning:
            self._unsure_tokens = 0

    def finish(self, piece: str) -> None:
        self.push(None, piece)
        self._reasoning_tokens += self._unsure_tokens
        self._unsure_tokens = 0
        self._record(self._parser.finish())

    def send(self, delta: Delta | None) -> None:
        """Give a delta what has come since the one before."""
        events, self._sent = self._events[self._sent :], len(self._events)
        if delta is None:
            return
        if len(events) == 1 and isinstance(events[0], str):
            delta.content = events[0]
        else:
            delta.content, delta.reasoning, delta.tool_calls = _gathered(events)

    def complete(self, completion: Completion) -> None:
        completion.content, completion.reasoning, completion.tool_calls = self.parts()
        completion.reasoning_tokens = self._reasoning_tokens

    def parts(self) -> tuple[str, str | None, list[ToolCall]]:
        """A call that was cut short is left out."""
        content, reasoning, calls = _gathered(self._events)
        whole = [
            ToolCall(call.id, call.name, arguments)
            for call in calls
            if call.id and call.name and (arguments := as_object(call.arguments)) is not None
        ]
        return content, reasoning or None, whole

    def _record(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, str):
                self._events.append(event)
            elif isinstance(event, Thought):
                self._events.append(event)
                self._reasoning_tokens += self._unsure_tokens
                self._unsure_tokens = 0
            elif (index := event.index - self._first_call) == 0 or (index > 0 and self._several):
                call_id = event.name and self._call_id(event.index)
                self._events.append(ToolCallDelta(index, call_id, event.name, event.arguments))

    def _call_id(self, index: int) -> str:
        """A context reads its reply again for the next turn, and must find the same ids."""
        digest = hashlib.sha256(str((self._salt, index, self._start.rendered)).encode()).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])

    def _with_marks(self, token: int | None, piece: str) -> str:
        if token is not None and token in self._specials and token not in self._shown:
            self._written += len(self._uncut.flush())
            self._waiting.append((self._written, self._specials[token]))
        elif token is not None:
            self._written += len(self._uncut.push(token))
        start, self._given = self._given, self._given + len(piece)
        marked = ""
        while self._waiting and self._waiting[0][0] <= self._given:
            place, mark = self._waiting.popleft()
            size = max(place - start, 0)
            marked, piece, start = marked + piece[:size] + mark, piece[size:], start + size
        return marked + piece


def read_message(
    tokenizer: Tokenizer, chat: Chat, tokens: list[int], eos_ids: frozenset[int]
) -> dict[str, Any]:
    """The assistant's message, from the reply that a context's tokens end with."""
    reply = Reply(tokenizer, ReplyStart(tokenizer, chat, tokens[: chat.start], guided=False))
    stream, stops = tokenizer.stream([], ()), eos_ids | stop_ids(tokenizer, chat)
    for token in tokens[chat.start :]:
        if token not in stops:
            reply.push(token, stream.push(token))
    reply.finish(stream.flush())
    return as_message(*reply.parts())


def stop_ids(tokenizer: Tokenizer, chat: Chat) -> frozenset[int]:
    """The tokens that end a reply in the model's format, which its config may not list."""
    format = tokenizer.dialect.calls
    if format is None or not (chat.calling or tokenizer.dialect.reasoning.channels):
        return frozenset()
    found = map(tokenizer.backend.token_to_id, format.stops)
    return frozenset(token for token in found if token is not None)


def _gathered(
    events: list[str | Thought | ToolCallDelta],
) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
    """The content, the reasoning, and one delta for each call."""
    pieces: dict[int, list[ToolCallDelta]] = {}
    for event in events:
        if isinstance(event, ToolCallDelta):
            pieces.setdefault(event.index, []).append(event)
    calls = tuple(
        ToolCallDelta(index, own[0].id, own[0].name, "".join(each.arguments for each in own))
        for index, own in pieces.items()
    )
    content = "".join(event for event in events if isinstance(event, str))
    return content, "".join(event.text for event in events if isinstance(event, Thought)), calls
