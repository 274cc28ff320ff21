"""Which formats a model has, as its templates and its added tokens tell."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from kvdecode.after_fork import no_fork
from kvdecode.text.replies import formats
from kvdecode.text.replies.formats import CallFormat, ReasoningFormat

if TYPE_CHECKING:
    from kvdecode.text.replies.response_template import ResponseTemplate


class Dialect:
    def __init__(
        self, templates: Mapping[str, str], added: Collection[str], response_template: object = None
    ) -> None:
        self.template = None if response_template is None else _followed(response_template)
        described = self.template.reasoning_format() if self.template else None
        own = _reasoning_format("".join(templates.values()), added, described)
        self.reasons = own is not None
        """Whether the model is known to. Any model's reply may start with `<think>`."""
        self.reasoning = own or formats.THINK

        source = templates.get("tool_use", templates.get("default", ""))
        by_tokens = next((f for f in formats.TOLD_BY_TOKENS if _has_tokens(f, added)), None)
        calls = formats.HARMONY if self.reasoning.channels else formats.call_format_of(source)
        if self.template is not None and calls in (None, formats.HERMES):
            stated = self.template.call_format()
            calls = calls if stated is None or (calls and calls.tag == stated.tag) else stated
        if calls is None and tools_variable(source) is None:
            calls = formats.HERMES  # As `chat/tool_prompt.py` tells it to.
        elif calls is None and "tool_calls" not in source:
            calls = by_tokens
        self.calls: CallFormat | None = calls
        """None if the model has a format that is not among ours."""
        known = (calls, *calls.also, by_tokens) if calls else ()
        self.readable = tuple(dict.fromkeys(filter(None, known)))
        """The formats to look for in a text that no grammar holds."""


def tools_variable(source: str) -> str | None:
    """The variable from which a template reads the tools. A key of that name is not one."""
    names = ("tools", "xml_tools")
    return next((name for name in names if re.search(rf"""(?<![\w'".</]){name}\b""", source)), None)


def _reasoning_format(
    source: str, added: Collection[str], described: ReasoningFormat | None
) -> ReasoningFormat | None:
    known = formats.REASONING_FORMATS
    if described is not None:
        return next((each for each in known if each.sign in described.open), described)
    by_template = (f for f in known if f.sign in source)
    by_tokens = (f for f in known if f.sign in added or (f is formats.THINK and f.close in added))
    return next(by_template, None) or next(by_tokens, None)


def _has_tokens(format: CallFormat, added: Collection[str]) -> bool:
    return all(mark in added for mark in format.marks[:2])


def _followed(spec: object) -> "ResponseTemplate | None":
    with no_fork:
        from kvdecode.text.replies.response_template import ResponseTemplate

    try:
        return ResponseTemplate(spec)
    except ValueError as error:
        warnings.warn(
            f"The model's response_template is not followed ({error}). Replies are read as its "
            "chat template suggests.",
            stacklevel=2,
        )
        return None
