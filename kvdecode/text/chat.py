"""A conversation to token ids."""

from collections.abc import Mapping
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text.backend import Backend
from kvdecode.text.messages import Message, check_messages, has_parts, join_parts, plain
from kvdecode.text.shield import Shield
from kvdecode.text.template import render

_RESERVED = ("messages", "tools", "add_generation_prompt")


class ChatEncoder:
    def __init__(self, backend: Backend, named: dict[str, str], templates: dict[str, str]) -> None:
        self._shield = Shield(backend)
        self._named = named
        self._templates = templates

    def encode(
        self, messages: object, add_generation_prompt: bool, tools: object, template_args: object
    ) -> list[int]:
        checked = check_messages(messages)
        source = self._choose_template(tools is not None)
        variables = self._variables(add_generation_prompt, tools, template_args)
        if any(map(has_parts, checked)) and not _reads_parts(source, checked, variables):
            checked = [join_parts(message) for message in checked]
        variables["messages"] = plain(checked, "messages", self._shield.hide)
        try:
            rendered = render(source, variables)
        except RequestError as error:  # Its reason may quote a message.
            raise RequestError(self._shield.reveal(str(error))) from None
        return self._shield.encode(rendered)

    def _choose_template(self, with_tools: bool) -> str:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                f"None of this model's chat templates ({', '.join(self._templates)}) is named "
                "default. Save the one you want as chat_template.jinja in the model's folder."
            )
        return self._templates[name]

    def _variables(
        self, add_generation_prompt: bool, tools: object, template_args: object
    ) -> dict[str, Any]:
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
        return {
            **self._named,
            "documents": None,
            **plain(arguments, "template_args", self._shield.hide),
            "tools": plain(tools, "tools", self._shield.hide),
            "add_generation_prompt": bool(add_generation_prompt),
        }


def _reads_parts(source: str, messages: list[Message], variables: dict[str, Any]) -> bool:
    """Whether the template understands content parts in these messages, found by a trial.

    One that expects strings fails on a list, leaves it out, or prints it whole, fields and all.
    """
    trial = plain(messages, "messages", str)
    labels = []
    for i, message in enumerate(trial):
        if has_parts(message):
            if not message["content"]:
                return False
            labels.append(f"trial-text-{i}-")
            message["content"] = [{"type": "text", "text": labels[-1], "trial-field": True}]
    try:
        rendered = render(source, variables | {"messages": trial})
    except RequestError:
        return False
    return "trial-field" not in rendered and all(label in rendered for label in labels)
