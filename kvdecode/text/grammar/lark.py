"""Each kind of constraint, written as a grammar in llguidance's Lark syntax."""

import json
import re
from functools import partial
from typing import Any, NamedTuple

from kvdecode.errors import RequestError
from kvdecode.params import CONSTRAINTS, SamplingParams, read_schema
from kvdecode.text.grammar.arguments import ArgumentRules
from kvdecode.text.grammar.calling import Calling
from kvdecode.text.grammar.schema import schema_rule

# The lexer never backs up, so a call is cut as JSON is, in case an answer in JSON starts alike.
_LEXEME = r'"(?:[^"\\]|\\.)*"|[,:] |[\s\S]'
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "$ref"}
_OPEN_KEYWORDS |= {"allOf", "anyOf", "oneOf", "const", "enum"}


class GrammarSource(NamedTuple):
    name: str
    """The argument that it came from."""
    text: str
    """Lark, except that `regex` stays as it was given."""


def source_of(params: SamplingParams, calling: Calling | None) -> GrammarSource | None:
    """None if the text is free."""
    name = next((name for name in CONSTRAINTS if getattr(params, name) is not None), None)
    if calling is not None and calling.chosen:
        return _with_calls(calling, name, params.json_schema)
    if name is None:
        return None
    value = getattr(params, name)
    if name == "json_schema":
        return GrammarSource(name, f"start: {schema_rule(value, name)}")
    if name == "choices":
        return GrammarSource(name, "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value)))
    return GrammarSource(name, value)


def _with_calls(calling: Calling, constraint: str | None, schema: Any) -> GrammarSource | None:
    format, lead = calling.format, _literal(calling.before_answer, calling)
    tag = _literal(format.tag, calling)
    calls = f"({tag}){'?' * format.bare} calls"
    if constraint not in (None, "json_schema"):
        if calling.required:
            raise RequestError(
                f"tool_choice asks for a call, so {constraint} cannot hold. Give one."
            )
        raise RequestError(f"{constraint} cannot be combined with tool_choice. json_schema can.")
    if calling.required:  # A schema is for the answer, which a later turn gives.
        return GrammarSource("tools", f"start: {calls}\n{_calls(calling)}")
    if constraint is not None:
        answer = f"answer: {schema_rule(schema, constraint)}"
        return GrammarSource(
            "json_schema or tools", f"start: {calls} | {lead} answer\n{answer}\n{_calls(calling)}"
        )
    if not calling.strict:
        return None
    if lead:
        rules = [f"start: {calls} | {lead} PROSE?", "PROSE: /(?s:.+)/"]
    else:
        # Prose runs until the tag, as its token or spelt out. It cannot start as a bare call does.
        rules = [
            f"start: PROSE? | opening{'?' * format.bare} calls",
            "opening: spelt" + f" | PROSE? {tag}" * (format.tag in calling.tags),
            f"spelt[lazy]: PROSE? {json.dumps(format.tag)}",
            "PROSE: /(?s:.+)/" + r" & ~/\s*(\[\s*)?\{(?s:.*)/" * format.bare,
        ]
    return GrammarSource("tools", "\n".join([*rules, _calls(calling)]))


def _calls(calling: Calling) -> str:
    """The rule `calls`, which starts after the first tag, with the rules that it uses."""
    format, literal = calling.format, partial(_literal, calling=calling)
    inner, more = "call", ""
    if format.listed:
        inner = '"[" call ' + '(", " call)* ' * calling.several + '"]"'
    elif calling.several and format.between is not None:
        more = f"({literal(format.between + format.tag)} group)*"
    choice = " | ".join(f"function_{i}" for i in range(len(calling.functions)))
    rules = [
        f"calls: group {more}",
        f"group: {literal(format.opening)} {inner} {literal(format.closing)}",
        f"call: ({choice}) {literal(format.after)}",
    ]
    for i, (name, function) in enumerate(calling.functions.items()):
        where = f"tools/{name:.80}/parameters"
        enforced = calling.required or function.get("strict")
        schema = _arguments(function.get("parameters"), where) if enforced else {"type": "object"}
        as_json = schema_rule(schema, where)  # This also refuses what cannot be enforced.
        rules.append(f"function_{i}: {literal(format.head(name))} arguments_{i}")
        if format.notation == "json":
            rules.append(f"arguments_{i}: {as_json}")
        else:
            writer = ArgumentRules(format.notation, literal, schema, f"arguments_{i}", where)
            rules.append(writer.write())
    return "\n".join(rules)


def _literal(text: str, calling: Calling) -> str:
    tags = calling.tags
    pieces = re.findall("|".join([*map(re.escape, calling.format.marks), _LEXEME]), text)
    return " ".join(
        f"<[{tags[piece]}]>" if piece in tags else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
    )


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
