"""Grammars for a function's arguments in the notations that are not JSON.

A value that the notation cannot hold to its schema is written as JSON, which the parser also reads.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text.grammar.schema import schema_rule
from kvdecode.text.replies.argument_types import Schema, is_text, listed_values, options, says_only
from kvdecode.text.replies.formats import GEMMA_QUOTE, PARAMETER, PARAMETER_END

_OBJECT = ("type", "properties", "required", "additionalProperties")
_SCALAR = {"type": ["number", "boolean", "null"]}
_XML_END = f"\n{PARAMETER_END}\n"
_AROUND_KEY = {"xml": (PARAMETER, ">\n"), "python": ("", "="), "gemma": ("", ":")}
_SEPARATORS = {"xml": "", "python": ", ", "gemma": ","}


class ArgumentRules:
    """Writes the rules for one function, whose names start with `prefix`."""

    def __init__(
        self, notation: str, literal: Callable[[str], str], root: Schema, prefix: str, where: str
    ) -> None:
        self._notation, self._literal, self._root = notation, literal, root
        self._prefix, self._where = prefix, where
        self._bodies: dict[str, str] = {}
        self._values: dict[str, str] = {}

    def write(self) -> str:
        """The rule `prefix`, with those that it uses."""
        rest = {key: each for key, each in self._root.items() if key != "type"}
        wholes = options(rest, self._root)
        bodies = [self._object(whole) for whole in wholes]
        if self._notation == "gemma" and not all(bodies):
            bodies = [self._json(self._root)]
        if not bodies or not all(bodies):
            raise RequestError(
                f"{self._where} cannot be enforced in this model's call format. List the "
                "function's arguments under properties."
            )
        self._bodies[self._prefix] = " | ".join(filter(None, bodies))
        return "\n".join(f"{name}: {body}" for name, body in self._bodies.items())

    def _rule(self, body: str, terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self._bodies)}"
        self._bodies[name := name.upper() if terminal else name] = body
        return name

    def _object(self, schema: Schema) -> str | None:
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not (
            says_only(schema, *_OBJECT)
            and schema.get("type", "object") == "object"
            and isinstance(listed, Mapping)
            and isinstance(required, list)
        ):
            return None
        others = schema.get("additionalProperties", True)
        listed = {**listed, **{key: others for key in map(str, required) if key not in listed}}
        before, after = _AROUND_KEY[self._notation]
        separator = self._literal(_SEPARATORS[self._notation])
        if listed or others is False:
            # Gemma's template sorts the properties, in the tools and in the calls.
            keys = sorted(listed, key=str.lower) if self._notation == "gemma" else list(listed)
            body, rest = "", ""
            for key in reversed(keys):
                if listed[key] is False and key not in required:
                    continue
                pair = self._rule(
                    f"{self._literal(before + key + after)} {self._value(listed[key])}"
                )
                alone = key in required or not body
                body = self._rule(f"{pair} {rest}" + ("" if alone else f" | {body}"))
                rest = self._rule(f"({separator} {pair}){'?' * (key not in required)} {rest}")
            body = body + "?" * (not required) if body else '""'
        else:
            name = self._rule(r"/[A-Za-z_][A-Za-z0-9_.-]*/", terminal=True)
            pair = f"{self._literal(before)} {name} {self._literal(after)} {self._value(others)}"
            body = f"({pair} ({separator} {pair})*)?"
        return f'"{{" {body} "}}"' if self._notation == "gemma" else body

    def _value(self, schema: object) -> str:
        """In XML, with the tag that ends it."""
        if (known := json.dumps(schema)) not in self._values:
            name = self._values[known] = self._rule("")
            bodies = [self._option(option) for option in options(schema, self._root)]
            self._bodies[name] = " | ".join(filter(None, bodies)) or self._json({"allOf": [schema]})
        return self._values[known]

    def _option(self, option: Schema) -> str:
        kind, is_gemma = option.get("type"), self._notation == "gemma"
        if (values := listed_values(option)) is not None:
            return " | ".join(map(self._constant, values))
        if kind in ("boolean", "null") and says_only(option, "type"):
            return " | ".join(map(self._constant, [None] if kind == "null" else [True, False]))
        if self._notation != "python" and is_text(option):
            return self._text(option.get("minLength", 0), option.get("maxLength", ""))
        if self._notation == "xml" and says_only(option):
            return self._text(0, "")
        if is_gemma and says_only(option):
            kinds = [_SCALAR, {"type": "string"}, {"type": "array"}, {"type": "object"}]
            return " | ".join(map(self._value, kinds))
        if is_gemma and kind == "object" and (body := self._object(option)):
            return body
        if is_gemma and kind == "array" and (body := self._array(option)):
            return body
        return self._json(option)

    def _array(self, schema: Schema) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems", 2**53)
        if not (
            says_only(schema, "type", "items", "minItems", "maxItems")
            and isinstance(schema.get("items", {}), Mapping)
            and type(least) is type(most) is int
            and 0 <= least <= most > 1
        ):
            return None
        item = self._value(schema.get("items", {}))
        count = f"{{{max(least - 1, 0)},{most - 1 if most < 2**31 else ''}}}"
        return f'"[" ({item} ("," {item}){count}){"?" * (not least)} "]"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str) and self._notation == "xml":
            return json.dumps(value + _XML_END, ensure_ascii=False)
        if isinstance(value, str) and self._notation == "gemma":
            quote = self._literal(GEMMA_QUOTE)
            return f"{quote} {json.dumps(value, ensure_ascii=False) if value else ''} {quote}"
        if not isinstance(value, bool | None):
            return self._json({"const": value})
        spellings = [json.dumps(value), *[str(value)] * (self._notation != "gemma")]
        return self._ended("(" + " | ".join(map(json.dumps, spellings)) + ")")

    def _text(self, least: int, most: int | str) -> str:
        """The lexer never backs up, so an end that is text is part of the same terminal."""
        end = PARAMETER_END if self._notation == "xml" else GEMMA_QUOTE
        mark = re.sub(r"[|/]", r"\\\g<0>", end)
        most = most if most == "" or int(most) < 2**31 else ""
        text = f"/(?s:.{{{max(least, 1)},{most}}})/ & ~/(?s:.*){mark}(?s:.*)/"
        body = self._rule(text, terminal=True) + "?" * (not least)
        if self._notation == "xml":
            return self._rule(f"{body} {json.dumps(_XML_END)}", terminal=True)
        quote = self._literal(GEMMA_QUOTE)
        if quote.startswith('"'):
            return f"{quote} {self._rule(f'{body} {quote}', terminal=True)}"
        return f"{quote} {body} {quote}"

    def _json(self, schema: Schema) -> str:
        if '"$ref": "#' in json.dumps(schema):
            text = json.dumps({**schema, "$defs": {"root": self._root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._ended(self._rule(schema_rule(dict(schema), self._where)))

    def _ended(self, body: str) -> str:
        return f"{body} {json.dumps(_XML_END)}" if self._notation == "xml" else body
