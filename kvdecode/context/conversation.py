"""The messages behind a context's tokens."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from kvdecode.engine.long_chats import LongChat, common_length, reply_room, system_count
from kvdecode.engine.prompts import Prompts
from kvdecode.engine.reply import Chat, read_message
from kvdecode.errors import PromptTooLongError
from kvdecode.params import Message
from kvdecode.text.chat.messages import plain, text_of, with_more_text
from kvdecode.text.grammar import Calling

Marks: TypeAlias = list[tuple[int, int]]


@dataclass(frozen=True)
class Conversation:
    """Templates may rewrite earlier turns, so each append renders all the messages again."""

    start: int | None = None
    """How many plain tokens come before the first message. None until there is one."""
    messages: list[Message] = field(default_factory=list)
    marks: Marks = field(default_factory=list)
    """Lengths in tokens and in messages after each append. What follows the last is a reply."""
    tools: Sequence[Message] | None = None
    template_args: Mapping[str, Any] | None = None
    is_open: bool = False
    """Whether what follows the last mark continues the last message, and is not a new one."""
    shifts: bool = False
    """Whether the last reply could shift, in which case an append may drop turns."""

    def extended(
        self,
        prompts: Prompts,
        tokens: list[int],
        messages: Sequence[Message],
        tools: Sequence[Message] | None,
        template_args: Mapping[str, Any] | None,
        is_open: bool,
        shifts: bool,
    ) -> tuple["Conversation", list[int]]:
        """The conversation with the reply so far and these messages, and all of its tokens."""
        longer = replace(
            self,
            start=len(tokens) if self.start is None else self.start,
            messages=[*self._with_reply(prompts, tokens), *messages],
            tools=self.tools if tools is None else tools,
            template_args=self.template_args if template_args is None else template_args,
            is_open=bool(is_open),
        )
        try:
            ids = longer.chat(prompts, tokens).encode(longer.messages)
        except PromptTooLongError:
            if not shifts:
                raise
            return replace(_copied(longer), marks=[]).shortened(prompts, tokens, 1)
        kept, marks = common_length(tokens, ids), self.marks
        if self.is_open:
            marks = [*marks[:-1], (len(tokens), len(self.messages))]
        marks = [mark for mark in marks if mark[0] <= kept] + [(len(ids), len(longer.messages))]
        longer = replace(_copied(longer), marks=marks)
        if shifts and len(ids) >= prompts.max_length:
            return longer.shortened(prompts, ids, 1)
        return longer, ids

    def with_room(
        self, prompts: Prompts, tokens: list[int], max_tokens: int | None
    ) -> tuple["Conversation", list[int]]:
        """Without as many turns as must go for a reply, unless that has begun."""
        is_tight = len(tokens) + reply_room(prompts.max_length, max_tokens) > prompts.max_length
        if is_tight and self.marks[-1][0] == len(tokens):
            with suppress(PromptTooLongError):  # A shift has left only part of the last reply.
                shorter, ids = self.shortened(prompts, tokens, max_tokens)
                if len(shorter.messages) < len(self.messages):
                    return shorter, ids
        return self, tokens

    def chat(self, prompts: Prompts, tokens: list[int]) -> LongChat:
        before = tokens[: self.start]

        def encode(messages: Sequence[Message]) -> list[int]:
            ids = prompts.encode(
                messages, self.tools, self.template_args, self.is_open, continues=True
            )
            has_bos = ids[:1] == before[:1] == [prompts.config.bos_id] and prompts.adds_bos
            return before + ids[has_bos:]

        return LongChat(prompts, self.messages, encode)

    def rewound(self, prompts: Prompts, tokens: list[int]) -> "Conversation":
        """The conversation of what is left of the tokens. A message that is cut is forgotten."""
        if self.start is None or len(tokens) <= self.start:
            return Conversation()
        marks = [mark for mark in self.marks if mark[0] <= len(tokens)]
        end, count = marks[-1] if marks else (self.start, 0)
        if marks and count < len(self.messages):
            is_reply = self.messages[count]["role"] == "assistant"
            if not is_reply or not prompts.eos_ids.isdisjoint(tokens[end:]):
                count += is_reply
                marks.append((len(tokens), count))
        is_open = self.is_open and marks == self.marks
        return replace(self, messages=self.messages[:count], marks=marks, is_open=is_open)

    def shifted(self, prompts: Prompts, whole: list[int], held: list[int]) -> "Conversation":
        """The conversation once a shift has left only `held` of the `whole` tokens."""
        if not self.marks:
            return Conversation()
        messages, kept = self._with_reply(prompts, whole), common_length(whole, held)
        closed = self.marks[:-1] if self.is_open else self.marks
        first = [mark for mark in closed if mark[0] <= kept] or [(kept, system_count(messages))]
        later = [mark for mark in _moved(closed, whole, held) if mark[0] > kept]
        return replace(
            self,
            start=min(self.start or 0, kept),
            messages=messages,
            marks=[*first, *later, (len(held), len(messages))],
            is_open=whole[-1] not in prompts.eos_ids,
        )

    def shortened(
        self, prompts: Prompts, tokens: list[int], max_tokens: int | None
    ) -> tuple["Conversation", list[int]]:
        chat, head = self.chat(prompts, tokens), system_count(self.messages)
        messages, ids = chat.fitted(max_tokens)
        moved = _moved(self.marks[:-1], tokens, ids, len(self.messages) - len(messages))
        marks = [*(mark for mark in moved if mark[1] > head), (len(ids), len(messages))]
        if marks[0][0] > (length := chat.head_length(ids)):
            marks.insert(0, (length, head))
        return replace(self, messages=list(messages), marks=marks), ids

    def replying(self, prompts: Prompts) -> Chat | None:
        """None if what is generated next is no reply to messages."""
        if not self.marks:
            return None
        begun = text_of(self.messages[-1]) if self.is_open and self.messages else None
        return Chat(Calling.read(prompts.tokenizer, self.tools), begun, self.marks[-1][0])

    def _with_reply(self, prompts: Prompts, tokens: list[int]) -> list[Message]:
        if (chat := self.replying(prompts)) is None or not (reply := tokens[chat.start :]):
            return self.messages
        if self.is_open:
            # Some tokenizers drop the space that starts a text.
            stream = prompts.tokenizer.stream(tokens[: chat.start], ())
            said = (token for token in reply if token not in prompts.eos_ids)
            text = "".join(stream.push(token, False) for token in said) + stream.flush()
            return [*self.messages[:-1], with_more_text(self.messages[-1], text)]
        return [*self.messages, read_message(prompts.tokenizer, chat, tokens, prompts.eos_ids)]


def _copied(conversation: Conversation) -> Conversation:
    """With nothing that the caller could change."""
    given = conversation.messages, conversation.tools, conversation.template_args
    messages, tools, template_args = plain(given, "chat", str)
    return replace(conversation, messages=messages, tools=tools, template_args=template_args)


def _moved(marks: Marks, old: list[int], new: list[int], dropped: int = 0) -> Marks:
    """Those that are in the end that `old` and `new` share, with so many messages gone."""
    shared, gone = common_length(old[::-1], new[::-1]), len(old) - len(new)
    return [(end - gone, count - dropped) for end, count in marks if len(old) - end <= shared]
