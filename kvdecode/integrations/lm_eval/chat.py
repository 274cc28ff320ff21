"""Conversations as text, which is how the harness passes them around."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.params import Message
from kvdecode.text import Tokenizer
from kvdecode.text.chat.template import render

_END = "kvdecode-open-message"


def template_of(tokenizer: Tokenizer) -> str:
    if "default" not in tokenizer.templates:
        raise RequestError(
            "This model has no default chat template. Leave out apply_chat_template, or use an "
            "instruction-tuned model."
        )
    return tokenizer.templates["default"]


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    arguments: Mapping[str, Any],
    *,
    new_turn: bool,
) -> str:
    """Without `new_turn`, the last message is left open for the model to continue."""
    *earlier, last = messages
    if not new_turn:
        last = {**last, "content": f"{last['content']}{_END} "}
    variables = {**tokenizer.named, "tools": None, "documents": None, **arguments}
    variables |= {"messages": [*earlier, last], "add_generation_prompt": new_turn}
    text = render(template_of(tokenizer), variables)
    if new_turn:
        return text
    before, found, after = text.rpartition(_END)
    if not found:
        raise RequestError(
            "The model's chat template drops the last message, so the task's gen_prefix cannot "
            "be continued. Leave out apply_chat_template, or the gen_prefix."
        )
    # A template that trimmed the space after the mark would have trimmed the message's too.
    return before if after.startswith(" ") else before.rstrip()
