"""Each kind of constraint, written as a grammar in llguidance's Lark syntax."""

import json
import re
from typing import Any, NamedTuple

from kvdecode.errors import RequestError
from kvdecode.grammar.calling import Calling
from kvdecode.grammar.schema import schema_rule
from kvdecode.params import CONSTRAINTS, SamplingParams, read_schema

# The lexer never backs up, so a call is cut as JSON is, in case an answer in JSON starts alike.
_LEXEME = r'"(?:[^"\\]|\\.)*"|[,:] |[\s\S]'
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "$ref"}
_OPEN_KEYWORDS |= {"allOf", "anyOf", "oneOf", "const", "enum"}


class Source(NamedTuple):
    name: str
    """The argument that it came from."""
    text: str
    """Lark, except that `regex` stays as it was given."""


def source_of(params: SamplingParams, calling: Calling | None) -> Source | None:
    """None if the text is free."""
    name = next((name for name in CONSTRAINTS if getattr(params, name) is not None), None)
    if calling is not None and calling.required:
        if name is not None:
            raise RequestError(f"tool_choice asks for a call, so {name} cannot hold. Give one.")
        return Source("tools", f"start: calls\n{_calls(calling)}")
    if name is None:
        return None
    value = getattr(params, name)
    if calling is not None:
        if name != "json_schema":
            raise RequestError(f"{name} cannot be combined with tool_choice. json_schema can.")
        rules = f"start: calls | answer\nanswer: {schema_rule(value, name)}\n{_calls(calling)}"
        return Source("json_schema or tools", rules)
    if name == "json_schema":
        return Source(name, f"start: {schema_rule(value, name)}")
    if name == "choices":
        return Source(name, "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value)))
    return Source(name, value)


def _calls(calling: Calling) -> str:
    """The rule `calls`, with those that it uses."""
    tags, layout = calling.tags, calling.format.layout
    lexeme = re.compile("|".join([*map(re.escape, calling.format.markers), _LEXEME]))

    def literal(text: str) -> str:
        pieces = lexeme.findall(text)
        return " ".join(
            f"<[{tags[text]}]>" if text in tags else json.dumps(text) for text in pieces
        )

    lead = f"({literal(layout.lead)})?" if layout.lead else ""
    more = f"({literal(layout.between)} call)*" if layout.between and calling.several else ""
    choice = " | ".join(f"function_{i}" for i in range(len(calling.functions)))
    rules = [
        f"calls: {lead} call {more}",
        f"call: {literal(layout.before_name)} ({choice}) {literal(layout.after)}",
    ]
    for i, (name, parameters) in enumerate(calling.functions.items()):
        where = f"tools/{name:.80}/parameters"
        head = json.dumps(name, ensure_ascii=False) + layout.before_arguments
        rules.append(f"function_{i}: {literal(head)} arguments_{i}")
        rules.append(f"arguments_{i}: {schema_rule(_arguments(parameters, where), where)}")
    return "\n".join(rules)


def _arguments(parameters: object, where: str) -> dict[str, Any]:
    """An object. If the schema plainly lists a function's arguments, it takes no others."""
    schema = read_schema({"properties": {}} if parameters in (None, {}) else parameters, where)
    if schema.setdefault("type", "object") != "object":
        raise RequestError(f'{where} must have the type "object".')
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and listed.keys() >= set(map(str, required))
        and _OPEN_KEYWORDS.isdisjoint(schema)
    ):
        schema["additionalProperties"] = False
    return schema
