"""The messages behind a context's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvdecode.engine.prompts import Prompts
from kvdecode.params import Message
from kvdecode.text import Tokenizer
from kvdecode.text.chat.messages import plain, with_more_text

_OPENS_CHANNEL = {"<|channel|>", "<|channel>"}
_STARTS_MESSAGE = {"<|message|>", "<channel|>"}
"""The special tokens with which gpt-oss and Gemma 4 set their reasoning apart."""


@dataclass(frozen=True)
class Conversation:
    """Templates may rewrite earlier turns, so each append renders all the messages again."""

    start: int | None = None
    """How many plain tokens come before the first message. None until there is one."""
    messages: list[Message] = field(default_factory=list)
    marks: list[tuple[int, int]] = field(default_factory=list)
    """Lengths in tokens and in messages after each append. What follows the last is a reply."""
    tools: Sequence[Message] | None = None
    template_args: Mapping[str, Any] | None = None
    is_open: bool = False
    """Whether what follows the last mark continues the last message, and is not a new one."""

    def extended(
        self,
        prompts: Prompts,
        tokens: list[int],
        messages: Sequence[Message],
        tools: Sequence[Message] | None,
        template_args: Mapping[str, Any] | None,
        is_open: bool,
    ) -> tuple["Conversation", list[int]]:
        """The conversation with the reply so far and these messages, and all of its tokens."""
        messages = [*self._with_reply(prompts, tokens), *messages]
        tools = self.tools if tools is None else tools
        template_args = self.template_args if template_args is None else template_args
        rendered = prompts.encode(messages, tools, template_args, is_open, continues=True)
        start = len(tokens) if self.start is None else self.start
        if start and rendered[:1] == tokens[:1] == [prompts.config.bos_id] and prompts.adds_bos:
            del rendered[0]
        ids = tokens[:start] + rendered
        kept = common_length(tokens, ids)
        marks = (
            [*self.marks[:-1], (len(tokens), len(self.messages))] if self.is_open else self.marks
        )
        marks = [mark for mark in marks if mark[0] <= kept] + [(len(ids), len(messages))]
        messages, tools, template_args = plain((messages, tools, template_args), "chat", str)
        return Conversation(start, messages, marks, tools, template_args, bool(is_open)), ids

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

    def shifted(self, prompts: Prompts, whole: list[int], length: int) -> "Conversation":
        """The conversation once a shift has left only `length` of the `whole` tokens."""
        if not self.marks:
            return Conversation()
        messages = self._with_reply(prompts, whole)
        return replace(self, start=0, messages=messages, marks=[(length, len(messages))])

    def _with_reply(self, prompts: Prompts, tokens: list[int]) -> list[Message]:
        reply = tokens[self.marks[-1][0] :] if self.marks else []
        if not reply:
            return self.messages
        answer = _answer(prompts.tokenizer, reply)
        said = [token for token in answer if token not in prompts.eos_ids]
        text = prompts.tokenizer.decode(said)
        if self.is_open:
            # Some tokenizers drop the space that starts a text.
            stream = prompts.tokenizer.stream(tokens[: -len(reply)], ())
            text = "".join(stream.push(token, False) for token in said) + stream.flush()
            return [*self.messages[:-1], with_more_text(self.messages[-1], text)]
        return [*self.messages, {"role": "assistant", "content": text}]


def _answer(tokenizer: Tokenizer, reply: list[int]) -> list[int]:
    """What follows the reasoning, which is nothing if the reply was cut off within that."""
    opened = started = -1
    for index, name in enumerate(map(tokenizer.backend.specials.get, reply)):
        if name in _OPENS_CHANNEL:
            opened = index
        elif name in _STARTS_MESSAGE:
            started = index
    channel = tokenizer.decode(reply[opened:started]) if opened >= 0 else ""
    return [] if opened > started or channel.strip() == "analysis" else reply[started + 1 :]


def common_length(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(i for i in range(shorter) if first[i] != second[i])
