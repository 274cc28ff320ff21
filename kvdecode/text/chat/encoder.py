"""A conversation to token ids."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from kvdecode.errors import RequestError
from kvdecode.text.chat.escaping import Escaper
from kvdecode.text.chat.history import with_calls_fitted, with_thinking_parts
from kvdecode.text.chat.messages import Message, check_messages, has_parts, join_parts, plain
from kvdecode.text.chat.template import render, render_open
from kvdecode.text.chat.template_budget import RunawayError
from kvdecode.text.chat.tool_prompt import with_tools
from kvdecode.text.replies.dialect import tools_variable
from kvdecode.text.replies.formats import CallFormat
from kvdecode.text.tokenizer_json import TokenizerJson

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class ChatEncoder:
    def __init__(
        self,
        backend: TokenizerJson,
        named: dict[str, str],
        templates: dict[str, str],
        format: CallFormat | None,
    ) -> None:
        self._escaper = Escaper(backend)
        self._named = named
        self._templates = templates
        self._format = format

    def encode(
        self,
        messages: object,
        add_generation_prompt: bool,
        tools: object,
        template_args: object,
        capacity: int | None,
        is_open: bool = False,
    ) -> list[int]:
        checked = check_messages(messages)
        source = self._choose_template(tools is not None)
        given = _check_arguments(tools, template_args)
        if is_open and checked[-1].get("tool_calls"):
            raise RequestError("The final message has tool_calls, so it cannot be continued.")
        checked = with_calls_fitted(source, checked)

        def rendered(
            messages: list[Message],
            on_text: Callable[[str], str],
            is_open: bool = is_open,
            tools: object = tools,
        ) -> str:
            messages = plain(messages, "messages", on_text)
            shown = with_tools(source, self._format, messages, plain(tools, "tools", on_text))
            variables = {
                **self._named,
                "documents": None,
                **plain(given, "template_args", on_text),
                **shown,
                "messages": with_thinking_parts(source, shown["messages"]),
                "add_generation_prompt": bool(add_generation_prompt),
            }
            return (render_open if is_open else render)(source, variables)

        if any(map(has_parts, checked)) and not _reads_parts(
            partial(rendered, on_text=str, is_open=False), checked
        ):
            checked = [join_parts(message) for message in checked]
        if tools and tools_variable(source):
            _check_shown(lambda trial: rendered(checked, str, tools=trial), cast(Any, tools)[0])
        try:
            return self._escaper.encode(partial(rendered, checked), capacity)
        except RequestError as error:  # Its reason may quote a message.
            error.args = (self._escaper.reveal(str(error)),)
            raise error from None

    def _choose_template(self, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                f"None of this model's chat templates ({', '.join(self._templates)}) is named "
                "default. Save the one you want as chat_template.jinja in the model's folder."
            )
        return self._templates[name]


def _check_arguments(tools: object, template_args: object) -> Mapping[str, Any]:
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise RequestError("tools must be a list of dicts, each a tool's JSON schema.")
    arguments = {} if template_args is None else template_args
    if not isinstance(arguments, Mapping) or not all(isinstance(k, str) for k in arguments):
        raise RequestError("template_args must be a dict from variable names to values.")
    for name in _RESERVED:
        if name in arguments:
            raise RequestError(f"template_args cannot set {name}. Pass it as an argument.")
    return arguments


def _check_shown(rendered: Callable[[list[Any]], str], tool: Mapping[str, Any]) -> None:
    """By a trial with one tool renamed, since a message may well hold its real name."""
    function, name = tool.get("function", tool), "trial_7305917"
    if not (isinstance(function, Mapping) and "name" in function):
        return
    renamed = {**function, "name": name}
    try:
        text = rendered([{**tool, "function": renamed} if "function" in tool else renamed])
    except RunawayError:
        raise
    except RequestError:  # The real rendering will say why.
        return
    if name not in text.lower():
        raise RequestError(
            "The model's chat template does not show it the tools with these messages, so it "
            "could not call them. Leave out tools, or use a model or a template that takes them."
        )


def _reads_parts(rendered: Callable[[list[Message]], str], messages: list[Message]) -> bool:
    """Whether the template understands content parts in these messages, found by a trial.

    One that expects strings fails on a list, leaves parts out, or prints it whole, fields and all.
    """
    trial, labels = [], set()
    for i, message in enumerate(messages):
        if not has_parts(message):
            trial.append(message)
            continue
        if not message["content"]:
            return False
        texts = [f"trial-text-{i}-{j}-" for j in range(len(message["content"]))]
        parts = [{"type": "text", "text": text, "trial-field": True} for text in texts]
        trial.append(message | {"content": parts})
        labels.update(texts)
    try:
        text = rendered(trial)
    except RunawayError:
        raise
    except RequestError:
        return False
    return "trial-field" not in text and labels <= set(re.findall(r"trial-text-\d+-\d+-", text))
