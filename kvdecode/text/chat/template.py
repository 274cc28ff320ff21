"""Chat templates, run in a sandbox with the dialect of Jinja that models are written for."""

import json
import secrets
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser

from kvdecode.errors import ModelError, RequestError
from kvdecode.text.chat.messages import with_more_text
from kvdecode.text.chat.template_budget import Budget, budget
from kvdecode.text.chat.template_sandbox import BoundedEnvironment

_LONGEST_SOURCE = 500_000


def render(source: str, variables: dict[str, Any]) -> str:
    template = _compile(source)
    outer = budget.set(Budget(variables))
    try:
        return template.render(variables)
    except RequestError:
        raise
    except SecurityError as error:
        raise ModelError(
            f"The model's chat template tried something unsafe: {error}. "
            "Pass the prompt as a string, or name another source with tokenizer=."
        ) from error
    except Exception as error:  # A template is a program: it can fail in any way.
        raise RequestError(
            f"The model's chat template failed on these messages: {error}. "
            "Check that they have the roles and fields that this model expects."
        ) from error
    finally:
        budget.reset(outer)


def render_open(source: str, variables: dict[str, Any]) -> str:
    """The text up to the end of the final message's content, for the model to continue."""
    *earlier, last = variables["messages"]
    mark = f"open{secrets.randbelow(10**24):024}"
    messages = [*earlier, with_more_text(last, mark + " ")]
    text = render(source, variables | {"messages": messages, "add_generation_prompt": False})
    before, found, after = text.rpartition(mark)
    if not found or mark in before:
        raise RequestError(
            "The model's chat template drops the last message or changes its text, so it cannot "
            "be continued. Pass the prompt as a string."
        )
    # A template that trimmed the space after the mark would have trimmed the message's too.
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    budget.get().allow(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and budget.get().size_of(separators) < 32:
        return encoder.encode(value)
    return BoundedEnvironment.concat(encoder.iterencode(value))


def _strftime_now(pattern: str) -> str:
    budget.get().allow(256 * len(pattern))  # So far can the widths in it pad the result.
    return datetime.now().strftime(pattern)


def _refuse(reason: object) -> NoReturn:
    raise RequestError(
        f"The model's chat template refuses these messages: {str(reason).rstrip('.')}. "
        "Change them to suit it, or pass the prompt as a string."
    )


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    if not source.strip():
        raise ModelError(
            "The model's chat template is empty, so it would drop every message. "
            "Download the model again, or pass the prompt as a string."
        )
    if len(source) > _LONGEST_SOURCE:
        raise ModelError(
            f"The model's chat template has {len(source)} characters, and the most is "
            f"{_LONGEST_SOURCE}. Shorten it, or pass the prompt as a string."
        )
    environment = BoundedEnvironment(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = _strftime_now
    try:
        return environment.bounded(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
        raise ModelError(
            f"The model's chat template is not valid Jinja: {error}. "
            "Correct it, or pass the prompt as a string."
        ) from error
