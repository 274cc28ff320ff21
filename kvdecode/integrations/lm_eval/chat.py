"""Conversations as text, which is how the harness passes them around."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.params import Message
from kvdecode.text import Tokenizer
from kvdecode.text.chat.template import render, render_open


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
    variables = {**tokenizer.named, "tools": None, "documents": None, **arguments}
    variables |= {"messages": messages, "add_generation_prompt": new_turn}
    return (render if new_turn else render_open)(template_of(tokenizer), variables)
